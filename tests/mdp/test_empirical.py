import numpy as np
import pytest

from qrover.mdp.empirical import TransitionCounts, censoring_weights

# State 0 has rows 0 and 1, and state 1 has row 2. One of the four visits of row 0 ended the episode.
COUNTS = TransitionCounts(
    visits=np.array([4.0, 0.0, 2.0]),
    reward_sum=np.array([6.0, 0.0, -2.0]),
    row=np.array([0, 0, 1, 2, 2]),
    next_state=np.array([0, 1, 1, 0, 1]),
    count=np.array([1.0, 2.0, 0.0, 2.0, 0.0]),
)
STATE_START = np.array([0, 2, 3])


def test_the_maximum_likelihood_model():
    model = COUNTS.dynamics(STATE_START, COUNTS.visits > 0, 9.0, action=np.array([3, 5, 7]))
    assert {name: array.tolist() for name, array in model._asdict().items()} == {
        "state_start": [0, 1, 2],
        "action": [3, 7],
        "reward": [1.5, -1],
        "ending": [0.25, 0],
        "row_start": [0, 2, 3],
        "next_state": [0, 1, 0],
        "probability": [0.25, 0.5, 1],
        "terminal_value": [0, 0],
    }


@pytest.mark.parametrize(("kept", "values"), [([True, False, False], [0, 9]), ([False] * 3, [9, 9])])
def test_a_state_with_no_kept_row_is_terminal(kept, values):
    assert COUNTS.dynamics(STATE_START, np.array(kept), 9.0).terminal_value.tolist() == values


def test_censored_transitions_count_as_having_continued():
    # Row 0 ended 5 times, continued 4 times and was censored twice. Row 1 was only ever censored.
    kind = np.array(["ended", "continued", "continued", "censored", "censored"])
    row, count = np.array([0, 0, 0, 0, 1]), np.array([5, 1, 3, 2, 4])
    assert censoring_weights(row, count, kind == "continued", kind == "censored").tolist() == [
        1,
        1.5,
        1.5,
        0,
        1,
    ]
