"""The answers of a policy that the user wrote: for each state an action, chances by action, or None."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, shown

SUM_SLACK = 1e-6


def not_a_policy(policy: Any) -> InputError:
    return InputError(
        f"a policy is a Policy, a mapping from state to action or a function, not {shown(policy)}."
    )


def looked_up(policy: Mapping[Any, Any], states: Labels) -> Callable[[int], Any]:
    """A mapping's answer for the state at each position. A key may be any spelling of its state."""
    by_position = dict(zip(states.find_all(list(policy)).tolist(), policy.values(), strict=True))
    if set(by_position) == {-1}:
        states.index(next(iter(policy)), "state")
    default = getattr(policy, "default_factory", None) or (lambda: None)
    return lambda state: by_position[state] if state in by_position else default()


def spread_out(asked: Indices, answers: Iterable[Any], known: Labels) -> tuple[Indices, list[Any], Floats]:
    """A state, an action and a chance for each entry of the answers. None is none, unless it is an action."""
    entries = [
        (state, action, chance)
        for state, answer in zip(asked.tolist(), answers, strict=True)
        if answer is not None or None in known
        for action, chance in (answer.items() if isinstance(answer, Mapping) else [(answer, 1.0)])
    ]
    states, actions, chances = zip(*entries, strict=True) if entries else ((), (), ())
    try:
        return np.array(states, np.int64), list(actions), np.array(chances, float)
    except (TypeError, ValueError):
        raise InputError("the policy's chances must be numbers.") from None


def normalised(states: Indices, chances: Floats, label: Callable[[int], Any]) -> Floats:
    """The chances, which must add up to 1 in each state, without their rounding."""
    totals = np.bincount(states, np.where(chances >= 0, chances, np.nan))[states]
    if (wrong := ~(abs(totals - 1) <= SUM_SLACK)).any():
        state = shown(label(int(states[wrong.argmax()])))
        raise InputError(f"the policy's chances in state {state} must be from 0 to 1 and add up to 1.")
    return chances / totals
