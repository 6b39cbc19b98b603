"""A table over a grid of states, which also answers between the grid's points."""

import numpy as np

from qrover.core.arrays import Array, Floats, Indices, rows_of_states
from qrover.core.errors import InputError
from qrover.core.interpolation import weighted_sum
from qrover.core.labels import Label, short_repr
from qrover.policies.spaces import Mask, Values
from qrover.policies.table import TablePolicy


class GridPolicy(TablePolicy):
    """Between points it takes the best interpolated Q-value or, if it is random, interpolates the chances.

    It keeps to the actions that all the points around allow, or those of the nearest if they share none.
    """

    kind = "grid_table"

    def __call__(self, state: Label, mask: Mask = None) -> Label:
        return self._acting_at([state])(0, mask)

    def batch(self, states: Values, mask: Mask = None) -> Values:
        return self._acting_at(states).batch(np.arange(len(states)), mask)

    def probabilities(self, state: Label, mask: Mask = None) -> dict[Label, float]:
        return self._acting_at([state]).probabilities(0, mask)

    def q_values(self, state: Label) -> Array:
        return self.table_at([state]).q_values(0)

    def sample(self, states: Values, rng: np.random.Generator, mask: Mask = None) -> Values:
        return self._acting_at(states).sample(np.arange(len(states)), rng, mask)

    def table_at(self, states: Values) -> TablePolicy:
        """A table for these states, which it knows by their positions."""
        corners, weights = self.states.neighbours(states, "state")
        taken = np.zeros(len(self.q)) if self.probability is None else self.probability
        if self.probability is None:
            taken[self.chosen[corners][self.chosen[corners] >= 0]] = 1.0
        allowed, q, chances = self._by_action(corners, self.q, taken)
        acting = weights * allowed.any(axis=1)  # a terminal point counts only for a state that is right on it
        total = acting.sum(axis=1, keepdims=True)
        weights = np.divide(acting, total, out=weights, where=total > 0)
        shared = (allowed | (weights == 0)[:, None]).all(axis=2)
        apart, nearest = ~shared.any(axis=1), weights.argmax(axis=1)
        weights[apart] = np.eye(weights.shape[1])[nearest[apart]]
        shared[apart] = allowed[np.flatnonzero(apart), :, nearest[apart]]
        q, chances = (weighted_sum(weights[:, None], x) for x in (q, chances))
        # Where the points agree, their action stands, as it may be the one of several equals that ends.
        best = np.where(shared, np.fmax(q, -np.finfo(float).max), -np.inf).argmax(axis=1)
        chances *= shared
        undecided = chances.max(axis=1) < 1 - 1e-12 if self.probability is None else ~chances.any(axis=1)
        chances[undecided] = np.arange(len(self.actions)) == best[undecided, None]
        chances /= chances.sum(axis=1, keepdims=True)
        return TablePolicy.from_dense(len(q), self.actions, q, shared, probability=chances, cost=self.cost)

    def _acting_at(self, states: Values) -> TablePolicy:
        table = self.table_at(states)
        if (table.chosen < 0).any():
            state = short_repr(states[int(table.chosen.argmin())])
            raise InputError(f"the policy has no action in state {state}: it is terminal.")
        return table

    def _by_action(self, corners: Indices, *by_row: Floats) -> list[Array]:
        """Which actions are allowed, and then each array, by state, action and corner."""
        rows, _, owner = rows_of_states(self.state_start, corners.ravel())
        state, corner = np.divmod(owner, corners.shape[1])
        dense = [
            np.zeros((len(corners), len(self.actions), corners.shape[1]), kind)
            for kind in (bool, *(float for _ in by_row))
        ]
        for array, values in zip(dense, (True, *(x[rows] for x in by_row)), strict=True):
            array[state, self.action[rows], corner] = values
        return dense
