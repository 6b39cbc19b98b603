"""Models from functions, by a breadth-first search of the states that can be reached."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.serialization import check_size
from qrover.mdp.amounts import in_time
from qrover.mdp.assemble import RawModel, check_rows, real_array
from qrover.mdp.dynamics import DURATION

OUTCOMES_PER_STATE = 10  # times `max_states` limits the outcomes, so that an infinite model is soon refused
FIRST_CHECK_AFTER = 1_000  # states, so that a large broken model fails at once

ActionFunction = Callable[[Label], Iterable[Label] | None]
OutcomeFunction = Callable[[Label, Label], Iterable[Sequence[Any]]]  # (probability, next_state, reward)


def start_chances(start: object) -> Mapping[Label, float] | None:
    if start is None or isinstance(start, Mapping):
        return start
    starts = list(start) if isinstance(start, list | set | range) else [start]
    try:
        return dict.fromkeys(starts, 1 / max(len(set(starts)), 1))
    except TypeError as error:
        raise InputError(f"start must be hashable, such as a number, text or a tuple: {error}.") from error


class StateExplorer:
    """Numbers the states in the order in which they are met."""

    def __init__(
        self,
        actions: ActionFunction | Iterable[Label],
        outcomes: OutcomeFunction,
        max_states: int,
        cost: bool,
        rate: bool = False,
    ) -> None:
        if not callable(outcomes) or not (callable(actions) or isinstance(actions, Iterable)):
            raise InputError("from_function takes two functions: actions(state) and outcomes(state, action).")
        if not isinstance(max_states, Integral | float) or not max_states >= 1:
            raise InputError(f"max_states must be at least 1, not {max_states!r}.")
        if isinstance(actions, Iterable) and (isinstance(actions, type) or not callable(actions)):
            listed = list(actions)  # an Enum is callable too
            self.actions_of: ActionFunction = lambda state: listed
        else:
            self.actions_of = actions
        self.outcomes_of, self.max_states, self.cost = outcomes, max_states, cost
        self.rate = rate
        self.max_outcomes = OUTCOMES_PER_STATE * max_states
        self.states: list[Label] = []
        self.state_codes: dict[Label, int] = {}
        self.action_codes: dict[Label, int] = {}
        self.state, self.action, self.row_start = array("q"), array("i"), array("q", [0])
        self.next_state, self.probability, self.reward = array("i"), array("d"), array("d")
        self.endings: dict[int, Label] = {}  # the outcomes that end the episode, and where they lead
        self.amounts: dict[
            str, tuple[array[int], array[float]]
        ] = {}  # the outcomes that have each, and its values

    def explore(self, roots: Iterable[Label], terminal_value: Callable[[Label], float] | None) -> RawModel:
        for root in roots:
            if _hashable(root, "a state") not in self.state_codes:
                self._add_state(root)
        worth = {}
        for code, state in enumerate(self.states):  # the list grows as states are found
            if not self._add_rows(code, state) and terminal_value is not None:
                worth[code] = terminal_value(state)
            if code == FIRST_CHECK_AFTER:
                check_rows(self._model_so_far())
        for outcome, target in self.endings.items():  # what lies beyond an ending is not explored
            found = self.state_codes.get(target)
            self.next_state[outcome] = self._add_state(target) if found is None else found
        values = np.zeros(len(self.states))
        values[list(worth)] = real_array(list(worth.values()), "terminal_value")
        return self._model_so_far(values)

    def _model_so_far(self, terminal_value: Floats | None = None) -> RawModel:
        terminated = np.zeros(len(self.probability), bool)
        terminated[list(self.endings)] = True
        amounts = {}
        for name, (outcomes, values) in self.amounts.items():
            amounts[name] = np.full(len(self.probability), float(name == DURATION))
            amounts[name][np.array(outcomes)] = values
        raw = RawModel(
            states=Labels.of_named_tuples(self.states),
            actions=Labels.of_named_tuples(list(self.action_codes)),
            state=np.array(self.state),
            action=np.array(self.action),
            row_start=np.array(self.row_start),
            next_state=np.array(self.next_state),
            probability=np.array(self.probability),
            reward=np.array(self.reward),
            terminated=terminated,
            terminal_value=terminal_value,
            amounts=amounts,
            cost=self.cost,
        )
        return in_time(raw, self.rate)

    def _allowed(self, state: Label) -> Iterable[Label]:
        allowed = self.actions_of(state)
        if allowed is None:
            return ()
        if isinstance(allowed, str) or not hasattr(allowed, "__iter__"):
            raise InputError(
                f"actions({short_repr(state)}) must give a list of actions, not {short_repr(allowed)}."
            )
        # The order of a set changes from run to run, and would change how ties are broken.
        return sorted(allowed, key=repr) if isinstance(allowed, set | frozenset) else allowed

    def _add_rows(self, code: int, state: Label) -> int:
        """Gives how many rows it added. All the time of a search is spent here, so it makes few calls."""
        code_of, next_state = self.state_codes.get, self.next_state
        chances, rewards = self.probability, self.reward
        rows, budget = len(self.state), self.max_outcomes - len(chances)
        for action in self._allowed(state):
            try:
                self.action.append(self.action_codes[action])
            except (KeyError, TypeError):
                self.action.append(self._add_action(action))
            if not hasattr(outcomes := self.outcomes_of(state, action), "__iter__"):
                raise _malformed(state, action, outcomes)
            for outcome in outcomes:
                if (budget := budget - 1) < 0:
                    raise self._too_large(f"{self.max_outcomes:,.0f} outcomes", state)
                try:
                    if len(outcome) == 3:
                        chance, target, reward = outcome
                        ends = False
                    else:
                        chance, target, reward, ends = self._without_amounts(outcome)
                    if chance == 0:  # it may name a state that does not exist
                        continue
                    chances.append(chance)
                    rewards.append(reward)
                    found = code_of(target)
                    if ends:
                        self.endings[len(next_state)], found = target, code
                except (TypeError, ValueError, OverflowError, RecursionError) as error:
                    raise _malformed(state, action, outcome) from error
                next_state.append(self._add_state(target) if found is None else found)
            self.state.append(code)
            self.row_start.append(len(chances))
        return len(self.state) - rows

    def _without_amounts(self, outcome: Sequence[Any]) -> Sequence[Any]:
        """Keep the measures and the duration that an outcome may end with."""
        if type(outcome[-1]) is bool or not isinstance(outcome[-1], Mapping):
            return outcome
        for name, value in outcome[-1].items() if outcome[0] != 0 else ():
            outcomes, values = self.amounts.setdefault(str(name), (array("q"), array("d")))
            outcomes.append(len(self.probability))
            values.append(value)
        return outcome[:-1] if len(outcome) > 4 else (*outcome[:3], False)

    def _add_action(self, action: Label) -> int:
        check_size(_hashable(action, "an action"))
        return self.action_codes.setdefault(action, len(self.action_codes))

    def _add_state(self, state: Label) -> int:
        code = len(self.states)
        if code >= self.max_states:
            raise self._too_large(f"{self.max_states:,.0f} states", state)
        if code < 256 or code % 32 == 0:  # a state that grows does so step by step
            check_size(state)
        self.state_codes[state] = code
        self.states.append(state)
        return code

    def _too_large(self, limit: str, state: Label) -> InputError:
        return InputError(
            f"the model has passed {limit} and is still growing, lately at state {short_repr(state)}. "
            "Does a count lack a cap, or a float need rounding? If it is really this large, raise max_states."
        )


def _hashable(label: Label, what: str) -> Label:
    try:
        hash(label)
    except TypeError as error:
        raise InputError(
            f"{what} must be hashable, such as text or a tuple, not {short_repr(label)}."
        ) from error
    return label


def _malformed(state: Label, action: Label, outcome: object) -> InputError:
    return InputError(
        f"outcomes({short_repr(state)}, {short_repr(action)}) gave {short_repr(outcome)}. It must yield "
        "(probability, next_state, reward): two numbers around a hashable state, such as a tuple."
    )
