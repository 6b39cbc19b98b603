"""The tables that `fit` makes of a log, for labelled states and for binned ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, short_repr
from qrover.policies.base import StoredPolicy, named_actions, sample_categorical
from qrover.policies.features import Bins, Features
from qrover.policies.measured import BehaviourModel, BoostedPolicy, FitOrigin, MeasuredPolicy, SupportedPolicy
from qrover.policies.rules import RulePolicy
from qrover.policies.table import TablePolicy

EXPECTED_ROWS = 5  # of an action in a state, for its absence to suggest that it is forbidden there
MOST_ABSENT = 0.1  # of the rows may be in such states, for the action to count as allowed everywhere
CERTAIN = 1 - 1e-6  # a higher probability is 1 but for rounding


class FittedTable(TablePolicy):
    """Where it keeps the behaviour policy, it samples in the log's proportions, and the commonest is best.

    In a state where the log shows no decision, it copies the behaviour policy of the states that share most
    of its labels. An action that those often lack may be forbidden, as a taken square is, and is dropped.
    """

    kind = "fitted_table"
    origin: FitOrigin | None = None
    column = "state"  # the name of the state, if it is one column
    visits: Floats | None = None  # for each row of the table, how often the log shows it

    def covers(self, state: Label) -> bool:
        """Whether the log shows a decision in this state."""
        return (index := self.states.find(self._by_name(state))) >= 0 and bool(self.chosen[index] >= 0)

    def __call__(self, state: Label, mask: object = None) -> Label:
        if self.covers(state := self._by_name(state)):
            return super().__call__(state, mask)
        return self.actions[int(self._fallback(state, self._mask(mask, ())).argmax())]

    def batch(self, states: Sequence[Label] | Array, mask: object = None) -> Sequence[Label] | Array:
        states, index, flags = self._located(states, mask)
        covered, best = index >= 0, np.empty(len(index), int)
        best[covered] = self.action[self._best(index[covered], None if flags is None else flags[covered])]
        for position in np.flatnonzero(~covered).tolist():
            best[position] = self._fallback(
                states[position], None if flags is None else flags[[position]]
            ).argmax()
        return named_actions(self.actions, best)

    def chances(self, states: Sequence[Label] | Array, mask: object = None) -> Floats:
        """The probabilities π(a|s): a row for each state, in the order of `actions`."""
        states, index, flags = self._located(states, mask)
        covered, result = np.flatnonzero(index >= 0), np.zeros((len(index), len(self.actions)))
        rows, starts, probability = self._chances(index[covered], None if flags is None else flags[covered])
        result[covered.repeat(np.diff(starts)), self.action[rows]] = probability
        for position in np.flatnonzero(index < 0).tolist():
            result[position] = self._fallback(states[position], None if flags is None else flags[[position]])
        return result

    def probabilities(self, state: Label, mask: object = None) -> dict[Label, float]:
        if self.covers(state := self._by_name(state)):
            return super().probabilities(state, mask)
        row = self._fallback(state, self._mask(mask, ())).tolist()
        return {action: p for action, p in zip(self.actions, row, strict=True) if p}

    def sample(
        self, states: Sequence[Label] | Array, rng: np.random.Generator, mask: object = None
    ) -> Sequence[Label] | Array:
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

    def _by_name(self, state: Label) -> Label:
        """A mapping or a row of a frame, as the state that its columns make."""
        if not hasattr(state, "keys") or self.states.find(state) >= 0:
            return state
        if missing := [name for name in self._names if name not in state]:
            raise InputError(
                f"the state {short_repr(state)} has no {missing[0]!r}. Give {', '.join(self._names)}."
            )
        return tuple(state[name] for name in self._names) if self.states.columns else state[self.column]

    def _located(self, states: Any, mask: object) -> tuple[Sequence[Label] | Array, Indices, Flags | None]:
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

    def _fallback(self, state: Label, mask: Flags | None) -> Floats:
        """The probability of each action in a state that is not covered. `mask` has one row."""
        if (index := self.states.find(state)) >= 0 and self.state_values()[index] == 0:
            raise InputError(f"the policy has no action in state {short_repr(state)}: it ends the episode.")
        row_state = np.repeat(np.arange(len(self.states)), np.diff(self.state_start))
        similarity = self._labels_shared(state)[row_state]
        visits = (similarity == similarity.max()) * (0.0 if self.visits is None else self.visits)
        taken = np.bincount(self.action, visits, len(self.actions))
        taken *= self._usually_allowed(visits, taken, row_state) if mask is None else mask[0]
        if not taken.any():
            raise InputError(
                f"the state {short_repr(state)} was never seen in the log, and nothing tells which actions "
                "it allows, so there is no advice. policy.covers(state) tells."
            )
        return taken / taken.sum()

    def _usually_allowed(self, visits: Floats, taken: Array, row_state: Indices) -> Flags:
        """Whether each action appears in nearly all the states that have enough visits to show it."""
        needed = EXPECTED_ROWS * visits.sum() / np.maximum(taken, 1e-9)  # visits of a state, for each action
        by_state = np.bincount(row_state, visits)
        ordered, by_row = np.sort(by_state), by_state[row_state]
        could_show = np.append(ordered[::-1].cumsum()[::-1], 0)[ordered.searchsorted(needed)]
        do_show = np.bincount(self.action, by_row * (by_row >= needed[self.action]), len(self.actions))
        return could_show - do_show <= MOST_ABSENT * visits.sum()

    def _labels_shared(self, state: Label) -> Indices:
        """For each state of the table, in how many columns it is the same as this one."""
        if not (parts := self.states.parts()):
            return np.zeros(len(self.states), int)
        if not isinstance(state, list | tuple | np.ndarray) or len(state) != len(parts):
            raise InputError(f"a state is ({', '.join(parts)}), not {short_repr(state)}.")
        columns = zip(parts.values(), state, strict=True)
        return np.sum([codes == labels.find(cell) for (labels, codes), cell in columns], axis=0)


@dataclass(eq=False, repr=False)
class BinnedPolicy(MeasuredPolicy):
    """Takes the measurements themselves. `table` knows the states by the names of their bins.

    If the behaviour policy varied within the bins, `behaviour` is a model of it on the measurements. That is
    then followed where the table changes nothing, and where the table's action is not supported.
    """

    kind = "binned"

    bins: Bins
    table: FittedTable
    behaviour: BehaviourModel | None = None

    def __post_init__(self) -> None:
        self.features, self.actions = self.bins.features, self.table.actions

    @property
    def cost(self) -> bool:
        return self.table.cost

    @property
    def origin(self) -> FitOrigin | None:
        return self.table.origin

    @origin.setter
    def origin(self, origin: FitOrigin | None) -> None:
        self.table.origin = origin

    def covers(self, state: Label) -> bool:
        return self.table.covers(self._binned([state])[0])

    def batch(self, states: Sequence[Label] | Array, mask: object = None) -> Sequence[Label] | Array:
        if self.behaviour is None:
            return self.table.batch(self._binned(states), mask)
        groups, flags = self.behaviour.groups, self._mask(mask, len(states))
        chosen = groups.totals(self.chances(states, mask)).argmax(axis=1)
        return named_actions(self.actions, groups.member(chosen, flags))

    def chances(self, states: Sequence[Label] | Array, mask: object = None) -> Floats:
        points, flags = self.features.points(states), self._mask(mask, len(states))
        if (behaviour := self.behaviour) is None:
            return self.table.chances(self.bins(points), flags)
        logits = behaviour.logits(behaviour.quantiser(points), flags).astype(float)
        chosen = behaviour.groups.totals(self.table.chances(self.bins(points))) > CERTAIN
        return behaviour.groups.action_probabilities(behaviour.overridden(chosen, logits), flags)

    def q_values(self, state: Label) -> Array:
        return self.table.q_values(self._binned([state])[0])

    def to_stored(self) -> StoredPolicy:
        table, (features, labels) = self.table.to_stored(), self.features.to_stored()
        edges = {str(column): each for column, each in enumerate(self.bins.edges) if each is not None}
        arrays = nest("table", table.arrays) | nest("features", labels) | nest("edges", edges)
        arrays |= nest("behaviour", self.behaviour.to_stored()) if self.behaviour else {}
        return StoredPolicy({"table": table.spec, "features": features}, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored.spec, stored.arrays
        features = Features.from_stored(spec["features"], unnest("features", arrays))
        edges = tuple(arrays.get(f"edges/{column}") for column in range(len(features.names)))
        table = FittedTable.from_stored(StoredPolicy(spec["table"], unnest("table", arrays)))
        behaviour = unnest("behaviour", arrays)
        return cls(Bins(features, edges), table, BehaviourModel.from_stored(behaviour) if behaviour else None)

    def __repr__(self) -> str:
        return f"<BinnedPolicy: {len(self.table.states):,} bins of {', '.join(self.features.names)}>"

    def _binned(self, states: Sequence[Label] | Array) -> list[Label]:
        return self.bins(self.features.points(states))


FittedPolicy = FittedTable | BinnedPolicy | BoostedPolicy | SupportedPolicy | RulePolicy
