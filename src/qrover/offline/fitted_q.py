"""Fitted Q-iteration with boosted trees, on the rows of a log that are not in one fold.

The model is Q(s, a) = V(s) + A(s, a). Each round regresses the TD errors r + γ V(s') - Q(s, a), first on the
state and then on the state within each action, and adds the trees to the model (Ernst, Geurts and Wehenkel,
2005; Tosatto and others, "Boosted fitted Q-iteration", 2017). So the advantages A have trees of their own,
and do not compete with the far larger differences between states. The change in V is then carried along all
later steps at once, by LSTD, so that a few rounds do the work of one for each step of the horizon.

With a fixed policy this is fitted Q-evaluation (FQE; Le, Voloshin and Yue, 2019). With the greedy one it is
policy iteration.
"""

from collections.abc import Mapping

import numpy as np

from qrover.core.arrays import Floats
from qrover.offline.boosting import Regression
from qrover.offline.lstd import Lstd
from qrover.offline.measured import MeasuredLog
from qrover.offline.ranges import value_range
from qrover.offline.tails import tail_losses
from qrover.policies.trees import Ensemble

LEAF_ROWS, LEAF_SHARE = 20, 0.02  # the fewest in a leaf, and the least share in one of an action's trees
STATE_TREES = {
    "num_iterations": 60,
    "learning_rate": 0.3,
    "num_leaves": 16,
    "min_data_in_leaf": LEAF_ROWS,
    "lambda_l2": 20,
}
ACTION_TREES = {"num_iterations": 60, "learning_rate": 0.2, "num_leaves": 6, "lambda_l2": 20}
DAMPING, NEWTON_DAMPING = 1.0, 0.2  # of LSTD: on the rewards, and on the far less noisy model
EVALUATION_ROUNDS = 2
LONGEST_CARRY = 30  # steps, over which a change is carried in one round
VARIANCE_FLOOR = 0.3  # of the mean, so that no row gets a huge weight
HIGHEST_FACTOR = 20.0  # by which a propensity may raise a row's weight


class FittedQ:
    """It starts with the values of past practice, which stay in `behaviour_values`."""

    def __init__(self, data: MeasuredLog, fold: int) -> None:
        self.data, log = data, data.log
        training, validating = (data.fold != fold) | (data.folds.size == 1), data.validating(fold)
        self.rows = np.flatnonzero(training)
        growing, checking = np.flatnonzero(training & ~validating), np.flatnonzero(training & validating)
        self._on_states = data.boosting.on(growing, checking)
        self._on_actions = [
            data.boosting.on(*(rows[log.action[rows] == action] for rows in (growing, checking)))
            for action in range(len(log.actions))
        ]
        self._limits = value_range(log, data.discount)
        self._unit = float(np.ptp(log.reward)) or 1.0  # LightGBM holds its targets as float32
        lstd = Lstd(data.successors, self.rows, np.ones(len(self.rows)))
        mean = log.reward[self.rows].mean()
        self.values = mean * lstd.horizon * np.ones(len(data.basis))
        self.advantage = np.zeros((len(data.basis), len(log.actions)), np.float32)
        self._base = self.values  # Q less the advantage
        self.values = self._base = self.values + lstd.values(
            lstd.moments(self._errors()[self.rows]), DAMPING * data.sequential
        )
        self._weight = self._precision(self._errors())
        self._fit_states()
        self.behaviour_values = self._carried(self._base - self.values, lstd)
        self.trees: list[Ensemble] = []
        self._fit_actions()

    def evaluated(self, chances: Floats) -> tuple[Floats, Floats]:
        """V and Q of the policy with these chances, as far as the present trees tell."""
        chosen = np.einsum("pa,pa->p", chances, self.advantage)
        values = self._base + chosen
        if self.data.sequential:
            lstd = Lstd(self.data.successors, self.rows, self.data.importance_ratio(chances, self.rows))
            values = self._carried(values - self.values, lstd)
        return values, (values - chosen)[:, None] + self.advantage

    def near_behaviour(self, chances: Floats) -> tuple[Floats, Floats]:
        """The same, before any refit, for a policy that goes where past practice did."""
        values = self.behaviour_values + np.einsum("pa,pa->p", chances, self.advantage)
        return values, self.behaviour_values[:, None] + self.advantage

    def refit(self, values: Floats, q: Floats) -> None:
        """Take on what `evaluated` gave for a policy, and fit more trees to the TD errors that are left."""
        self.values = values
        self._base = q[:, 0] - self.advantage[:, 0]
        self._fit_states()
        self._fit_actions()

    def converged(self, chances: Floats) -> tuple[Floats, Floats]:
        """V and Q of the policy with these chances, by FQE."""
        for _ in range(EVALUATION_ROUNDS if self.data.sequential else 0):
            self.refit(*self.evaluated(chances))
        return self.evaluated(chances)

    def hidden_loss(self) -> Floats:
        """For each action: what one more row, as bad as the worst of any action, would cost on average."""
        worst = tail_losses(self._errors()[self.rows]).max()
        return worst / (np.bincount(self.data.log.action[self.rows], minlength=self.advantage.shape[1]) + 1)

    def _errors(self) -> Floats:
        log = self.data.log
        expected = self._base[log.state] + self.advantage[log.state, log.action]
        return log.reward + self.data.successors.values(self.values) - expected

    def _carried(self, change: Floats, lstd: Lstd) -> Floats:
        """V after a `change` in each state and in all that follow it."""
        damping = max(NEWTON_DAMPING, lstd.horizon / LONGEST_CARRY)
        later = lstd.values(lstd.moments(self.data.successors.values(change)[self.rows]), damping)
        return np.clip(self.values + change + later, *self._limits)

    def _precision(self, errors: Floats) -> Floats:
        """A row counts for less where the noise is large, as in weighted least squares."""
        basis, state, size = self.data.basis, self.data.log.state, abs(errors[self.rows])
        relative = np.bincount(state[self.rows], size / (size.sum() or 1), len(basis)).astype("f") @ basis
        precision = 1 / ((basis @ relative).clip(0)[state] ** 2 + VARIANCE_FLOOR)
        return precision / precision.mean()

    def _fit_states(self) -> None:
        trees = self._regress(self._on_states, self._errors(), self._weight, STATE_TREES)
        self._base = self._base + trees(self.data.codes)[:, 0]

    def _fit_actions(self) -> None:
        """Given propensities undo what the state does not explain of past practice."""
        log, behaviour, errors = self.data.log, self.data.behaviour, self._errors()
        weight = self._weight * np.minimum(behaviour.estimated / behaviour.propensity, HIGHEST_FACTOR)
        for action, own in enumerate(self._on_actions):
            leaves = {"min_data_in_leaf": max(LEAF_ROWS, int(LEAF_SHARE * len(own.rows)))}
            trees = self._regress(own, errors, weight, ACTION_TREES | leaves)
            self.advantage[:, action] += trees(self.data.codes)[:, 0]
            self.trees.append(trees.as_output(action, len(log.actions)))

    def _regress(
        self, on: Regression, errors: Floats, weight: Floats, settings: Mapping[str, float]
    ) -> Ensemble:
        both = np.append(on.rows, on.validation)
        mean = float(weight[both] @ errors[both] / (weight[both].sum() or 1))
        trees = on.fit((errors - mean) / self._unit, settings, weight)
        return Ensemble.sum([trees, Ensemble.constant(np.array([mean / self._unit]))], self._unit)
