"""A log of measured states, with the features and the behaviour policy that its estimators share."""

import functools
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.seeds import random_stream
from qrover.logs.log import Log, as_measured
from qrover.offline.boosting import BoostingData, quantiser_for
from qrover.offline.checks import MOST_CELLS
from qrover.offline.cross_fitting import grouped_folds, map_folds
from qrover.offline.lstd import NextStates, smooth_features
from qrover.policies.measured import ActionGroups, BehaviourModel, relative_logits, softmax
from qrover.policies.trees import Ensemble

FOLDS = 4
VALIDATION_PARTS = 5  # one of them stops the boosting
RESIDUAL_TREES = {"num_iterations": 30, "learning_rate": 0.3, "num_leaves": 12, "lambda_l2": 5}
BEHAVIOUR_TREES = {
    "objective": "multiclass",
    "num_iterations": 60,
    "learning_rate": 0.4,
    "num_leaves": 8,
    "lambda_l2": 2,
}
PROPENSITY_GROUPS = 8
BEHAVIOUR_ROWS = 200_000  # the most for each half
LEAST_PROPENSITY = 0.005  # that a logged action is taken to have had, relative to that of the likeliest
# The default support is the fraction that this many rows are of the log, within limits.
SUPPORTING_ROWS, LEAST_SUPPORT, MOST_SUPPORT = 500, 0.01, 0.04


class FittedBehaviour(NamedTuple):
    """The behaviour policy β(a|s)."""

    model: BehaviourModel
    logits: Floats  # for each point and action, relative to the likeliest
    probabilities: Floats  # for each point and action
    estimated_propensity: Floats  # for each row: β of its action, by trees that never saw the row
    propensity: Floats  # the same, unless the log gives it
    error: float  # the total variation distance between the models of the two halves


