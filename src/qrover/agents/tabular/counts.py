"""The counted model, and plans made in it."""

import math

import numpy as np

from qrover.agents.tabular.table import ENDED
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.plan import Plan, Unbounded
from qrover.planning.solvers import plan

ALMOST_ONE = 0.999  # stands in for discount 1 while the counts show no way to end
UNKNOWN_WORTH = 100.0  # in spans of value, so that a frontier draws the learner from far away
NOISE_DOUBT = 2.0  # an action that was unlucky at first must get its second chance
_SHIFT = 32


class Counts:
    """How often each row led to each next state, and the sums of its rewards."""

    def __init__(self) -> None:
        self.pairs, self.times = np.empty(0, np.int64), np.empty(0)  # (row, next state), in rising order
        self.sums = np.empty((3, 0))  # for each row: of 1, of the reward and of its square
        self.richest = 0.0  # of all single rewards

    def add(self, transitions: Array, rows: int) -> None:
        row, reward = transitions["row"].copy(), transitions["reward"].copy()
        if rows > self.sums.shape[1]:
            self.sums = np.pad(self.sums, [(0, 0), (0, rows - self.sums.shape[1])])
        self.sums += [np.bincount(row, weights, rows) for weights in (None, reward, reward**2)]
        self.richest = float(reward.max(initial=self.richest))
        keys = (row << _SHIFT) + transitions["next_state"]
        pairs, times = np.unique(keys[transitions["next_state"] != ENDED], return_counts=True)
        places = self.pairs.searchsorted(pairs)
        old = np.append(self.pairs, -1)[places] == pairs
        self.times[places[old]] += times[old]
        self.pairs = np.insert(self.pairs, places[~old], pairs[~old])
        self.times = np.insert(self.times, places[~old], times[~old])

    def model(self, state_start: Indices, kept: Flags, leaf_value: float) -> Dynamics:
        """Of the `kept` rows, which have all been tried. A state without any is worth `leaf_value`."""
        rows, inside = np.flatnonzero(kept), kept[self.pairs >> _SHIFT]
        pairs, times = self.pairs[inside], self.times[inside]
        owner, visits = (kept.cumsum() - 1)[pairs >> _SHIFT], self.sums[0, rows]
        starts = rows.searchsorted(state_start)
        return Dynamics(
            starts,
            np.arange(len(rows), dtype=np.int32),
            self.sums[1, rows] / visits,
            1 - np.bincount(owner, times, len(rows)) / visits,
            owner.searchsorted(np.arange(len(rows) + 1)),
            (pairs & (2**_SHIFT - 1)).astype(np.int32),
            times / visits[owner],
            np.where(np.diff(starts) == 0, leaf_value, 0.0),
        )

    def hopeful_model(
        self, state_start: Indices, kept: Flags, values: Floats, discount: float, doubt: float
    ) -> Dynamics:
        """Each row may lead to a place better than any seen, with a chance that falls as it is tried.

        `values` are those of the plain model. With the richest reward seen they set the scale, so the units
        of reward do not matter.
        """
        model, visits = self.model(state_start, kept, 0.0), self.sums[0, kept]
        live = values[np.diff(model.state_start) > 0] if len(visits) else np.zeros(1)
        span = max(np.ptp(live), np.abs(model.reward).max(initial=0), self.richest) or 1.0
        top, owner = max(live.max(), 0.0), np.arange(len(visits)).repeat(np.diff(model.row_start))
        ahead = discount * values[model.next_state]
        mean, square = (np.bincount(owner, model.probability * x, len(visits)) for x in (ahead, ahead**2))
        spread = np.sqrt(np.maximum(square - mean**2 + self.sums[2, kept] / visits - model.reward**2, 0))
        hope = np.minimum(doubt / visits + NOISE_DOUBT * spread / span * np.sqrt(doubt / visits), 0.5)
        return model._replace(
            reward=model.reward + hope * (live.max() + span - model.reward),
            ending=model.ending + hope * (1 - model.ending),
            probability=model.probability * (1 - hope[owner]),
            terminal_value=np.where(np.diff(model.state_start) == 0, top + UNKNOWN_WORTH * span, 0.0),
        )

    def state(self) -> Arrays:
        return {
            "pairs": self.pairs,
            "times": self.times,
            "sums": self.sums,
            "richest": np.array([self.richest]),
        }

    def restore(self, state: Arrays) -> None:
        self.pairs, self.times, self.sums = (state[name].copy() for name in ("pairs", "times", "sums"))
        self.richest = float(state.get("richest", [0])[0])


def unit_of(model: Dynamics) -> float:
    """A power of 2 near the size of a typical reward."""
    sizes = np.abs(np.concatenate([model.reward, model.terminal_value]))
    return 2.0 ** round(float(np.log2(sizes[sizes > 0]).mean())) if sizes.any() else 1.0


def in_units(model: Dynamics, unit: float) -> Dynamics:
    """The same model with rewards of about 1, so that a plan does not depend on their unit."""
    return model._replace(reward=model.reward / unit, terminal_value=model.terminal_value / unit)


def best_plan(model: Dynamics, discount: float, values: Floats | None = None) -> Plan:
    """The planner's answer, or the nearest thing to one: a model of few samples may have none."""
    unit, states = unit_of(model), len(model.terminal_value)
    if not len(model.reward):
        return Plan(model.terminal_value, np.full(states, -1), model.reward, 0.0)
    start = values / unit if values is not None and len(values) == states else None
    try:
        found = plan(in_units(model, unit), discount, values=start)
    except NotConverged as error:
        if discount == 1 and (isinstance(error, Unbounded) or not math.isfinite(error.partial.error_bound)):
            return best_plan(model, ALMOST_ONE, values)
        found = error.partial
    return found._replace(values=found.values * unit, q=found.q * unit)
