import itertools
import math
import pickle
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import qrover as qr
from benchmarks.modelling import perishable_stock
from qrover.mdp import enumeration

DEMAND = {0: 0.3, 1: 0.4, 2: 0.3}
STATES = {"stock": range(7), "ordered": range(3)}


def step(state, order, demand):
    left = np.maximum(state.stock - demand, 0)
    lost = np.maximum(demand - state.stock, 0)
    reward = 5 * (demand - lost) - 2 * order - 0.3 * left
    return (np.minimum(left + state.ordered, 6), order), reward, {"lost": lost}


def shop(step=step, **keywords):
    return qr.MDP.from_dynamics(step, **{"states": STATES, "actions": range(3), "noise": DEMAND} | keywords)


def dense(mdp):
    model = mdp.dynamics
    P = np.zeros((model.row_count, len(mdp.states)))
    np.add.at(P, (np.arange(len(P)).repeat(np.diff(model.row_start)), model.next_state), model.probability)
    return P


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sets(st.sampled_from("san")), st.sets(st.sampled_from("san")))
def test_the_rows_are_those_of_a_loop_over_every_combination(seed, first_axes, second_axes):
    rng = np.random.default_rng(seed)
    tables = rng.integers(4, size=(12, 3, 5)), rng.integers(3, size=(12, 3, 5)), rng.normal(size=(12, 3, 5))
    allowed, chance = rng.random((12, 3)) < 0.7, rng.dirichlet(np.ones(5))
    allowed[:, 1], chance[1], chance[2] = True, chance[1] + chance[2], 0

    def look_up(table, axes, *at):
        return table[tuple(x if axis in axes else 0 for axis, x in zip("san", at, strict=True))]

    def random_step(state, action, noise):
        at = 3 * state[0] + state[1], action, noise
        return (look_up(tables[0], first_axes, *at), look_up(tables[1], second_axes, *at)), tables[2][at]

    mdp = qr.MDP.from_dynamics(
        random_step,
        {"a": range(4), "b": range(3)},
        range(3),
        dict(enumerate(chance)),
        allowed=lambda state, action: allowed[3 * state.a + state.b, action],
    )
    P, R = np.zeros((12, 3, 12)), np.zeros((12, 3))
    for state, action, noise in itertools.product(range(12), range(3), range(5)):
        (a, b), reward = random_step(divmod(state, 3), action, noise)
        P[state, action, 3 * a + b] += chance[noise]
        R[state, action] += chance[noise] * reward
    assert dense(mdp) == pytest.approx(P[allowed])
    assert mdp.dynamics.reward == pytest.approx(R[allowed])
    assert len(mdp.dynamics.next_state) == np.count_nonzero(P[allowed])


def test_de_moors_published_cost():
    assert qr.solve(perishable_stock(3), 0.99).mean == pytest.approx(1576.912, abs=1e-3)


def test_chunks_change_nothing_and_report_progress(monkeypatch):
    whole, events = shop(), []
    monkeypatch.setattr(enumeration, "CHUNK", 20)
    chunked = shop(callback=events.append)
    assert all(np.array_equal(*pair) for pair in zip(whole.dynamics, chunked.dynamics, strict=True))
    assert [event.done for event in events] == [*range(2, 21, 2), 21]


def test_parts_keep_their_names(tmp_path):
    solution = qr.solve(shop(start={"ordered": 1, "stock": 0}), 0.9)
    assert solution.mean == solution.value((0, 1))
    assert solution.to_frame().columns == ["stock", "ordered", "action", "value", "lost"]
    assert solution.policy({"stock": 1, "ordered": 0}) == solution.policy((1, 0))
    loaded = qr.load(solution.save(tmp_path / "run"))
    assert loaded.to_frame().equals(solution.to_frame())
    assert pickle.loads(pickle.dumps(solution)).value((0, 1)) == solution.mean
    assert qr.evaluate(lambda state: int(state.stock < 3), shop(), discount=0.9).value((0, 1)) < solution.mean


def test_named_tuples_of_from_function_become_columns():
    Cell = namedtuple("Cell", "row column")
    walk = qr.MDP.from_function(["on"], lambda s, a: [(1, Cell((s.row + 1) % 3, "x"), s.row)], Cell(0, "x"))
    assert qr.solve(walk, 0.5).to_frame().columns == ["row", "column", "action", "value"]
    assert type(walk.states[1]) is Cell
    assert walk.to_frame()["next_row"].to_list() == [1, 2, 0]


