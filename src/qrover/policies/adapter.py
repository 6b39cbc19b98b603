"""The one adapter from whatever a user gives as a policy to a `Policy`.

Models, simulators and logs all take the same forms: a `Policy`, a result that holds one, a mapping or a
function from a state to an action or to chances by action, and a list or an array in the states' order.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr
from qrover.policies.base import Policy, sample_categorical
from qrover.policies.rules import RulePolicy
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Action, Mask, Observation, Values, hashable

SUM_TOLERANCE = 1e-6


class FunctionPolicy(Policy):
    """A user's function, which answers each state with an action, chances by action, or None.

    An action that is itself a mapping has the `action_keys`. `last_chances` are those of the latest answer
    that was sampled, or None if that was an action.
    """

    def __init__(
        self,
        answer: Callable[[Observation], Action],
        action_keys: Iterable[str] = (),
        *,
        has_memory: bool = True,  # a function may keep state
        stochastic: bool = True,
    ) -> None:
        self.answer, self.action_keys = answer, set(action_keys)
        self.has_memory, self.stochastic = has_memory, stochastic
        self.last_chances: dict[Action, float] | None = None

    def batch(self, states: Values, mask: Mask = None) -> Values:
        answers = map(self._ask, states)
        return [
            action if chances is None else max(chances, key=chances.__getitem__)
            for action, chances in answers
        ]

    def probabilities(self, state: Observation, mask: Mask = None) -> dict[Action, float]:
        action, chances = self._ask(state)
        return chances or {hashable(action): 1.0}

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        actions = []
        for state in states:
            action, chances = self._ask(state)
            if chances is not None:
                action = list(chances)[sample_categorical(np.array([[*chances.values()]]), rng)[0]]
            actions.append(action)
            self.last_chances = chances
        return actions

    def _ask(self, state: Observation) -> tuple[Action, dict[Action, float] | None]:
        if (answer := self.answer(state)) is None:
            raise InputError(f"The policy gives no action for the state {hashable(state)!r:.80}.")
        if not isinstance(answer, Mapping) or (answer and answer.keys() == self.action_keys):
            return answer, None
        entries = _entries([answer or {None: 0}], [state], Labels([]))
        return None, dict(zip(entries.actions, entries.chances.tolist(), strict=True))


class MatrixPolicy(FunctionPolicy):
    """An array with a row of chances for each state, which can answer for all states at once."""

    def __init__(self, chances: Floats, states: Labels, actions: Labels) -> None:
        super().__init__(self._row, has_memory=False)
        self.chances, self.states, self.columns = chances, states, actions

    def _row(self, state: Observation) -> dict[Action, float]:
        row = self.chances[self.states.index(hashable(state), "state")].tolist()
        return {action: chance for action, chance in zip(self.columns, row, strict=True) if chance}


def as_policy(
    given: object,
    states: Labels | None = None,
    actions: Labels | None = None,
    action_keys: Iterable[str] = (),
) -> Policy:
    """`states` and `actions` are the problem's, if it lists them. A list or an array needs both."""
    given = policy_of(given)
    if isinstance(given, Policy):
        return given
    if isinstance(given, list | tuple | np.ndarray) and states is not None and actions is not None:
        _check_shape(given, states, actions)
        if isinstance(given, np.ndarray) and given.ndim == 2:
            return MatrixPolicy(given.astype(float), states, actions)
        given, states = dict(zip(states, given, strict=True)), None
    if isinstance(given, Mapping):
        stochastic = any(isinstance(answer, Mapping) for answer in given.values())
        return FunctionPolicy(_lookup(given, states), action_keys, has_memory=False, stochastic=stochastic)
    if callable(given):
        return FunctionPolicy(given, action_keys)
    raise InputError(
        f"a policy is a Policy, a mapping from state to action or a function, not {short_repr(given)}."
    )