class MeasuredLog:
    """A function of the state is an array with a cell for each of the log's points.

    If the log's actions are bands, `groups` says which actions each stands for.
    """

    def __init__(
        self,
        log: Log,
        discount: float,
        *,
        folds: int | None,
        seed: int,
        support: float | None,
        groups: ActionGroups | None = None,
    ) -> None:
        log = as_measured(log)
        assert log.features is not None
        if len(log.points) * len(log.actions) > MOST_CELLS:
            raise InputError(
                f"{log.name} has {len(log.points):,} states and {len(log.actions):,} actions, and their "
                f"product may be {MOST_CELLS:,} at the most. Group the actions, or use fewer rows."
            )
        self.log, self.features, self.discount = log, log.features, discount
        self.folds, rng = grouped_folds(log, folds or FOLDS, seed), random_stream(seed, "measured")
        self.row_cluster = self.folds.row_clusters()
        self.row_fold: Indices = self.folds.cluster_fold[self.row_cluster]
        self._row_part = rng.permutation(np.arange(self.folds.clusters) % VALIDATION_PARTS)[self.row_cluster]

        visited = log.points[log.state]
        self.extent = np.array([np.fmin.reduce(visited), np.fmax.reduce(visited)])
        self.blanks: Flags = np.asarray(np.isnan(visited).any(axis=0))
        quantiser = quantiser_for(log.features, visited)
        self.codes = quantiser(log.points)
        self.boosting = BoostingData(quantiser, self.codes[log.state])
        self.basis = smooth_features(log, rng)
        self.next_states = NextStates(log, self.basis, discount)
        self.sequential = self.next_states.sequential  # or else it is a contextual bandit's log

        if support is None:
            support = float(np.clip(SUPPORTING_ROWS / len(log), LEAST_SUPPORT, MOST_SUPPORT))
        self.behaviour = self._clone_behaviour(groups or ActionGroups.single(len(log.actions)), support)
        self.supported: Flags = self.behaviour.model.supported(self.behaviour.logits)

    def _clone_behaviour(self, groups: ActionGroups, support: float) -> FittedBehaviour:
        """Behaviour cloning by multinomial boosting, cross-fitted on two halves. The model is their mean."""
        log, half, validation = self.log, self.row_fold % 2, self.validation_rows(0)
        prior = np.log(np.bincount(log.action, minlength=len(log.actions)).clip(1e-9) / len(log))
        sampled = np.arange(len(log)) % (1 + len(log) // (2 * BEHAVIOUR_ROWS)) == 0

        def without(left_out: int) -> tuple[Ensemble, Floats]:
            used = sampled & (half != left_out) & (len(prior) > 1)
            regression = self.boosting.on(
                np.flatnonzero(used & ~validation), np.flatnonzero(used & validation)
            )
            trees = regression.fit(log.action, BEHAVIOUR_TREES | {"num_class": len(prior)}, start=prior)
            return trees, trees(self.codes)

        trees, half_logits = zip(*map_folds(without, 2), strict=True)
        estimated = np.empty(len(log))
        for left_out, logits in enumerate(half_logits):
            rows = np.flatnonzero(half == left_out)
            weights = np.exp(relative_logits(logits[log.state[rows]]))
            taken = weights[np.arange(len(rows)), log.action[rows]]
            estimated[rows] = taken.clip(LEAST_PROPENSITY) / weights.sum(1)
        one, other = (softmax(relative_logits(logits[log.state[sampled]])) for logits in half_logits)
        logits = relative_logits((half_logits[0] + half_logits[1]) / 2)
        return FittedBehaviour(
            model=BehaviourModel(self.boosting.quantiser, Ensemble.sum(trees, 0.5), support, groups),
            logits=logits,
            probabilities=softmax(logits),
            estimated_propensity=estimated,
            propensity=estimated if log.propensity is None else log.propensity,
            error=max(float(abs(one - other).sum(axis=1).mean()) / 2, len(log) ** -0.5),
        )

    def validation_rows(self, fold: int) -> Flags:
        """The rows for early stopping in a fold's run. Each fold has others."""
        return self._row_part == fold % VALIDATION_PARTS

    def importance_ratio(self, policy: Floats, rows: Indices) -> Floats:
        """ρ = π(a|s) / β(a|s), for a policy with these probabilities at each point."""
        return policy[self.log.state[rows], self.log.action[rows]] / self.behaviour.propensity[rows]

    @functools.cached_property
    def inverse_propensity(self) -> Floats:
        """The typical 1 / β(a|s), for each point and action.

        Where a log's propensities change with time, as a bandit's do, that is far above one over their mean.
        So it is their geometric mean, over the decisions whose estimated propensity is alike.
        """
        estimated = self.behaviour.probabilities.clip(1e-4)
        if (given := self.log.propensity) is None:
            return 1 / estimated
        order = self.behaviour.estimated_propensity.argsort()
        level, weight = np.log(self.behaviour.estimated_propensity[order]), 1 / given[order]
        _, group = np.unique(
            (PROPENSITY_GROUPS * (weight.cumsum() - weight) / weight.sum()).astype(int), return_inverse=True
        )
        centres, inverse = (
            np.bincount(group, weight * x) / np.bincount(group, weight) for x in (level, np.log(weight))
        )
        return np.maximum(1 / estimated, np.exp(np.interp(np.log(estimated), centres, inverse)))

    def one_hot(self, actions: Indices) -> Floats:
        return (actions[:, None] == np.arange(len(self.log.actions))).astype(np.float32)

    def residual(self, rows: Indices, variable: Floats, given_action: bool) -> Floats:
        """What the state, and perhaps the action, leaves unexplained of a variable of some rows.

        A ridge regression on the smooth features comes first, and trees take what that leaves.
        """
        log, result = self.log, np.empty(len(rows))
        group = log.action[rows] if given_action else np.zeros(len(rows), int)
        for inside in (group == each for each in np.unique(group)):
            some, target = rows[inside], np.zeros(len(log))
            x, y = (
                self.basis[log.state[some]],
                (variable[inside] - variable[inside].mean()) / (variable.std() or 1),
            )
            coefficients = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y.astype(np.float32))
            y -= x @ coefficients.astype(np.float32)
            target[some], validation = y, self.validation_rows(0)[some]
            trees = self.boosting.on(some[~validation], some[validation]).fit(target, RESIDUAL_TREES)
            result[inside] = (y - trees(self.codes[log.state[some]])[:, 0]) * variable.std()
        return result
