"""`estimate_model`: the counted model of a log."""

import functools

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.labels import Labels
from qrover.logs.log import Log, check_log
from qrover.mdp.assemble import Draft
from qrover.mdp.model import MDP
from qrover.offline.empirical import divided, grouped


class CountedModel(MDP):
    """An MDP of a log's averages. It has only the actions that the log shows."""

    def __init__(self, log: Log) -> None:
        self._seen = seen = _Outcomes(log)
        draft, kept = seen.draft()
        super().__init__(
            draft, np.bincount(log.starts, minlength=len(kept))[kept] / len(log.starts), log.name
        )

    @functools.cached_property
    def counts(self) -> pl.DataFrame:
        """A row for each transition that the log shows, with its `count` and its mean reward or cost."""
        return self._seen.frame()


def estimate_model(log: Log) -> CountedModel:
    """The model that a log suggests, if every count is believed. `fit` believes less, and is usually right.

    A record that is cut off does not end: where the log does not show what followed, its pair goes on as it
    did at other times or, if there were none, stays where it is.
    """
    return CountedModel(check_log(log, "estimate_model", labelled=True))


class _Outcomes:
    """Unlike a `Counts`, this tells endings apart by the state that they reach."""

    def __init__(self, log: Log) -> None:
        self.log, size = log, len(log.states)
        pairs, pair = grouped(log.state, len(log.actions), log.action)
        keys, outcome = grouped(
            pair, 2 * (size + 1), 2 * (log.next_state.astype(np.int64) + 1) + log.terminated
        )
        self.pair, rest = np.divmod(keys, 2 * (size + 1))
        self.state, self.action = np.divmod(pairs[self.pair], len(log.actions))
        self.reached, self.ends = rest // 2 - 1, rest % 2 == 1
        self.count = np.bincount(outcome)
        # Averaged as differences from one of them, so that a sure reward stays exactly as typed.
        self.reward = np.empty(len(keys))
        self.reward[outcome] = log.reward
        self.reward += np.bincount(outcome, log.reward - self.reward[outcome]) / self.count

    def frame(self) -> pl.DataFrame:
        log, shown = self.log, self.ends | (self.reached >= 0)
        figures = {"count": self.count, "cost" if log.cost else "reward": log.signed(self.reward)}
        figures["terminated"] = self.ends
        action = log.actions.to_columns("action", self.action, taken=[*figures])
        state, reached = (
            log.states.to_columns("state", x, taken=[*action, *figures]) for x in (self.state, self.reached)
        )
        return pl.DataFrame(state | action | {f"next_{x}": y for x, y in reached.items()} | figures).filter(
            shown
        )

    def draft(self) -> tuple[Draft, Flags]:
        """Also tells which of the log's states the model has."""
        log, acts = self.log, np.bincount(self.state, minlength=len(self.log.states) + 1) > 0
        weight, lost = self._weights(acts)
        reached = np.where(lost | (self.reached < 0), self.state, self.reached)
        used = np.flatnonzero(weight)
        kept = acts[:-1] | (np.bincount(reached[used], minlength=len(log.states)) > 0)
        place = np.cumsum(kept) - 1
        first = np.flatnonzero(np.diff(self.pair[used], prepend=-1))
        draft = Draft(
            log.states if kept.all() else Labels(log.states.take(np.flatnonzero(kept))),
            log.actions, place[self.state[used[first]]], self.action[used[first]],
            np.append(first, len(used)), place[reached[used]], divided(weight, self._of_pair(weight))[used],
            reward=log.signed(self.reward[used]), terminated=self.ends[used], cost=log.cost,
        )  # fmt: skip
        return draft, kept

    def _weights(self, acts: Flags) -> tuple[Floats, Flags]:
        """Also flags the outcomes lost to view. A pair with no other is kept only if its state needs it."""
        lost = ~self.ends & ~acts[self.reached]
        going = ~self.ends & ~lost
        seen, missed = self._of_pair(self.count * going), self._of_pair(self.count * lost)
        weight = self.count * (1 + going * divided(missed, seen)) * ~(lost & (seen > 0))
        blind = self._of_pair(self.count * ~lost) == 0
        weight[blind & (np.bincount(self.state, ~blind) > 0)[self.state]] = 0
        return weight, lost

    def _of_pair(self, by_outcome: Floats | Indices) -> Array:
        return np.bincount(self.pair, by_outcome.astype(float))[self.pair]