def policy_of(source: object) -> object:
    """A result's policy, or anything else as it is. Episodes and logs cannot follow one that changes."""
    if hasattr(source, "stationary_policy"):
        return source.stationary_policy()
    return source.to_record().policy if hasattr(source, "to_record") else source


def _check_shape(given: Values, states: Labels, actions: Labels) -> None:
    if isinstance(given, np.ndarray) and given.ndim == 2:
        if given.shape != (shape := (len(states), len(actions))):
            raise InputError(f"the policy's chances have the shape {given.shape}; the model needs {shape}.")
    elif len(given) != len(states):
        raise InputError(f"the policy lists {len(given):,} actions, for {len(states):,} states.")


def _lookup(mapping: Mapping[Label, Action], states: Labels | None) -> Callable[[Observation], Action]:
    """Where the `states` are known, a key may be any spelling of its state."""
    default = getattr(mapping, "default_factory", None) or (lambda: None)
    answers = dict(mapping)
    if states is not None and mapping:
        positions = states.find_all(list(mapping))
        if (positions < 0).all():
            states.index(next(iter(mapping)), "state")  # it raises, and suggests the nearest state
        known = [
            answer for answer, position in zip(mapping.values(), positions, strict=True) if position >= 0
        ]
        answers = dict(zip(states.take(positions[positions >= 0]), known, strict=True))
    return lambda state: answers[key] if (key := hashable(state)) in answers else default()


class ActionChances(NamedTuple):
    """An entry for each action that a policy may take in each of some states."""

    states: Indices  # positions among the states that were asked about
    actions: Values
    chances: Floats


def action_chances(
    policy: Policy, states: Values, known: Labels, masks: Flags | None = None
) -> ActionChances:
    """Ask a policy about many states. One in which it has no action gets no entry.

    `known` are the problem's actions. `masks` has a row for each state, in the policy's order of actions.
    """
    if isinstance(policy, MatrixPolicy):
        matrix = policy.chances[policy.states.indices(states, "state")]
        rows, columns = np.nonzero(matrix)
        chances = normalised(rows, matrix[rows, columns], states.__getitem__)
        return ActionChances(rows, policy.columns.take_array(columns), chances)
    if isinstance(policy, FunctionPolicy):
        return _entries(map(policy.answer, states), states, known)
    if isinstance(policy, ScoringPolicy | RulePolicy) and not policy.stochastic:
        actions = policy.batch(states, masks)
        flat = isinstance(actions, np.ndarray) and actions.ndim == 1
        labels = actions if flat else list(map(hashable, actions))
        return ActionChances(np.arange(len(states)), labels, np.ones(len(states)))
    answers = (
        policy.probabilities(state, None if masks is None or masks[row].all() else masks[row])
        for row, state in enumerate(states)
    )
    return _entries(answers, states, known)


def _entries(answers: Iterable[Action], states: Values, known: Labels) -> ActionChances:
    """None is no answer, unless it is one of the `known` actions."""
    entries = [
        (position, hashable(action), chance)
        for position, answer in enumerate(answers)
        if answer is not None or None in known
        for action, chance in (answer.items() if isinstance(answer, Mapping) else [(answer, 1.0)])
    ]
    positions, actions, given = zip(*entries, strict=True) if entries else ((), (), ())
    try:
        chances = np.array(given, float)
    except (TypeError, ValueError):
        raise InputError("the policy's chances must be numbers.") from None
    rows = np.array(positions, np.int64)
    return ActionChances(rows, list(actions), normalised(rows, chances, lambda row: hashable(states[row])))


def normalised(states: Indices, chances: Floats, label: Callable[[int], Label]) -> Floats:
    """The chances, which must add up to 1 in each state, without their rounding."""
    totals = np.bincount(states, np.where(chances >= 0, chances, np.nan))[states]
    if (wrong := ~(abs(totals - 1) <= SUM_TOLERANCE)).any():
        state = short_repr(label(int(states[wrong.argmax()])))
        raise InputError(f"the policy's chances in state {state} must be from 0 to 1 and add up to 1.")
    return chances / totals
