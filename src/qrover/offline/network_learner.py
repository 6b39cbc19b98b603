"""`fit` for long, smooth control logs: fitted Q-learning with a network, held to supported actions.

The network learns from all folds but the first, whose rows judge it. So the policy that is judged is the one
that is returned.
"""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.offline.candidates import Candidate
from qrover.offline.doubly_robust import DoublyRobust, Predictions
from qrover.offline.measured import MeasuredLog
from qrover.offline.networks import Chooser, Networks
from qrover.offline.settings import EstimatorSettings, FitSettings
from qrover.offline.tree_learner import TreeLearner
from qrover.policies.boosted import log_rarity, softmax
from qrover.policies.supported import SupportedPolicy, Trained

FEWEST_ROWS, MOST_INPUTS = 100, 5_000
CAUTION_STEPS = 4
SUPPORT = 0.04
SAMPLE_ROWS = 5_000


def networks_for(data: MeasuredLog, settings: EstimatorSettings, tick: Callable[[], object]) -> Networks:
    log, width = data.log, sum(len(labels) if labels else 1 for labels in data.features.labels)
    if len(log) < FEWEST_ROWS or width > MOST_INPUTS or np.isnan(log.points).any():
        raise InputError(
            f"a network needs {FEWEST_ROWS} rows or more, at most {MOST_INPUTS:,} labels and no blank "
            f"measurement, and {log.name} does not have that. Use learner='trees'."
        )
    networks = Networks(log, data.discount, settings.seed, settings.updates, tick)
    networks.compile()
    return networks


def propose_network(trees: TreeLearner, tick: Callable[[], object]) -> Candidate:
    """`trees` have valued past practice."""
    data, settings = trees.data, trees.settings
    networks = networks_for(data, settings, tick)
    learner = _Learner(networks, data, settings)
    policy = learner.learn()
    q = policy.q(networks.inputs).astype(float)
    chosen = policy.best(q, learner.logits)
    predictions, chances = Predictions(data), data.one_hot(chosen)
    for fold in range(data.folds.size):
        predictions.fill(fold, q[np.arange(len(q)), chosen], q, chances)
    gain = DoublyRobust(predictions, only=0).gain(DoublyRobust(trees.past, only=0)).influence
    supported = trees.advantage(predictions.ratio, data.fold == 0).estimate(settings.confidence).low > 0
    judged = np.where(data.fold == 0, chosen[data.log.state], -1)
    return Candidate(gain, lambda: trees.explained(policy, chosen, judged), supported)


def evaluate_by_network(predictions: Predictions, chances: Floats, networks: Networks) -> None:
    """Fitted Q-evaluation, with a network for each fold."""
    data = predictions.data
    for fold in range(data.folds.size):
        trained = networks.q(np.flatnonzero(data.fold != fold), lambda _: networks.drawing(chances), False)
        q = trained(networks.inputs).astype(float)
        predictions.fill(fold, (chances * q).sum(axis=1), q, chances)


class _Learner:
    """Policy iteration from past practice, which each round is pulled back towards."""

    def __init__(self, networks: Networks, data: MeasuredLog, settings: FitSettings) -> None:
        self.networks, self.data, self.settings = networks, data, settings
        self.rows = rows = np.flatnonzero(data.fold != 0)
        self.practice = networks.practice(rows)
        self.logits = self.practice(networks.inputs)  # of past practice, at each point
        self.chances = softmax(log_rarity(self.logits))
        self.sample = networks.inputs[networks.log.state[rows[:: 1 + len(rows) // SAMPLE_ROWS]]]

    def learn(self) -> SupportedPolicy:
        return self._policy(self.networks.q(self.rows, self._chooser, logged_first=True))

    def _chooser(self, q: Trained | None) -> Chooser:
        if q is None:
            return self.networks.drawing(self.chances)
        policy = self._policy(q)
        return lambda points: policy.best(q(self.networks.inputs[points]), self.logits[points])

    def _policy(self, q: Trained) -> SupportedPolicy:
        log, caution = self.data.log, self.data.caution(self.settings.caution, CAUTION_STEPS)
        pull = caution * float(np.median(np.ptp(q(self.sample), axis=1)))
        held = SUPPORT if self.settings.support is None else self.settings.support, pull, self.data.extent
        return SupportedPolicy(self.data.features, log.actions, q, self.practice, *held, log.cost)
