"""The answers of a policy that the user wrote: for each state an action, chances by action, or None."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.policies.base import sample_categorical
from qrover.policies.spaces import hashable

SUM_SLACK = 1e-6


def not_a_policy(policy: Any) -> InputError:
    return InputError(
        f"a policy is a Policy, a mapping from state to action or a function, not {short_repr(policy)}."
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
        state = short_repr(label(int(states[wrong.argmax()])))
        raise InputError(f"the policy's chances in state {state} must be from 0 to 1 and add up to 1.")
    return chances / totals


def one_policy(source: Any) -> Any:
    """A result's policy. Episodes and logs cannot follow one that changes with the step."""
    if not hasattr(source, "to_record"):
        return source
    record = source.to_record()
    if (choices := record.arrays.get("stage_choices")) is not None and (choices != choices[0]).any():
        raise InputError(
            "This solution's actions change with the step, so only its model can value it: give "
            f"horizon={len(choices)} and no episodes. To follow its first step throughout, give its .policy."
        )
    return record.policy


def listed(policy: Any, states: Labels, actions: Labels) -> dict[Any, Any]:
    """As a mapping, from a list with an action for each state, or an array with a row of chances for each."""
    if len(policy) != len(states) or (np.ndim(policy) == 2 and np.shape(policy)[1] != len(actions)):
        raise InputError(
            f"the policy has the shape {np.shape(policy)}, for {len(states):,} states and "
            f"{len(actions):,} actions."
        )
    if isinstance(policy, np.ndarray) and policy.ndim == 2:
        policy = [{x: p for x, p in zip(actions, row, strict=True) if p} for row in policy.tolist()]
    return dict(zip(states, policy, strict=True))


class Sampler:
    """A mapping or function that gives an action or chances by action, as one that gives an action.

    `chances` are those of its latest answer, or None if that was an action. An action that is itself a
    mapping has the `action_keys`.
    """

    def __init__(self, policy: Any, rng: np.random.Generator, action_keys: Iterable[Any] = ()) -> None:
        if not (callable(policy) or isinstance(policy, Mapping)):
            raise not_a_policy(policy)
        self.policy, self.rng, self.action_keys = policy, rng, set(action_keys)
        self.chances: dict[Any, float] | None = None

    def __call__(self, state: Any) -> Any:
        answer = self.policy.get(hashable(state)) if isinstance(self.policy, Mapping) else self.policy(state)
        if answer is None:
            raise InputError(f"The policy gives no action for the state {hashable(state)!r:.80}.")
        if not isinstance(answer, Mapping) or (answer and answer.keys() == self.action_keys):
            self.chances = None
            return answer
        states, actions, chances = spread_out(np.zeros(1, int), [answer or {None: 0}], Labels([]))
        chances = normalised(states, chances, lambda _: hashable(state))
        self.chances = dict(zip(actions, chances.tolist(), strict=True))
        return actions[int(sample_categorical(chances[None], self.rng)[0])]
