"""Where episodes begin and end: the keywords `start` and `terminal`.

Models and logs share the rule that a state with no action is terminal only if it is declared to be.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import MOST_SUGGESTED_FROM, Labels, short_repr
from qrover.mdp.assemble import SUM_TOLERANCE, real_array

TERMINAL_RULES = ("dead-ends", "none")


def start_distribution(start: object, states: Labels) -> Floats | None:
    """The chance of starting in each state, from a state, a mapping to chances, or a chance for each."""
    if start is None:
        return None
    chances: Floats = np.zeros(len(states))
    if isinstance(start, Mapping) and not (states.columns and start.keys() == set(states.columns)):
        indices, weights = states.neighbours(list(start), "start state")
        np.add.at(chances, indices, weights * real_array(list(start.values()), "start")[:, None])
    elif isinstance(start, list) or (hasattr(start, "__array__") and np.ndim(start)):
        chances = real_array(start, "start")
        if chances.shape != (len(states),):
            raise InputError(
                f"start must be a state, a mapping from states to probabilities, or a probability for "
                f"each of the {len(states):,} states, not {short_repr(start)}."
            )
    else:
        np.add.at(chances, *states.neighbours([start], "start state"))
    if not ((chances >= 0).all() and abs(chances.sum() - 1) <= SUM_TOLERANCE):
        raise InputError(
            f"the start probabilities must be 0 or more and add up to 1, not {chances.sum():.10g}."
        )
    return chances / chances.sum()


def terminal_rule(terminal: object) -> str | None:
    """The word "dead-ends" or "none", if `terminal` is one. A flag gives it as the only item of a list."""
    word = terminal[0] if isinstance(terminal, list) and len(terminal) == 1 else terminal
    return word if isinstance(word, str) and word in TERMINAL_RULES else None


def declared_terminal(terminal: object, states: Labels, has_action: Flags) -> Flags:
    """Which states `terminal` declares. `has_action` flags those that have an action."""
    declared = np.zeros(len(states), bool)
    names_a_state = isinstance(terminal, list) and len(terminal) == 1 and terminal[0] in states
    if terminal is None or (terminal_rule(terminal) and not names_a_state):
        return ~has_action if terminal_rule(terminal) == "dead-ends" else declared
    if isinstance(terminal, np.ndarray) and terminal.dtype == bool and terminal.shape == declared.shape:
        return terminal.copy()
    if (
        isinstance(terminal, str)
        or not isinstance(terminal, Iterable)
        or (isinstance(terminal, tuple) and terminal in states)
    ):
        terminal = [terminal]
    declared[states.indices(terminal, "terminal state")] = True
    return declared


def refuse_dead_ends(
    states: Labels,
    has_action: Flags,
    declared: Flags,
    next_state: Indices,
    goes_on: Callable[[], Flags | bool] = lambda: True,
    place: Callable[[int], str] = lambda position: "",
) -> None:
    """Refuse a next state that has no action and is not declared, unless the step to it ends anyway."""
    if not (dead := ~(has_action | declared)).any() or not (reached := dead[next_state] & goes_on()).any():
        return
    position, count = int(reached.argmax()), len(np.unique(next_state[reached]))
    label = states[next_state[position]]
    near = did_you_mean(label, states.take(np.flatnonzero(has_action)[:MOST_SUGGESTED_FROM]), 0)
    raise InputError(
        f"{place(position)}the next state {short_repr(label)} has no rows of its own"
        + (f", nor have {count - 1:,} more. " if count > 1 else ". ")
        + (f"{near} " if isinstance(label, str) and near else "")
        + f"If it ends the episode, declare it: terminal=[{short_repr(label)}], "
        'or terminal="dead-ends" for all such states.'
    )
