"""The table that `fit` makes of a log."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.policies.base import StoredPolicy, named_actions, sample_categorical
from qrover.policies.table import TablePolicy

EXPECTED_ROWS = 5  # of an action in a state, for its absence to suggest that it is forbidden there
RARELY_ABSENT = 0.1  # of the rows may be in such states


class FittedTable(TablePolicy):
    """Where it keeps past practice, it draws actions in the log's shares, and calls the commonest best.

    In a state where the log shows no decision, it follows past practice in the states that share most of its
    labels. An action that those often lack may be forbidden, as a taken square is, and is left out.
    """

    kind = "fitted_table"
    origin: dict[str, Any] | None = None  # the log's fingerprint, and the value that rows held out gave
    column = "state"  # the name of the state, if it is one column
    visits: Floats | None = None  # for each row of the table, how often the log shows it

    def covers(self, state: Any) -> bool:
        """Whether the log shows a decision in this state."""
        return (index := self.states.find(self._by_name(state))) >= 0 and bool(self.chosen[index] >= 0)

    def __call__(self, state: Any, mask: Any = None) -> Any:
        if self.covers(state := self._by_name(state)):
            return super().__call__(state, mask)
        return self.actions[int(self._past_practice(state, self._mask(mask, ())).argmax())]

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        states, index, flags = self._located(states, mask)
        covered, best = index >= 0, np.empty(len(index), int)
        best[covered] = self.action[self._best(index[covered], None if flags is None else flags[covered])]
        for at in np.flatnonzero(~covered).tolist():
            best[at] = self._past_practice(states[at], None if flags is None else flags[[at]]).argmax()
        return named_actions(self.actions, best)

    def chances(self, states: Sequence[Any] | Array, mask: Any = None) -> Floats:
        """A row for each state, in the order of `actions`."""
        states, index, flags = self._located(states, mask)
        covered, result = np.flatnonzero(index >= 0), np.zeros((len(index), len(self.actions)))
        rows, starts, chances = self._chances(index[covered], None if flags is None else flags[covered])
        result[covered.repeat(np.diff(starts)), self.action[rows]] = chances
        for at in np.flatnonzero(index < 0).tolist():
            result[at] = self._past_practice(states[at], None if flags is None else flags[[at]])
        return result

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        if self.covers(state := self._by_name(state)):
            return super().probabilities(state, mask)
        chances = self._past_practice(state, self._mask(mask, ())).tolist()
        return {action: chance for action, chance in zip(self.actions, chances, strict=True) if chance}

    def sample(
        self, states: Sequence[Any] | Array, rng: np.random.Generator, mask: Any = None
    ) -> Sequence[Any] | Array:
        return named_actions(self.actions, sample_categorical(self.chances(states, mask), rng))

    def to_stored(self) -> StoredPolicy:
        spec, arrays = super().to_stored()
        return StoredPolicy(
            spec | {"origin": self.origin, "column": self.column},
            arrays | ({} if self.visits is None else {"visits": self.visits}),
        )

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        policy = super().from_stored(stored)
        policy.origin, policy.visits = stored.spec["origin"], stored.arrays.get("visits")
        policy.column = stored.spec.get("column", cls.column)
        return policy

    @property
    def _names(self) -> list[str]:
        return list(self.states.columns) or [self.column]

    def _by_name(self, state: Any) -> Any:
        """A mapping or a row of a frame, as the state that its columns make."""
        if not hasattr(state, "keys") or self.states.find(state) >= 0:
            return state
        if missing := [name for name in self._names if name not in state]:
            raise InputError(
                f"the state {short_repr(state)} has no {missing[0]!r}. Give {', '.join(self._names)}."
            )
        return tuple(state[name] for name in self._names) if self.states.columns else state[self.column]

    def _located(self, states: Any, mask: Any) -> tuple[Sequence[Any] | Array, Indices, Flags | None]:
        """The states, read by name if they are a frame; the position of each that is covered; the mask."""
        if hasattr(states, "columns") and hasattr(states, "to_numpy"):
            names = self._names if set(self._names) <= set(states.columns) else list(states.columns)
            if len(names) != max(len(self._names), 1):
                raise InputError(
                    f"a state is ({', '.join(self._names)}), not the columns {short_repr(names)}."
                )
            columns = [states[name].to_list() for name in names]
            states = list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]
        elif hasattr(states, "to_list"):
            states = states.to_list()
        elif len(states) and hasattr(states[0], "keys"):
            states = list(map(self._by_name, states))
        index = self.states.find_all(states)
        return states, np.where(self.chosen[index] >= 0, index, -1), self._mask(mask, (len(index),))

    def _past_practice(self, state: Any, mask: Flags | None) -> Floats:
        """The chance of each action in a state that is not covered. `mask` has one row."""
        if (index := self.states.find(state)) >= 0 and self.state_values()[index] == 0:
            raise InputError(f"the policy has no action in state {short_repr(state)}: it ends the episode.")
        owner = np.repeat(np.arange(len(self.states)), np.diff(self.state_start))
        likeness = self._labels_shared(state)[owner]
        visits = (likeness == likeness.max()) * (0.0 if self.visits is None else self.visits)
        taken, in_state = np.bincount(self.action, visits, len(self.actions)), np.bincount(owner, visits)
        if mask is None:
            enough = EXPECTED_ROWS * visits.sum() / np.maximum(taken, 1e-9)  # rows, for a state to show each
            rich, rows = np.sort(in_state), in_state[owner]
            could_show = np.append(rich[::-1].cumsum()[::-1], 0)[rich.searchsorted(enough)]
            do_show = np.bincount(self.action, rows * (rows >= enough[self.action]), len(self.actions))
            mask = (could_show - do_show <= RARELY_ABSENT * visits.sum())[None]
        taken *= mask[0]
        if not taken.any():
            raise InputError(
                f"the state {short_repr(state)} was never seen in the log, and nothing tells which actions it "
                "allows, so there is no advice. policy.covers(state) tells."
            )
        return taken / taken.sum()

    def _labels_shared(self, state: Any) -> Indices:
        """For each state of the table, in how many columns it is the same as this one."""
        if not (parts := self.states.parts()):
            return np.zeros(len(self.states), int)
        if not isinstance(state, list | tuple | np.ndarray) or len(state) != len(parts):
            raise InputError(f"a state is ({', '.join(parts)}), not {short_repr(state)}.")
        return np.sum([code == own.find(x) for (own, code), x in zip(parts.values(), state, strict=True)], 0)
