"""The `terminal=` rule, which models and logs share: a state with no action ends only if declared to."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qrover.core.arrays import Flags, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import MOST_SUGGESTED_FROM, Labels, short_repr

RULES = ("dead-ends", "none")


def terminal_rule(terminal: Any) -> str | None:
    """ "dead-ends" or "none" if `terminal` says so, also as the only item of a list, as a flag gives it."""
    word = terminal[0] if isinstance(terminal, list) and len(terminal) == 1 else terminal
    return word if isinstance(word, str) and word in RULES else None


def declared_terminal(terminal: Any, states: Labels, acts: Flags) -> Flags:
    """Which states `terminal` declares. `acts` flags those that have an action."""
    declared = np.zeros(len(states), bool)
    names_a_state = isinstance(terminal, list) and len(terminal) == 1 and terminal[0] in states
    if terminal is None or (terminal_rule(terminal) and not names_a_state):
        return ~acts if terminal_rule(terminal) == "dead-ends" else declared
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
    acts: Flags,
    declared: Flags,
    next_state: Indices,
    goes_on: Callable[[], Flags | bool] = lambda: True,
    place: Callable[[int], str] = lambda position: "",
) -> None:
    """Refuse a next state that has no action and is not declared, unless the step to it ends anyway."""
    if not (dead := ~(acts | declared)).any() or not (reached := dead[next_state] & goes_on()).any():
        return
    position, count = int(reached.argmax()), len(np.unique(next_state[reached]))
    label = states[next_state[position]]
    near = did_you_mean(label, states.take(np.flatnonzero(acts)[:MOST_SUGGESTED_FROM]), 0)
    raise InputError(
        f"{place(position)}the next state {short_repr(label)} has no rows of its own"
        + (f", nor have {count - 1:,} more. " if count > 1 else ". ")
        + (f"{near} " if isinstance(label, str) and near else "")
        + f'If it ends the episode, declare it: terminal=[{short_repr(label)}], or terminal="dead-ends" for all '
        "such states."
    )
