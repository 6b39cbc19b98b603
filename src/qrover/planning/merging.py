"""Merging each loop of a model into one state, and bringing a policy back."""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import Loops, head_for, owners, take_rows


class Merged:
    """A model in which each loop is one state. It has every row that leaves the loop, and a last that stops.

    `stop` is what stopping pays, in all or for each state; with None there is no stopping.
    """

    def __init__(self, source: Dynamics, loops: Loops, stop: Floats | float | None = 0.0) -> None:
        self.source, self.loops = source, loops
        states = np.arange(len(loops.member), dtype=np.int32)
        self.dynamics, self.kept, self.state = source, states, states
        if loops.member.max() >= 0:
            stands_for = np.where(loops.member >= 0, loops.member, states)
            self.kept = states[stands_for == states]  # for each merged state, one of the source's
            self.state = self.kept.searchsorted(stands_for).astype(np.int32)  # and the other way
            self.dynamics, self._source_row = self._merge(stop)

    def original(self, state: int | np.integer) -> int:
        return int(self.kept[state])

    def lift(self, rows: Indices) -> Indices:
        """A policy for the source. In a loop it walks to the way out that was chosen, or else stays."""
        if self.dynamics is self.source:
            return rows.copy()
        chosen = self._source_row[rows[rows >= 0]]
        chosen = chosen[chosen < len(self.source.reward)]
        lifted = np.full(len(self.state), -1, np.int64)
        lifted[owners(self.source)[chosen]] = chosen
        walk = head_for(take_rows(self.source, self.loops.rows), lifted >= 0)[1]
        return np.where((lifted < 0) & (walk >= 0), self.loops.rows[walk], lifted)

    def _merge(self, stop: Floats | float | None) -> tuple[Dynamics, Indices]:
        source = self.source
        stopping = self.kept[self.loops.member[self.kept] >= 0][: 0 if stop is None else None]
        pay = np.broadcast_to(0.0 if stop is None else stop, len(self.state))[stopping]
        extended = source._replace(
            action=np.append(source.action, np.full(len(pay), -1, np.int32)),
            reward=np.append(source.reward, pay),
            ending=np.append(source.ending, np.ones(len(pay))),
            row_start=np.append(source.row_start, np.full(len(pay), source.row_start[-1])),
            terminal_value=source.terminal_value[self.kept],
        )
        owner = self.state[np.append(owners(source), stopping)]
        rows = np.delete(np.arange(len(owner)), self.loops.rows)
        rows = rows[np.argsort(owner[rows], kind="stable")]
        merged = take_rows(extended, rows, owner[rows].searchsorted(np.arange(len(self.kept) + 1)))
        if len(self.kept) == len(self.state):  # each loop is one state already
            return merged, rows
        return merged._replace(next_state=self.state[merged.next_state]), rows
