"""A log of measured states, with all that the learners and estimators share."""

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.behaviour import fit_behaviour
from qrover.offline.boosting import Boosting, quantiser_for
from qrover.offline.checks import is_smooth_control, lasting
from qrover.offline.folds import Folds
from qrover.offline.lstd import Successors, smooth_features
from qrover.policies.boosted import ActionGroups

RESIDUAL_TREES = {"num_iterations": 30, "learning_rate": 0.3, "num_leaves": 12, "lambda_l2": 5}
LEAST_CAUTION = 0.1
VALIDATION_PARTS = 5  # one of them stops the boosting


class MeasuredLog:
    """A function of the state is an array with a cell for each of the log's points."""

    def __init__(
        self,
        log: Log,
        discount: float,
        folds: Folds,
        seed: int,
        groups: ActionGroups,
        support: float | None = None,
    ) -> None:
        assert log.features is not None
        self.log, self.features, self.discount, self.folds = log, log.features, discount, folds
        rng, self.cluster = random_stream(seed, "measured"), folds.row_clusters()
        self.fold: Indices = folds.fold[self.cluster]  # for each row
        self._part = rng.permutation(np.arange(len(folds.fold)) % VALIDATION_PARTS)[self.cluster]
        seen = log.points[log.state]
        quantiser = quantiser_for(log.features, seen)
        self.extent = np.array([np.fmin.reduce(seen), np.fmax.reduce(seen)])
        self.blanks: Flags = np.asarray(np.isnan(seen).any(axis=0))
        self.codes = quantiser(log.points)
        self.boosting = Boosting(quantiser, self.codes[log.state])
        self.basis = smooth_features(log, rng)
        self.successors = Successors(log, self.basis, discount)
        self.smooth_control = is_smooth_control(log, discount)
        self.sequential = self.successors.sequential
        self.behaviour = fit_behaviour(
            log, self.boosting, self.codes, folds, self.validating(0), groups, support
        )
        self.supported: Flags = self.behaviour.model.supported(self.behaviour.rarity)

    def caution(self, given: float | None, steps: int) -> float:
        """How much of the usual spread of advantages an action loses, for each factor e of its rarity.

        Under smooth control, errors pile up in the episodes that last so many `steps`.
        """
        piling = self.smooth_control * lasting(self.log, self.discount, steps)
        return LEAST_CAUTION + (1 - LEAST_CAUTION) * piling if given is None else given

    def validating(self, fold: int) -> Flags:
        """The rows that tell a fold's run when to stop adding trees. Each fold has others."""
        return self._part == fold % VALIDATION_PARTS

    def importance_ratio(self, chances: Floats, rows: Indices) -> Floats:
        """ρ = π(a|s) / β(a|s), for a policy with these chances at each point."""
        return chances[self.log.state[rows], self.log.action[rows]] / self.behaviour.propensity[rows]

    def residual(self, rows: Indices, figure: Floats, given_action: bool) -> Floats:
        """What the state, and perhaps the action, leaves unexplained of a figure for each of some rows."""
        log, result = self.log, np.empty(len(rows))
        for group in np.unique(log.action[rows]) if given_action else [None]:
            own = np.ones(len(rows), bool) if group is None else log.action[rows] == group
            x, target = self.basis[log.state[rows[own]]], np.zeros(len(log))
            y = (figure[own] - figure[own].mean()) / (figure.std() or 1)
            y -= x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y.astype(np.float32)).astype(
                np.float32
            )
            target[rows[own]], stopping = y, self.validating(0)[rows[own]]
            trees = self.boosting.on(rows[own][~stopping], rows[own][stopping]).fit(target, RESIDUAL_TREES)
            result[own] = (y - trees(self.codes[log.state[rows[own]]])[:, 0]) * figure.std()
        return result

    def one_hot(self, actions: Indices) -> Floats:
        return (actions[:, None] == np.arange(len(self.log.actions))).astype(np.float32)
