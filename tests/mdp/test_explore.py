import dataclasses
import enum
import itertools

import pytest

from model_twin import optimal_values
from qrover.core.errors import InputError
from qrover.mdp.model import MDP


@dataclasses.dataclass(frozen=True)
class Path:
    before: object


def test_only_what_can_be_reached_is_a_state():
    def outcomes(state, action):
        yield 0.5, state + 1, 1
        yield 0.0, "nowhere", 1
        yield 0.25, state + 1, 5
        yield 0.25, 0, 1, True

    mdp = MDP.from_function(lambda s: ["go"] if s < 2 else [], outcomes, start=0, terminal_value=lambda s: 8)
    assert optimal_values(mdp, 1) == {0: 8, 1: 8, 2: 8}
    assert mdp.start.tolist() == [1, 0, 0]


def test_what_lies_beyond_an_ending_is_not_explored():
    def outcomes(count, action):
        return [(0.5, count + 1, 1, count == 2), (0.5, "lost", 0, True)]

    mdp = MDP.from_function(["go"], outcomes, start=0, max_states=100)
    assert optimal_values(mdp, 1) == {0: 0.875, 1: 0.75, 2: 0.5, 3: 0, "lost": 0}


def test_labels_may_be_objects_and_starts_many():
    Move = enum.Enum("Move", "STAY")
    mdp = MDP.from_function(Move, lambda s, a: [(1, s, s.before)], {Path(1): 0.25, Path(2): 0.75}, cost=True)
    assert optimal_values(mdp, 0.5) == pytest.approx({Path(1): 2, Path(2): 4})
    assert (mdp.actions, mdp.start.tolist()) == ([Move.STAY], [0.25, 0.75])


def test_a_model_may_have_no_action_at_all():
    mdp = MDP.from_function(lambda s: None, lambda s, a: [], "end")
    assert mdp.to_frame().rows() == [("end", "exit", "end", 1, 0, True)]


@pytest.mark.parametrize(
    ("start", "grow", "message"),
    [
        (0, lambda s: s + 1, "30,000 states and is still growing, lately at state 30000"),
        ((), lambda s: (s, s), "grown past"),
        ((), lambda s: (s,), "nested over"),
        (None.__class__, Path, "nested over"),
        ((), lambda s: (*s, 0), "grown past"),
        (("", 0), lambda s: (s[0] + "go", 0), "grown past"),
        (2, lambda s: s * s, "grown past"),
    ],
)
def test_states_that_never_stop_growing_are_refused(start, grow, message):
    with pytest.raises(InputError, match=message):
        MDP.from_function(["go"], lambda s, a: [(1, grow(s), 0)], start, max_states=30_000)


@pytest.mark.parametrize(
    ("actions", "outcomes", "message"),
    [
        (["go"], lambda s, a: [(0.9, s + 1, 0)], "state 0, action 'go' add up to 0.9"),
        (["go"], lambda s, a: [], "add up to 0,"),
        (["go"], lambda s, a: None, r"outcomes\(0, 'go'\) gave None"),
        (["go"], lambda s, a: (1, s, 0), "gave 1"),
        (["go"], lambda s, a: [(1, [s], 0)], "hashable"),
        (["go"], lambda s, a: [("a", 1, 0)], "two numbers"),
        (["go"], lambda s, a: [(1, s, float("nan"))], "reward for state 0, action 'go' is nan"),
        (["go"], lambda s, a: ((0.5**k, 0, 0) for k in itertools.count(1)), "outcomes and is still growing"),
        (lambda s: itertools.count(), lambda s, a: [(1, s, 0)], "outcomes and is still growing"),
        (["go", "go"], lambda s, a: [(1, s, 0)], "given twice"),
        (lambda s: "go", lambda s, a: [(1, s, 0)], "list of actions"),
    ],
)
def test_a_broken_function_is_refused(actions, outcomes, message):
    with pytest.raises(InputError, match=message):
        MDP.from_function(actions, outcomes, 0, max_states=2_000)
