import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_twin import optimal_values
from qrover import problems
from qrover.core.errors import InputError
from qrover.problems.grid import parse_map

CLASSIC = [[".", ".", ".", 1], [".", "#", ".", -1], ["S", ".", ".", "."]]


@pytest.mark.parametrize(
    ("name", "parameters", "discount", "known", "within"),
    [
        ("mars-rover", {}, 0.5, {1: 100, 2: 50, 3: 25, 4: 12.5, 5: 20, 6: 40}, 0),
        ("gridworld", {}, 0.9, {(0, 0): 0.6450, (1, 2): 0.5719, (1, 3): -1, (2, 3): 0.2773}, 1e-4),
        ("gridworld", {"living_reward": -0.04}, 1, {(0, 0): 0.8116, (2, 0): 0.7053, (2, 3): 0.3879}, 1e-4),
        ("gridworld", {"map": "cliff"}, 0.9, {(3, 0): 2.9289}, 1e-4),
        ("crawler", {}, 0.9, {(4, 6): 40.28227}, 1e-5),
        ("forest", {}, 0.9, {0: 26.244, 1: 29.484, 2: 33.484}, 1e-6),
        ("gambler", {}, 1, {25: 0.16, 50: 0.4, 75: 0.64}, 1e-6),
        ("car-rental", {}, 0.9, {(0, 0): 421.414063, (20, 20): 636.989607}, 1e-6),
        ("machine-replacement", {"levels": 2, "wear": 1}, 0.5, {0: 5, 1: 10}, 1e-6),
        ("river-swim", {}, 0, {0: 0.005, 3: 0, 5: 0.6}, 0),
    ],
)
def test_known_values(name, parameters, discount, known, within):
    values = optimal_values(problems.open_model(name, **parameters), discount)
    assert {state: values[state] for state in known} == pytest.approx(known, abs=within)


def test_inventory_equals_its_plain_description():
    from scipy.stats import poisson

    from qrover.mdp.model import MDP

    chances = poisson.pmf(range(60), 1.5)

    def outcomes(stock, order):
        for demand, chance in enumerate(chances):
            left = stock + order - demand
            yield chance, max(left, 0), 10 * (order > 0) + 2 * order + 0.5 * max(left, 0) + 8 * max(-left, 0)

    plain = MDP.from_function(lambda stock: range(min(5, 30 - stock) + 1), outcomes, 0, cost=True)
    built = problems.inventory(30, max_order=5, demand=1.5)
    assert optimal_values(built, 0.9) == pytest.approx(optimal_values(plain, 0.9))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("mars-rovr", {}, "Did you mean 'mars-rover'"),
        ("Mars_Rover", {"mistep": 0.1}, "Did you mean 'misstep'"),
        ("mars-rover", {"misstep": 2}, "misstep must be at least 0 and at most 1"),
        ("car-rental", {"cars": 1000}, "a built-in may have"),
        ("gridworld", {"map": "clif"}, "Did you mean 'cliff'"),
        ("gridworld", {"map": "S . / . x"}, "row 2: 'x' is not a cell"),
        ("gridworld", {"map": "S . 1\n\n. ."}, "row 3: there are 2 cells"),
        ("gridworld", {"map": "# #"}, "no cell to stand on"),
        ("code/tank.py", {}, "is a program.* train tank:Env-v0"),
        ("m.csv", {"noise": 0}, "a table has no parameter 'noise'"),
    ],
)
def test_bad_names_and_parameters(name, parameters, message):
    with pytest.raises(InputError, match=message):
        problems.open_model(name, **parameters)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_map_file(tmp_path, encoding):
    (path := tmp_path / "room.txt").write_bytes(". . . +1\r\n.\t# . −1 \r\nS . . .\r\n\r\n".encode(encoding))
    for mdp in problems.open_model(path, noise=0), problems.gridworld(path, noise=0):
        assert mdp.drawing.cells == CLASSIC
        assert mdp.start[mdp.states.index((2, 0))] == 1


def test_cells_may_be_run_together():
    assert parse_map("...+1/.#.-1/S...") == CLASSIC
    with pytest.raises(InputError, match="spaces between"):
        parse_map("S..1")


CELLS = st.sampled_from(".#S") | st.integers(-99, 99) | st.floats(-1e3, 1e3)
GRIDS = st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), max_size=4))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    GRIDS.filter(lambda rows: any(x != "#" for row in rows for x in row)),
    st.sampled_from(["\n", "\r\n", " / "]),
)
def test_any_grid_is_read_back_and_makes_a_model(rows, between):
    mdp = problems.gridworld(between.join(" ".join(map(str, row)) for row in rows))
    assert mdp.drawing.cells == rows
    values = optimal_values(mdp, 0)
    assert values == {
        (r, c): 0 if x in (".", "S") else x
        for r, row in enumerate(rows)
        for c, x in enumerate(row)
        if x != "#"
    }


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(".#S/ \n-+1e9x²", max_size=12))
def test_any_text_is_a_rectangle_or_refused(text):
    try:
        rows = parse_map(text)
    except InputError:
        return
    assert len({len(row) for row in rows}) == 1


def test_a_small_problem_loads_no_heavy_library_and_compiles_nothing():
    code = """
import sys
from qrover import problems
assert "numba" not in sys.modules
from qrover.mdp import kernels
problems.open_model("mars-rover"), problems.open_model("gridworld")
assert not {"polars", "gymnasium", "scipy.sparse"} & set(sys.modules)
assert not any(getattr(x, "signatures", None) for x in vars(kernels).values())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
