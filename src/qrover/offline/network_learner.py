"""`fit` for long, smooth control logs: fitted policy iteration with a network, held to supported actions.

The network learns from all folds but one, whose rows evaluate it. So the policy that is evaluated is the one
that is returned. `SupportedPolicy` gives the rule by which it acts.
"""

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.offline.cross_fitting import Candidate, Tick
from qrover.offline.doubly_robust import DoublyRobust, OutOfFold
from qrover.offline.fitted_q import TreeLearner
from qrover.offline.measured import MeasuredLog
from qrover.offline.networks import Chooser, Networks
from qrover.offline.settings import EstimatorSettings
from qrover.policies.measured import FittedNetwork, SupportedPolicy, relative_logits, softmax

FEWEST_ROWS, MOST_INPUTS = 100, 5_000
HELD_OUT_FOLD = 0
CAUTION_STEPS = 4
SUPPORT = 0.04
SAMPLE_ROWS = 5_000


def network_candidate(trees: TreeLearner, tick: Tick) -> Candidate:
    """`trees` must have evaluated the behaviour policy."""
    data, log, settings = trees.data, trees.data.log, trees.settings
    networks, held_out = _networks(data, settings, tick), data.row_fold == HELD_OUT_FOLD
    rows = np.flatnonzero(~held_out)
    behaviour = networks.practice(rows)
    logits = behaviour(networks.inputs)
    sample = networks.inputs[log.state[rows[:: 1 + len(rows) // SAMPLE_ROWS]]]

    def greedy_policy(q: FittedNetwork) -> SupportedPolicy:
        return SupportedPolicy(
            features=data.features,
            actions=log.actions,
            q=q,
            behaviour=behaviour,
            support=SUPPORT if settings.support is None else settings.support,
            penalty=trees.penalty(q(sample), CAUTION_STEPS),
            extent=data.extent,
            cost=log.cost,
        )

    def next_policy(q: FittedNetwork | None) -> Chooser:
        """Policy iteration starts from the clone of the behaviour policy."""
        if q is None:
            return networks.drawing(softmax(relative_logits(logits)))
        policy = greedy_policy(q)
        return lambda points: policy.best(q(networks.inputs[points]), logits[points])

    policy = greedy_policy(networks.q(rows, next_policy, logged_first=True))

    q = policy.q(networks.inputs).astype(float)
    chosen, predictions = policy.best(q, logits), OutOfFold(data)
    for fold in range(data.folds.count):
        predictions.fill(fold, q[np.arange(len(q)), chosen], q, data.one_hot(chosen))
    baseline = DoublyRobust(trees.under_behaviour, HELD_OUT_FOLD)
    gain = DoublyRobust(predictions, HELD_OUT_FOLD).gain(baseline).estimate
    one_step = trees.under_behaviour.one_step_advantage(predictions.ratio, held_out)
    out_of_fold = np.where(held_out, chosen[log.state], -1)
    corroborated = one_step.interval(settings.confidence).low > 0
    return Candidate(gain, lambda: trees.explained(policy, chosen, out_of_fold), corroborated)


def network_q_evaluation(
    data: MeasuredLog, policy: Floats, settings: EstimatorSettings, tick: Tick
) -> OutOfFold:
    """Fitted Q-evaluation of a policy with these probabilities, with a network for each fold."""
    networks, predictions = _networks(data, settings, tick), OutOfFold(data)
    for fold in range(data.folds.count):
        rows = np.flatnonzero(data.row_fold != fold)
        network = networks.q(rows, lambda _: networks.drawing(policy), logged_first=False)
        q = network(networks.inputs).astype(float)
        predictions.fill(fold, (policy * q).sum(axis=1), q, policy)
    return predictions


def _networks(data: MeasuredLog, settings: EstimatorSettings, tick: Tick) -> Networks:
    log, width = data.log, sum(len(labels) if labels else 1 for labels in data.features.labels)
    if len(log) < FEWEST_ROWS or width > MOST_INPUTS or np.isnan(log.points).any():
        raise InputError(
            f"a network needs {FEWEST_ROWS} rows or more, at most {MOST_INPUTS:,} labels and no blank "
            f"measurement, and {log.name} does not have that. Use learner='trees'."
        )
    networks = Networks(log, data.discount, settings.seed, settings.updates, tick)
    networks.compile()
    return networks
