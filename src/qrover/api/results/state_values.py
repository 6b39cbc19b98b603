"""The result of `estimate_values`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class StateValues:
    """What a policy was seen to earn, or cost, from each state. `values` is NaN where nothing was seen."""

    states: Labels
    values: Floats
    visits: Indices
    method: str
    discount: float
    trace: "pl.DataFrame | None" = None  # each transition's TD target and error

    def value(self, state: Label) -> float:
        value = float(self.values[self.states.index(state, "state")])
        if np.isnan(value):
            cut_off = " in an episode that went on long enough" * (self.method == "direct")
            raise InputError(
                f"state {short_repr(state)} has no estimate: the policy never acted there{cut_off}."
            )
        return value

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state: `state` (or its own columns), `value` (null if unknown) and `visits`."""
        import polars as pl

        states = self.states.to_columns("state", taken=["value", "visits"])
        return pl.DataFrame({**states, "value": self.values, "visits": self.visits}, nan_to_null=True)

    def __repr__(self) -> str:
        known = int(np.isfinite(self.values).sum())
        return f"<StateValues: {known:,} of {len(self.states):,} states, by {self.method}>"
