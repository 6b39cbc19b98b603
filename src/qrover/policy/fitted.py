"""The table that `fit` makes of a log."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Indices
from qrover.core.errors import InputError
from qrover.core.labels import shown
from qrover.policy.base import Stored
from qrover.policy.table import TablePolicy


class FittedTable(TablePolicy):
    """A table that refuses to guess where the log shows no decision.

    Where it keeps past practice, it draws each action as often as the log did, and calls the commonest best.
    """

    kind = "fitted_table"
    origin: dict[str, Any] | None = None  # the log's fingerprint, and the value that rows held out gave

    def covers(self, state: Any) -> bool:
        """Whether the log shows a decision in this state."""
        return (index := self.states.find(state)) >= 0 and bool(self.chosen[index] >= 0)

    def __call__(self, state: Any, mask: Any = None) -> Any:
        self._one(state)
        return super().__call__(state, mask)

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        return super().batch(self._seen(states), mask)

    def sample(
        self, states: Sequence[Any] | Array, rng: np.random.Generator, mask: Any = None
    ) -> Sequence[Any] | Array:
        return super().sample(self._seen(states), rng, mask)

    def to_stored(self) -> Stored:
        spec, arrays = super().to_stored()
        return Stored(spec | {"origin": self.origin}, arrays)

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        policy = super().from_stored(stored)
        policy.origin = stored.spec["origin"]
        return policy

    def _seen(self, states: Sequence[Any] | Array) -> Sequence[Any] | Array:
        if len(states) and (found := self.states.find_all(states)).min() < 0:
            raise _unseen(states[int(found.argmin())])
        return states

    def _one(self, state: Any) -> Indices:
        if (index := self.states.find(state)) < 0:
            raise _unseen(state)
        return np.array([index])

    def _no_action(self, index: int) -> InputError:
        return InputError(
            f"the log shows no decision in state {shown(self.states[index])}, so there is no advice."
        )


def _unseen(state: Any) -> InputError:
    return InputError(
        f"the state {shown(state)} was never seen in the log, so there is no advice. policy.covers(state) "
        "tells."
    )
