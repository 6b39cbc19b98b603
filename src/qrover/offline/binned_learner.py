"""`fit` with bins: a table chooses the actions, and the measurements themselves judge them.

Past practice may have varied within a bin. So the table weighs its rows by their propensities on the raw
columns, and each fold's policy is valued on the raw columns too, where its overlap with the log shows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.logs.log import Log
from qrover.offline.candidates import Advice, Candidate, Proposals, as_no_change
from qrover.offline.checks import remarks
from qrover.offline.doubly_robust import DoublyRobust, Predictions
from qrover.offline.empirical import grouped
from qrover.offline.fitted_q import FittedQ
from qrover.offline.measured import MeasuredLog
from qrover.offline.ordered_actions import Grouping
from qrover.offline.settings import FitSettings
from qrover.offline.table_learner import TableLearner
from qrover.policies.binned import BinnedPolicy
from qrover.policies.fitted import FittedTable


class BinnedLearner:
    def __init__(self, log: Log, data: MeasuredLog, grouping: Grouping, settings: FitSettings) -> None:
        assert log.binning is not None
        self.data, self.binning, self.settings = data, log.binning, settings
        pair = grouped(log.state, len(log.actions), log.action)[1]
        shares = np.bincount(pair)[pair] / np.bincount(log.state)[log.state]
        self.varies = np.log(data.behaviour.estimated).mean() > np.log(shares).mean()
        weighted = replace(log, propensity=data.behaviour.propensity) if self.varies else log
        self.table = TableLearner(weighted, data.discount, data.folds, grouping, settings)
        self.past, self.copy, self.new = (Predictions(data) for _ in range(3))
        self.no_change = np.full(self.table.counts.states, -1)
        self.kept = self._chances(self.no_change)

    def propose(self, done: Callable[[int], object]) -> Proposals:
        table = self.table
        runs = self.data.folds.each(self._run, done, threaded=True)
        baseline = DoublyRobust(self.past)
        copy = as_no_change(DoublyRobust(self.copy).gain(baseline).influence, self.settings.confidence)
        learned = []
        if table.changes():
            chances, advantages = zip(*runs, strict=True)
            final = self._chances(table.improved.chosen)
            gain = DoublyRobust(self.new).gain_of_final(baseline, final, chances, np.mean(advantages, axis=0))
            supported = table.supported() and not self.varies
            learned.append(Candidate(gain, lambda: self._advice(None), supported))
        past_practice = Candidate(copy, lambda: self._advice(self.no_change))
        return Proposals(baseline.value().influence, past_practice, learned, None, remarks(table.model))

    def _run(self, fold: int) -> tuple[Floats, Floats]:
        """The chances of the fold's policy, and the advantages, at each point."""
        table, model = self.table, FittedQ(self.data, fold)
        held, others = table.crossfit.split(fold)
        self.past.fill(fold, model.behaviour_values)
        self.copy.fill(fold, *model.near_behaviour(self.kept), self.kept)
        improved = table.learn(others, others.values(others.behaviour), held.rows)[0]
        chances = self._chances(improved.chosen)
        self.new.fill(fold, *model.converged(chances), chances)
        return chances, model.advantage

    def _chances(self, chosen: Indices) -> Floats:
        """For each point, as a `BinnedPolicy` gives them."""
        counts, behaviour = self.table.counts, self.data.behaviour
        by_cell = np.zeros((counts.states, len(counts.log.actions)), np.float32)
        by_cell[counts.owner, counts.action] = self.table.model.following(chosen)
        chances = by_cell[self.binning.cell]
        if self.varies:
            return behaviour.model.unless(chances > 1 - 1e-6, behaviour.rarity)
        return np.where(chances.any(axis=1, keepdims=True), chances, behaviour.chances)

    def _advice(self, chosen: Indices | None) -> Advice:
        advice = self.table.advice(chosen)
        assert isinstance(advice.policy, FittedTable)
        behaviour = self.data.behaviour.model if self.varies else None
        return advice._replace(policy=BinnedPolicy(self.binning.bins, advice.policy, behaviour))
