"""Drafts from functions, by visiting every state that can be reached."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.serialization import check_size
from qrover.mdp.assemble import Draft, check_rows
from qrover.mdp.start import numbers

OUTCOMES_PER_STATE = 10  # of `max_states`: bounds the time that a model without end takes to refuse
EARLY_CHECK = 1_000  # states, so that a large broken model fails at once


def start_chances(start: Any) -> Mapping[Any, float] | None:
    if start is None or isinstance(start, Mapping):
        return start
    starts = list(start) if isinstance(start, list | set | range) else [start]
    try:
        return dict.fromkeys(starts, 1 / max(len(set(starts)), 1))
    except TypeError as error:
        raise InputError(f"start must be hashable, such as a number, text or a tuple: {error}.") from error


class Explorer:
    """Numbers the states in the order in which they are met."""

    def __init__(self, actions: Any, outcomes: Any, max_states: int, cost: bool) -> None:
        if not callable(outcomes) or not (callable(actions) or isinstance(actions, Iterable)):
            raise InputError("from_function takes two functions: actions(state) and outcomes(state, action).")
        if not isinstance(max_states, Integral | float) or not max_states >= 1:
            raise InputError(f"max_states must be at least 1, not {max_states!r}.")
        if isinstance(actions, Iterable) and (isinstance(actions, type) or not callable(actions)):
            actions = _always(list(actions))  # a list, or an Enum
        self.actions_of, self.outcomes_of, self.max_states, self.cost = actions, outcomes, max_states, cost
        self.most_outcomes = OUTCOMES_PER_STATE * max_states
        self.states: list[Any] = []
        self.state_codes: dict[Any, int] = {}
        self.action_codes: dict[Any, int] = {}
        self.state, self.action, self.row_start = array("q"), array("i"), array("q", [0])
        self.next_state, self.probability, self.reward = array("i"), array("d"), array("d")
        self.endings: dict[int, Any] = {}  # the outcomes that end the episode, and where they lead

    def draft(self, roots: Iterable[Any], terminal_value: Callable[[Any], float] | None) -> Draft:
        for root in roots:
            if _hashable(root, "a state") not in self.state_codes:
                self._admit(root)
        worth = {}
        for code, state in enumerate(self.states):  # which grows meanwhile
            if not self._add_rows(code, state) and terminal_value is not None:
                worth[code] = terminal_value(state)
            if code == EARLY_CHECK:
                check_rows(self._so_far())
        for outcome, target in self.endings.items():  # what lies beyond an ending is not explored
            found = self.state_codes.get(target)
            self.next_state[outcome] = self._admit(target) if found is None else found
        values = np.zeros(len(self.states))
        values[list(worth)] = numbers(list(worth.values()), "terminal_value")
        return self._so_far(values)

    def _so_far(self, terminal_value: Any = None) -> Draft:
        terminated = np.zeros(len(self.probability), bool)
        terminated[list(self.endings)] = True
        return Draft(
            Labels(self.states),
            Labels(self.action_codes),
            np.array(self.state),
            np.array(self.action),
            np.array(self.row_start),
            np.array(self.next_state),
            np.array(self.probability),
            reward=np.array(self.reward),
            terminated=terminated,
            terminal_value=terminal_value,
            cost=self.cost,
        )

    def _allowed(self, state: Any) -> Iterable[Any]:
        allowed = self.actions_of(state)
        if allowed is None:
            return ()
        if isinstance(allowed, str) or not hasattr(allowed, "__iter__"):
            raise InputError(
                f"actions({short_repr(state)}) must give a list of actions, not {short_repr(allowed)}."
            )
        # The order of a set changes from run to run, and would change how ties are broken.
        return sorted(allowed, key=repr) if isinstance(allowed, set | frozenset) else allowed

    def _add_rows(self, code: int, state: Any) -> int:
        """Gives how many it added. This is all of the time that exploring takes, and so is one function."""
        known, next_state, chances, rewards = (
            self.state_codes.get,
            self.next_state,
            self.probability,
            self.reward,
        )
        rows, budget = len(self.state), self.most_outcomes - len(chances)
        for action in self._allowed(state):
            try:
                self.action.append(self.action_codes[action])
            except (KeyError, TypeError):
                self.action.append(self._admit_action(action))
            if not hasattr(outcomes := self.outcomes_of(state, action), "__iter__"):
                raise _malformed(state, action, outcomes)
            for outcome in outcomes:
                if (budget := budget - 1) < 0:
                    raise self._endless(f"{self.most_outcomes:,.0f} outcomes", state)
                try:
                    if len(outcome) == 3:
                        chance, target, reward = outcome
                        ends = False
                    else:
                        chance, target, reward, ends = outcome
                    if chance == 0:  # it may name a state that does not exist
                        continue
                    chances.append(chance)
                    rewards.append(reward)
                    found = known(target)
                    if ends:
                        self.endings[len(next_state)], found = target, code
                except (TypeError, ValueError, OverflowError, RecursionError) as error:
                    raise _malformed(state, action, outcome) from error
                next_state.append(self._admit(target) if found is None else found)
            self.state.append(code)
            self.row_start.append(len(chances))
        return len(self.state) - rows

    def _admit_action(self, action: Any) -> int:
        check_size(_hashable(action, "an action"))
        return self.action_codes.setdefault(action, len(self.action_codes))

    def _admit(self, state: Any) -> int:
        code = len(self.states)
        if code >= self.max_states:
            raise self._endless(f"{self.max_states:,.0f} states", state)
        if code < 256 or code % 32 == 0:  # a state that grows does so step by step
            check_size(state)
        self.state_codes[state] = code
        self.states.append(state)
        return code

    def _endless(self, limit: str, state: Any) -> InputError:
        return InputError(
            f"the model has passed {limit} and is still growing, lately at state {short_repr(state)}. "
            "Does a count lack a cap, or a float need rounding? If it is really this large, raise max_states."
        )


def _always(actions: list[Any]) -> Callable[[Any], list[Any]]:
    return lambda state: actions


def _hashable(label: Any, what: str) -> Any:
    try:
        hash(label)
    except TypeError as error:
        raise InputError(
            f"{what} must be hashable, such as text or a tuple, not {short_repr(label)}."
        ) from error
    return label


def _malformed(state: Any, action: Any, outcome: Any) -> InputError:
    return InputError(
        f"outcomes({short_repr(state)}, {short_repr(action)}) gave {short_repr(outcome)}. It must yield (probability, "
        "next_state, reward): two numbers around a hashable state, such as a tuple."
    )
