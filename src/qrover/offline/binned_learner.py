"""`fit` with bins: a table chooses the actions, and they are evaluated on the measurements themselves.

The behaviour policy may have varied within a bin, which would confound the table. So the table weights its
rows by their propensities on the raw columns, and each fold's policy is evaluated on the raw columns too,
where its overlap with the log shows.
"""

from dataclasses import replace

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.logs.log import Log
from qrover.offline.cross_fitting import Candidate, CandidateSet, ExplainedPolicy, Tick, clone_gain, map_folds
from qrover.offline.doubly_robust import DoublyRobust, OutOfFold
from qrover.offline.empirical import distinct_pairs
from qrover.offline.fitted_q import FittedQ
from qrover.offline.measured import MeasuredLog
from qrover.offline.settings import FitSettings
from qrover.offline.table_learner import EmpiricalMDPLearner
from qrover.policies.fitted import CERTAIN, BinnedPolicy, FittedTable


class BinnedLearner:
    """`log` has the binned states, and `data` the measurements."""

    def __init__(self, log: Log, data: MeasuredLog, settings: FitSettings) -> None:
        assert log.binning is not None
        self.data, self.binning, self.settings = data, log.binning, settings
        pair = distinct_pairs(log.state, log.action, len(log.actions)).code
        binned_propensity = np.bincount(pair)[pair] / np.bincount(log.state)[log.state]
        # It varies within the bins if the measurements give the logged actions a higher likelihood.
        self.behaviour_varies = (
            np.log(data.behaviour.estimated_propensity).mean() > np.log(binned_propensity).mean()
        )
        weighted = replace(log, propensity=data.behaviour.propensity) if self.behaviour_varies else log
        self.table = EmpiricalMDPLearner(weighted, data.discount, data.folds, settings)
        self.under_behaviour, self._under_clone, self._under_learned = (OutOfFold(data) for _ in range(3))
        self._clone = self._at_points(self.table.no_change)

    def candidates(self, tick: Tick) -> CandidateSet:
        table, runs = self.table, map_folds(self._run, self.data.folds.count, tick)
        baseline = DoublyRobust(self.under_behaviour)
        clone = clone_gain(DoublyRobust(self._under_clone).gain(baseline).estimate, self.settings.confidence)
        learned = []
        if table.changes():
            policies, advantages = zip(*runs, strict=True)
            final, advantage = self._at_points(table.improvement.chosen), np.mean(advantages, axis=0)
            gain = DoublyRobust(self._under_learned).gain_of_final(baseline, final, policies, advantage)
            learned.append(Candidate(gain, self._build, table.corroborated() and not self.behaviour_varies))
        return CandidateSet(
            baseline=baseline.value().estimate,
            clone=Candidate(clone, lambda: self._build(table.no_change)),
            learned=learned,
            notes=table.notes(),
        )

    def _run(self, fold: int) -> tuple[Floats, Floats]:
        """The policy that is learned without a fold, and the advantages, at each point."""
        model, (held, training) = FittedQ(self.data, fold), self.table.estimator.split(fold)
        self.under_behaviour.fill(fold, model.behaviour_values)
        self._under_clone.fill(fold, *model.evaluate_clone(self._clone), self._clone)
        improvement, _ = self.table.learn(training, training.values(training.behaviour), held.rows)
        policy = self._at_points(improvement.chosen)
        self._under_learned.fill(fold, *model.fitted_q_evaluation(policy), policy)
        return policy, model.advantage

    def _at_points(self, chosen: Indices) -> Floats:
        """The probabilities that a `BinnedPolicy` would give, with a `chosen` pair, or -1, in each bin."""
        counts, behaviour = self.table.counts, self.data.behaviour
        by_state = np.zeros((counts.states, len(counts.log.actions)), np.float32)
        by_state[counts.pair_state, counts.pair_action] = self.table.model.overriding(chosen)
        policy = by_state[self.binning.point_state]
        if self.behaviour_varies:
            return behaviour.model.overridden(policy > CERTAIN, behaviour.logits)
        return np.where(policy.any(axis=1, keepdims=True), policy, behaviour.probabilities)

    def _build(self, chosen: Indices | None = None) -> ExplainedPolicy:
        explained = self.table.explained(chosen)
        assert isinstance(explained.policy, FittedTable)
        behaviour = self.data.behaviour.model if self.behaviour_varies else None
        return replace(explained, policy=BinnedPolicy(self.binning.bins, explained.policy, behaviour))