def test_text_parts_compound_actions_and_independent_noise():
    def repair(state, action, noise):
        mode = np.where(action.fix | ~noise.fails & (state.mode == "up"), "up", "down")
        return {"mode": mode}, (state.mode == "up") * noise.price * action.speed - 3 * action.fix

    noise = {"fails": {True: 0.25, False: 0.75}, "price": [1, 3]}
    mdp = qr.MDP.from_dynamics(
        repair, {"mode": ["up", "down"]}, {"fix": [False, True], "speed": [1, 2]}, noise
    )
    solution = qr.solve(mdp, average=True)
    assert solution.policy("up") == (False, 2)
    assert solution.value("down") == pytest.approx((4 * 4 - 3) / 5)


@pytest.mark.parametrize(
    "noise",
    [
        lambda state: stats.binom(state.alive, 0.8),
        lambda state: {k: stats.binom.pmf(k, state.alive, 0.8) for k in range(6)},
        lambda state, action: stats.binom(state.alive, 0.8 + 0 * action),
        lambda state: {
            k: math.comb(state.alive, k) * 0.8**k * 0.2 ** (state.alive - k) for k in range(state.alive + 1)
        },
    ],
)
def test_noise_may_follow_the_state(noise):
    mdp = qr.MDP.from_dynamics(
        lambda s, a, k: (k, s.alive), {"alive": range(6)}, 1, noise, terminal=[0], start=5
    )
    assert qr.solve(mdp, 1).mean == pytest.approx(5 / 0.2)
    score = qr.evaluate(lambda state: 0, mdp, episodes=2000)
    assert score.low < 25 < score.high


@pytest.mark.parametrize(
    "noise", [stats.poisson(30), stats.norm(2, 3), stats.lognorm(0.4), stats.randint(-2, 9)]
)
def test_a_distribution_keeps_its_moments(noise):
    mdp = qr.MDP.from_dynamics(lambda s, a, x: (0, x, {"square": x**2}), {"only": [0]}, 1, noise, start=0)
    solution = qr.solve(mdp, 0)
    assert (solution.mean, solution.measures["square"]) == pytest.approx(
        (noise.mean(), noise.moment(2)), 1e-4
    )


def saving(points):
    def save(state, share, _):
        return (share * state.capital**0.4,), np.log((1 - share) * state.capital**0.4)

    return qr.MDP.from_dynamics(save, {"capital": np.geomspace(0.01, 1, points)}, np.linspace(0.2, 0.6, 41))


def test_saving_on_a_grid_meets_its_closed_form(tmp_path):
    """Brock and Mirman (1972): save the share αγ of the output."""
    solution = qr.load(qr.solve(saving(400), 0.9).save(tmp_path / "run"))
    constant = (math.log(1 - 0.36) + 0.36 / (1 - 0.36) * math.log(0.36)) / (1 - 0.9)
    for capital in (0.0123, 0.2, 0.777):
        assert solution.policy(capital) == pytest.approx(0.36)
        assert solution.value(capital) == pytest.approx(constant + 0.4 / 0.64 * math.log(capital), abs=1e-3)
    assert "on the grid of capital" in str(solution)
    assert qr.evaluate(solution, saving(777), discount=0.9).value(0.2) == pytest.approx(
        solution.value(0.2), 1e-4
    )
    with pytest.raises(qr.InputError, match="capital runs from 0.01 to 1"):
        solution.policy(1.5)


def test_two_grid_parts_share_a_next_state_among_four_corners():
    grid = {"x": [0.0, 1.0, 3.0], "mode": ["a"], "y": [0.0, 1.0]}
    mdp = qr.MDP.from_dynamics(
        lambda s, a, n: ((1.5, s.mode, 0.1 * n), 0), grid, 1, [1, 3], start=(2, "a", 1)
    )
    assert dense(mdp)[0] == pytest.approx([0, 0, 0.75 * 0.8, 0.75 * 0.2, 0.25 * 0.8, 0.25 * 0.2])
    assert mdp.start.tolist() == [0, 0, 0, 0.5, 0, 0.5]


