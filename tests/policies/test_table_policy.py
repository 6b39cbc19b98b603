import subprocess
import sys

import numpy as np
import pytest

from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.policies.table import TablePolicy

Q = np.array([[-5.0, -2.0, -2.0], [9.0, -1.0, -3.0], [0.0, 0.0, 0.0]])
ALLOWED = np.array([[1, 1, 1], [0, 1, 1], [0, 0, 0]], bool)


def table(**options):
    return TablePolicy.from_dense(["a", "b", "end"], ["x", "y", "z"], Q, ALLOWED, **options)


def test_the_first_best_allowed_action_is_chosen():
    assert table().batch(["a", "b"]) == ["y", "y"]
    assert table().probabilities("b") == {"y": 1.0, "z": 0.0}
    assert table().q_values("b").tolist() == [-np.inf, -1, -3]


def test_a_mask_leaves_the_best_of_the_rest():
    assert table().batch(["a", "b", "a"], [[1, 0, 1], [1, 0, 1], [1, 1, 1]]) == ["z", "z", "y"]
    with pytest.raises(InputError, match="forbids every action .* 'b'"):
        table()("b", mask=[1, 0, 0])
    with pytest.raises(InputError, match="shape"):
        table()("b", mask=[1, 0])


def test_a_chosen_row_beats_a_higher_value():
    policy = TablePolicy(1, 3, np.array([0, 3]), np.arange(3), np.array([1.0, 3.0, 2.0]), np.array([0]))
    assert policy(0) == policy(0, mask=[1, 1, 0]) == 0
    assert policy(0, mask=[0, 1, 1]) == 1


def test_costs_are_shown_as_costs():
    policy = TablePolicy.from_stored(table(cost=True).to_stored())
    assert policy.q_values("b").tolist() == [np.inf, 1, 3]
    assert policy.to_frame().rows() == [("a", "y", 2.0), ("b", "y", 1.0), ("end", None, 0.0)]


@pytest.mark.parametrize(("state", "message"), [("end", "'end': it is terminal"), ("q", "no state 'q'")])
def test_a_state_without_an_action_is_named(state, message):
    for act in (table(), table().probabilities, lambda state: table().batch(["a", state])):
        with pytest.raises(InputError, match=message):
            act(state)


def test_a_random_policy_draws_by_its_probabilities():
    policy = table(probability=np.array([[0.6, 0.1, 0.3], [0, 1, 0], [0, 0, 0]]))
    drawn = policy.sample(["a"] * 20_000, np.random.default_rng(0))
    assert [drawn.count(x) / 20_000 for x in "xyz"] == pytest.approx([0.6, 0.1, 0.3], abs=0.015)
    assert policy("a") == "x"
    assert policy.probabilities("a", mask=[0, 1, 1]) == pytest.approx({"x": 0, "y": 0.25, "z": 0.75})
    assert policy.probabilities("b", mask=[0, 0, 1]) == {"y": 0, "z": 1}
    assert policy.state_values().tolist() == pytest.approx([-3.8, -1, 0])


def test_observations_may_have_an_offset_or_be_arrays():
    offset = TablePolicy.from_dense(range(-1, 2), range(5, 8), Q)
    assert offset.batch(np.array([0, -1])).tolist() == [5, 6]
    assert offset(np.array(0)) == 5
    cells = Labels.of_columns({"value": Labels.of(2), "j": Labels.of(2)}, np.array([[0, 0], [0, 1], [1, 0]]))
    policy = TablePolicy.from_dense(cells, 3, Q)
    assert policy.batch(np.array([[0, 1], [0, 0]])).tolist() == [0, 1]
    assert policy((np.int64(0), False)) == 1
    assert policy.to_frame().columns == ["state_value", "state_j", "action", "value"]


def test_a_table_acts_with_numpy_alone():
    code = "import sys, qrover.policies.table; assert not {'numba', 'polars', 'scipy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
