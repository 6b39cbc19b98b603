"""A policy that looks its states up in a table."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices, nest, rows_of_states, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.objective import signed
from qrover.core.serialization import JsonObject
from qrover.policies.base import Policy, StoredPolicy, checked_mask, named_actions
from qrover.policies.encodings import space_from_json
from qrover.policies.spaces import Mask, Space, Values

if TYPE_CHECKING:
    import polars as pl

_ARRAYS = ("state_start", "action", "q", "chosen", "probability", "value")


def best_rows(state_start: Indices, score: Floats) -> Indices:
    """The first row with the highest score in each state, or -1 where a state has no rows. NaN ranks last."""
    sizes = np.diff(state_start)
    best, live = np.full(len(sizes), -1, np.int64), sizes > 0
    if live.any():
        score, first = np.where(np.isnan(score), -np.inf, score), state_start[:-1][live]
        tops = np.flatnonzero(score == np.repeat(np.maximum.reduceat(score, first), sizes[live]))
        best[live] = tops[tops.searchsorted(first)]
    return best


class TablePolicy(Policy):
    """A Q-value for each allowed (state, action), which is a row, and the row chosen in each state.

    The rows of state s are `state_start[s]` to `state_start[s + 1]`, in rising order of `action`. As in a
    model's dynamics, `q` and `value` are to be maximised: with `cost` they are negated costs, and every
    method shows them as costs. `chosen` (-1 where a state has no rows) defaults to the first best row, or
    the first most likely one. A random policy has a `probability` for each row. `value`, for each state,
    defaults to what the policy's own rows are worth.
    """

    kind = "table"

    def __init__(
        self,
        states: Iterable[Label] | int,
        actions: Iterable[Label] | int,
        state_start: Indices,
        action: Indices,
        q: Floats,
        chosen: Indices | None = None,
        *,
        probability: Floats | None = None,
        value: Floats | None = None,
        cost: bool = False,
    ) -> None:
        self.states, self.actions = Labels.of(states), Labels.of(actions)
        self.state_start, self.action, self.q = state_start, action, q
        self.probability, self.value, self.cost = probability, value, cost
        if chosen is None:
            chosen = best_rows(state_start, q if probability is None else probability)
        self.chosen = chosen

    @classmethod
    def from_dense(
        cls,
        states: Iterable[Label] | int,
        actions: Iterable[Label] | int,
        q: Floats,
        allowed: Flags | None = None,
        *,
        probability: Floats | None = None,
        cost: bool = False,
    ) -> Self:
        """From arrays with a row for each state and a column for each action. They are copied."""
        allowed = np.ones(q.shape, bool) if allowed is None else np.asarray(allowed, bool)
        state_start = np.concatenate([[0], allowed.sum(axis=1).cumsum()])
        action = np.broadcast_to(np.arange(q.shape[1], dtype=np.int32), q.shape)[allowed]
        chances = None if probability is None else probability[allowed]
        return cls(states, actions, state_start, action, q[allowed], probability=chances, cost=cost)

    def __repr__(self) -> str:
        return f"<TablePolicy: {len(self.states):,} states, {len(self.actions):,} actions>"

    def __call__(self, state: Label, mask: Mask = None) -> Label:
        if mask is not None:
            return self.actions[self.action[self._best(self._one(state), self._mask(mask, ()))[0]]]
        index = self.states.index(state, "state")
        if (row := self.chosen[index]) < 0:
            raise self._no_action(index)
        return self.actions[self.action[row]]

    def batch(self, states: Values, mask: Mask = None) -> Values:
        """The best action in each state: an array where the actions are integers, and otherwise a list."""
        indices = self.states.indices(states, "state")
        return self._named(self._best(indices, self._mask(mask, (len(indices),))))

    def probabilities(self, state: Label, mask: Mask = None) -> dict[Label, float]:
        """The chance of each action that the state allows. What a mask forbids has none."""
        rows, _, chances = self._chances(self._one(state), self._mask(mask, ()))
        return dict(zip(self.actions.take(self.action[rows]), chances.tolist(), strict=True))

    def q_values(self, state: Label) -> Array:
        """The value of each action. One that is not allowed is worth -inf, or costs inf."""
        index = self.states.index(state, "state")
        rows = slice(self.state_start[index], self.state_start[index + 1])
        values = np.full(len(self.actions), -np.inf)
        values[self.action[rows]] = self.q[rows]
        return signed(values, self.cost)

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        if self.probability is None:
            return self.batch(states, mask)
        indices = self.states.indices(states, "state")
        rows, starts, chances = self._chances(indices, self._mask(mask, (len(indices),)))
        # The Gumbel-max trick: argmax(p / E), with exponential noise E, is a draw from p.
        return self._named(rows[best_rows(starts, chances / rng.exponential(size=len(rows)))])

    def choices(self) -> tuple[Indices, Indices, Floats]:
        """The positions of the state and the action, and the chance, of all that the policy may do."""
        rows = self.chosen[self.chosen >= 0] if self.probability is None else np.flatnonzero(self.probability)
        chances = np.ones(len(rows)) if self.probability is None else self.probability[rows]
        return self.state_start.searchsorted(rows, "right") - 1, self.action[rows], chances

    def random_states(self) -> Indices:
        """The positions of the states in which it may take more than one action."""
        return np.flatnonzero(np.bincount(self.choices()[0]) > 1)

    def state_values(self) -> Floats:
        """What the table expects from each state, in the order of `states`. A cost is shown as a cost."""
        if self.value is not None:
            return signed(self.value, self.cost)
        values, live = np.zeros(len(self.states)), self.chosen >= 0
        if self.probability is None:
            values[live] = self.q[self.chosen[live]]
        elif live.any():
            shares = self.probability * np.where(self.probability > 0, self.q, 0)
            values[live] = np.add.reduceat(shares, self.state_start[:-1][live])
        return signed(values, self.cost)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state: `state` (or its own columns), `action` (null if terminal) and `value`."""
        action, live = np.full(len(self.states), -1), self.chosen >= 0
        action[live] = self.action[self.chosen[live]]
        return self.frame_of(None, action, self.state_values())

    def frame_of(self, states: Indices | None, actions: Indices, values: Floats) -> "pl.DataFrame":
        """The columns of `to_frame`, for any positions of states and actions."""
        import polars as pl

        action_columns = self.actions.to_columns("action", actions, taken=["state", "value"])
        state_columns = self.states.to_columns("state", states, taken=[*action_columns, "value"])
        return pl.DataFrame({**state_columns, **action_columns, "value": values})

    def to_stored(self) -> StoredPolicy:
        spec: JsonObject = {"cost": self.cost}
        arrays = {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}
        for name, labels in (("states", self.states), ("actions", self.actions)):
            spec[name], stored = labels.to_stored()
            arrays |= nest(name, stored)
        return StoredPolicy(spec, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        states, actions = (Labels.from_stored(spec[x], unnest(x, arrays)) for x in ("states", "actions"))
        own = {name: arrays[name] for name in _ARRAYS if name in arrays}
        if not len(states) == len(own["chosen"]) == len(own["state_start"]) - 1:
            raise InputError("the saved policy is damaged: its arrays do not fit its states.")
        return cls(states, actions, cost=spec["cost"], **own)

    def _one(self, state: Label) -> Indices:
        return np.array([self.states.index(state, "state")])

    def _named(self, rows: Indices) -> Values:
        return named_actions(self.actions, self.action[rows])

    def _mask(self, mask: Mask, leading: tuple[int, ...]) -> Flags | None:
        return checked_mask(mask, self.actions, leading)

    def _no_action(self, index: int) -> InputError:
        return InputError(
            f"the policy has no action in state {short_repr(self.states[index])}: it is terminal."
        )

    def _best(self, indices: Indices, mask: Flags | None) -> Indices:
        """The chosen row of each state or, where the mask forbids it, the best that is left."""
        best = self.chosen[indices]
        if len(best) and best.min() < 0:
            raise self._no_action(int(indices[best.argmin()]))
        if mask is None or not len(
            overruled := np.flatnonzero(~mask[np.arange(len(best)), self.action[best]])
        ):
            return best
        rows, _, owner = rows_of_states(self.state_start, indices[overruled])
        left = mask[overruled[owner], self.action[rows]]
        rows, sizes = rows[left], np.bincount(owner[left], minlength=len(overruled))
        if not sizes.all():
            state = self.states[indices[overruled[sizes.argmin()]]]
            raise InputError(
                f"the mask forbids every action that the policy has in state {short_repr(state)}."
            )
        starts = np.concatenate([[0], sizes.cumsum()])
        best[overruled] = rows[best_rows(starts, self.q[rows])]
        if self.probability is not None:
            likeliest = rows[best_rows(starts, self.probability[rows])]
            best[overruled] = np.where(self.probability[likeliest] > 0, likeliest, best[overruled])
        return best

    def _chances(self, indices: Indices, mask: Flags | None) -> tuple[Indices, Indices, Floats]:
        """The rows of some states, where each state's begin, and the chance of each row."""
        best = self._best(indices, mask)
        rows, starts, owner = rows_of_states(self.state_start, indices)
        certain = (rows == best[owner]).astype(float)
        if self.probability is None:
            return rows, starts, certain
        if mask is None:
            return rows, starts, self.probability[rows]
        chances = self.probability[rows] * mask[owner, self.action[rows]]
        total = np.bincount(owner, chances)[owner]
        return rows, starts, np.divide(chances, total, out=certain, where=total > 0)


class CompoundActionPolicy(TablePolicy):
    """For actions that are arrays, tuples or dicts. A mask may also flag the options of each part."""

    kind = "compound_table"
    space: Space

    def __call__(self, state: Label, mask: Mask = None) -> Label:
        return self.batch([state], None if mask is None else [mask])[0]

    def _named(self, rows: Indices) -> Values:
        digits = np.transpose(np.unravel_index(self.action[rows], self.space.sizes))
        return [self.space.from_digits(each) for each in digits.tolist()]

    def _mask(self, mask: Mask, leading: tuple[int, ...]) -> Flags | None:
        if mask is not None:
            mask = [self.space.flags(each) for each in mask] if leading else self.space.flags(mask)
        return super()._mask(mask, leading)

    def to_stored(self) -> StoredPolicy:
        spec, arrays = super().to_stored()
        return StoredPolicy(spec | {"space": self.space.to_json()}, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        policy = super().from_stored(stored)
        policy.space = space_from_json(stored.spec["space"])
        return policy


def rows_of_choices(policy: TablePolicy, choices: Indices) -> Indices:
    """From each state's place among its own actions, on the last axis. A terminal state has -1."""
    return np.where(policy.chosen >= 0, policy.state_start[:-1] + choices, -1)