def test_between_points_the_policy_keeps_to_what_both_allow():
    mdp = qr.MDP.from_dynamics(
        lambda state, spend, _: (state.cash - spend, spend),
        {"cash": [0.0, 1.0, 2.0]},
        range(3),
        allowed=lambda state, spend: spend <= state.cash,
    )
    policy = qr.solve(mdp, 0.5).policy
    assert policy.batch([0.99, 1, 1.99, 2]).tolist() == [0, 1, 1, 2]
    assert policy.q_values(1.5).tolist() == pytest.approx([0.75, 1.25, -np.inf])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            lambda s, a, n: ((s.stock + a - n + 2, a), 0),
            r"next stock 7 for state .*stock=\d.*, action \d, noise \d",
        ),
        (lambda s, a, n: ((s.stock / 2, a), 0), "give them as floats"),
        (
            lambda s, a, n: (s, np.where((s.stock == 4) & (a == 1) & (n == 2), np.nan, 0)),
            "=4.*action 1, noise 2",
        ),
        (lambda s, a, n: (s, np.zeros(5)), "the reward in the shape .* from state .*, action 0, noise 0"),
        (lambda s, a, n: (s.stock, 0), r"2 parts, in this order: \(stock, ordered\)"),
        (lambda s, a, n: (s.stock, s.ordered, 0), "must return"),
        (lambda s, a, n: (s, max(s.stock - n, 0)), r"test_dynamics.py, line \d+.*np.maximum for max"),
        (lambda s, a, n: (s, np.sum(s.stock)), "element by element"),
        (lambda s, a, n: (s, np.sum(n)), "element by element"),
        (lambda s, a, n: (s, 0, {"lost": "many"}), "must be a number"),
        (lambda s, a, n: (s, 0, {"duration": a}), "action 0 takes no time"),
    ],
)
def test_a_bad_step_is_explained(bad, message):
    with pytest.raises(qr.InputError, match=message):
        shop(bad)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"noise": {0: 0.5, 1: 0.4}}, "add up to 0.9"),
        ({"noise": stats.poisson}, r"parameters .* stats.poisson\(3\)"),
        ({"noise": [0, 1], "rate": True}, "map each event to its rate"),
        ({"noise": stats.poisson(-1)}, "is nan"),
        ({"allowed": lambda state, order: order < state.stock}, "no action in state .*stock=0"),
        ({"states": {"on hand": range(3)}}, "cannot be called 'on hand'"),
        ({"states": {"stock": [2.0, 1.0], "ordered": range(3)}}, "rising order"),
        ({"states": dict.fromkeys("abcdef", range(1000))}, "1,000 a × .* GB of memory.*fewer values"),
        ({"start": (9, 0)}, r"no start state \(9, 0\)"),
    ],
)
def test_bad_keywords_are_explained(keywords, message):
    with pytest.raises(qr.InputError, match=message):
        shop(**keywords)


def test_too_many_transitions_are_refused_before_the_work(monkeypatch):
    seen = []

    def spread(state, action, noise):
        seen.append(state.at.size)
        return (state.at + noise) % 100_000, 0

    monkeypatch.setattr(enumeration, "memory_size", lambda: 2**30)
    with pytest.raises(qr.InputError, match="about 1,000,000,000 transitions need about 11 GB"):
        qr.MDP.from_dynamics(spread, {"at": range(100_000)}, 10, range(1000))
    assert sum(seen) < 1000


def test_what_cannot_happen_may_be_nonsense():
    def sell(state, order, demand):
        return (state.stock - order + 100 * demand, state.ordered), np.sqrt(state.stock - order) - np.log(
            1 - demand
        )

    mdp = shop(sell, noise={0: 1, 1: 0}, allowed=lambda state, order: order <= state.stock)
    assert qr.solve(mdp, 0).value((4, 0)) == 2


def test_a_fair_bet_is_worth_nothing_at_discount_one():
    mdp = qr.MDP.from_dynamics(lambda s, a, win: (0, win), {"at": [0]}, 1, {9: 0.1, -1: 0.9}, start=0)
    assert qr.solve(mdp, 1).mean == 0


def test_beside_a_terminal_point_the_policy_still_acts():
    def walk(points):
        grid = {"x": np.linspace(0, 1, points)}
        return qr.MDP.from_dynamics(
            lambda s, a, _: (np.maximum(s.x - 0.1, 0), 1), grid, 1, terminal=[0], start=0.3
        )

    assert qr.evaluate(qr.solve(walk(3), 1), walk(11), discount=1).value(0.3) == pytest.approx(3)
    assert walk(11).states.index(0.3) == 3


def test_the_noise_of_a_terminal_state_is_not_asked_for(monkeypatch):
    monkeypatch.setattr(enumeration, "CHUNK", 1)
    mdp = qr.MDP.from_dynamics(
        lambda s, a, taken: (s.x - taken, 1), {"x": 4}, 1, lambda s: range(1, s.x + 1), terminal=[0], start=3
    )
    assert qr.solve(mdp, 1).mean == pytest.approx(1 + 1 / 2 + 1 / 3)


def test_the_command_runs_a_file_that_has_the_name_of_another_module(tmp_path):
    (tmp_path / "queue.py").write_text(
        "import qrover as qr\ndef model(pay=1):\n    return made(pay)\n"
        "def made(pay):\n    return qr.MDP.from_dynamics(lambda s, a, n: (s, pay), {'x': 1}, 1)"
    )
    assert qr.solve(qr.problems.open_model(f"{tmp_path / 'queue.py'}:model", pay=2), 0.5).value(
        0
    ) == pytest.approx(4)
