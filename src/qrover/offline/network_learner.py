"""`fit` for long, smooth control logs: fitted policy iteration with a network, held to supported actions.

A network clones the behaviour policy, and another learns Q by fitted Q-iteration (Riedmiller, 2005) with
the update of DQN.

They learn from all folds but one, whose rows evaluate them. So the policy that is evaluated is the one
that is returned. `SupportedPolicy` gives the rule by which it acts.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from qrover.agents.deep.dqn import DQNHyperparameters, DQNParameters, DQNUpdate
from qrover.agents.deep.optimisation import AdamState, adamw_step, cached_on_disk, compilation_cache
from qrover.agents.deep.replay import ReplayBatch
from qrover.core.arrays import Array, Floats, Indices
from qrover.core.errors import InputError, QroverError
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.checks import effective_horizon
from qrover.offline.cross_fitting import Candidate, Tick
from qrover.offline.doubly_robust import DoublyRobust, OutOfFold
from qrover.offline.fitted_q import TreeLearner
from qrover.offline.measured import MeasuredLog
from qrover.offline.settings import EstimatorSettings
from qrover.policies.measured import FittedNetwork, SupportedPolicy, relative_logits, softmax
from qrover.policies.network import Network, standardise
from qrover.rl import Tensor
from qrover.rl.losses import of_action
from qrover.rl.returns import n_step_return

FEWEST_ROWS, MOST_INPUTS = 100, 5_000
HELD_OUT_FOLD = 0
CAUTION_STEPS = 4
SUPPORT = 0.04
SAMPLE_ROWS = 5_000

HIDDEN = (64, 64)
BATCH, UPDATES_PER_CALL = 128, 100  # rows in an update, and updates in a call
LEARNING_RATE, WEIGHT_DECAY, TAU = 0.003, 0.05, 0.1
ROUNDS = 8  # of policy iteration
N_STEP = 8
UPDATES_PER_STEP = 100  # that values must travel
FEWEST_UPDATES, USUAL_UPDATES, MOST_UPDATES = 800, 4_000, 20_000
CLONING_UPDATES = 1_500
PASSES = 15  # over a small log: more would learn its rows by heart
REWARDS_PER_OUTPUT = 5.0

ActionChooser = Callable[[Indices], Indices]  # an action for each of some points


class NetworkTrainer:
    """Trains on the `rows` that it is given, and calls `tick` after each call of the updates."""

    def __init__(
        self, log: Log, discount: float, seed: int, count: int | None, tick: Callable[[], object]
    ) -> None:
        assert log.features is not None
        self.log, self.discount, self.tick, self.rng = log, discount, tick, random_stream(seed, "networks")
        self.inputs = log.features.inputs(log.points)
        self.scaling = _scaling(self.inputs[log.state[:: 1 + len(log) // 100_000]])
        # The updates get inputs that are standardised already, since they work in float32.
        self.standard = standardise(self.inputs, self.scaling).astype(np.float32)
        self.unscaled = np.array([0 * self.scaling[0], 0 * self.scaling[1] + 1], np.float32)
        self.horizon = effective_horizon(log, discount)
        passes = PASSES * len(log) / BATCH
        needed = max(min(max(UPDATES_PER_STEP * self.horizon, passes), USUAL_UPDATES), len(log) / BATCH)
        self.updates = count or int(np.clip(needed, FEWEST_UPDATES, MOST_UPDATES))
        self.reward_scale = (
            min(REWARDS_PER_OUTPUT, self.horizon) * float(np.sqrt(np.mean(log.reward**2))) or 1.0
        )
        self.usable = log.terminated | (log.next_state >= 0) | (discount == 0)
        self.continues = np.append(self.usable[1:], False) & (log.next_state >= 0)
        self.continues[log.episode_start[1:] - 1] = False
        width, actions = self.inputs.shape[1], len(log.actions)
        q_network = Network(width, HIDDEN, actions, layer_norm=True, dueling=True, side_outputs=actions)
        self.update = DQNUpdate(q_network, double=False, noise_weighting=True)
        self.behaviour_network = Network(width, HIDDEN, actions, layer_norm=True)

    def compile(self) -> None:
        """Compile both kinds of update side by side."""
        batches = self._transitions(np.zeros((UPDATES_PER_CALL, BATCH), int), np.zeros_like, logged=True)
        parameters = DQNParameters.initial(np.zeros(self.update.network.size, np.float32))
        hyper = np.ones(len(DQNHyperparameters._fields), np.float32)
        weights = np.zeros(self.behaviour_network.size, np.float32)
        cloning = (weights, AdamState.initial(weights)), batches.observation, batches.action
        with compilation_cache(), ThreadPoolExecutor(2) as pool:
            pool.submit(self.update.steps, parameters, batches, self.unscaled, hyper)
            pool.submit(_behaviour_cloning, self.behaviour_network, *cloning, self.unscaled, hyper[0])

    def clone_behaviour(self, rows: Indices) -> FittedNetwork:
        """The logits of the logged actions."""
        log, network = self.log, self.behaviour_network
        flat = network.initial(self.rng, 0.1)
        state = flat, AdamState.initial(flat)
        for batches, rate in self._batches(
            rows, min(CLONING_UPDATES, PASSES * len(rows) // BATCH) // UPDATES_PER_CALL
        ):
            inputs, actions = self.standard[log.state[batches]], log.action[batches]
            state = _behaviour_cloning(network, state, inputs, actions, self.unscaled, np.float32(2 * rate))
        return FittedNetwork(network, np.asarray(state[0]), self.scaling)

    def fitted_q_iteration(
        self, rows: Indices, chooser: Callable[[FittedNetwork | None], ActionChooser], logged_first: bool
    ) -> FittedNetwork:
        """Each round values the policy that `chooser` makes of the Q-values so far.

        With `logged_first`, the first round values the behaviour policy, so no n-step return is cut short.
        """
        network, q = self.update.network, None
        weights = DQNParameters.initial(network.initial(self.rng, 0.1))
        usable, each = rows[self.usable[rows]], max(1, round(self.updates / ROUNDS / UPDATES_PER_CALL))
        calls = self._batches(usable if len(usable) else np.flatnonzero(self.usable), ROUNDS * each)
        for number in range(ROUNDS):
            choose = self._memoised(chooser(q))
            for _, (batches, rate) in zip(range(each), calls, strict=False):
                transitions = self._transitions(batches, choose, logged=logged_first and not number)
                hyper = np.array(DQNHyperparameters(self.reward_scale, rate, WEIGHT_DECAY, TAU), np.float32)
                weights, _ = self.update.steps(weights, transitions, self.unscaled, hyper)
            q = FittedNetwork(network, np.asarray(weights.target), self.scaling, self.reward_scale)
            if not np.isfinite(q.weights).all():
                raise QroverError("fitted Q-learning diverged. Try a lower discount, or learner='trees'.")
        assert q is not None
        return q

    def sampling(self, chances: Floats) -> ActionChooser:
        """`chances` has a row for each point."""
        return lambda points: (self.rng.random((len(points), 1)) >= chances[points].cumsum(1)[:, :-1]).sum(1)

    def _memoised(self, choose: ActionChooser) -> ActionChooser:
        chosen = np.full(len(self.inputs), -1, np.int32)

        def memoised(points: Indices) -> Indices:
            if len(new := np.unique(points[chosen[points] < 0])):
                chosen[new] = choose(new)
            return chosen[points]

        return memoised

    def _transitions(self, first: Indices, choose: ActionChooser, logged: bool) -> ReplayBatch:
        """Each row is joined with those after it, for as long as they took the policy's action."""
        log, rows, continues = self.log, [first], [np.ones(first.shape, bool)]
        for _ in range(N_STEP - 1):
            last, going = rows[-1], continues[-1] & self.continues[rows[-1]]
            if not logged:
                going[going] = choose(log.next_state[last[going]]) == log.action[last[going] + 1]
            rows.append(last + going)
            continues.append(going)
        rewards, discounts = [log.reward[x] for x in rows], [self.discount * ~log.terminated[x] for x in rows]
        reward, discount, _ = n_step_return(rewards, discounts, continues[1:])
        reached = log.next_state[rows[-1]]
        return ReplayBatch(
            observation=self.standard[log.state[first]],
            action=log.action[first],
            reward=reward.astype(np.float32),
            discount=discount.astype(np.float32),
            next_observation=self.standard[reached],
            next_mask=choose(reached)[..., None] == np.arange(len(log.actions)),
        )

    def _batches(self, rows: Indices, count: int) -> Iterator[tuple[Indices, float]]:
        """Batches of rows, with a learning rate that falls towards 0 in the second half."""
        for done in range(count := max(count, 1)):
            self.tick()
            batches = rows[self.rng.integers(len(rows), size=(UPDATES_PER_CALL, BATCH))]
            yield batches, LEARNING_RATE * min(1, 2 - 2 * done / count)


def _scaling(sample: Floats) -> Array:
    """Flags are only centred: a rare one would become huge."""
    spread, flags = sample.std(axis=0), ((sample == 0) | (sample == 1)).all(axis=0)
    return np.array([sample.mean(axis=0), 1 / np.where(flags | (spread == 0), 1, spread)])


@cached_on_disk
def _behaviour_cloning(
    network: Network,
    state: tuple[Tensor, AdamState],
    inputs: Array,
    actions: Indices,
    scaling: Array,
    rate: Tensor,
) -> tuple[Tensor, AdamState]:
    """A step down -log β(a|s), the cross-entropy of the logged actions, for each batch in turn."""

    def loss(weights: Tensor, inputs: Tensor, action: Tensor) -> Tensor:
        logits = network(network.unflatten(weights), standardise(inputs, scaling, jax.numpy), jax.numpy)
        return -of_action(jax.nn.log_softmax(logits), action, jax.numpy).mean()

    def step(
        state: tuple[Tensor, AdamState], batch: tuple[Tensor, Tensor]
    ) -> tuple[tuple[Tensor, AdamState], None]:
        weights, optimiser = state
        return adamw_step(weights, jax.grad(loss)(weights, *batch), optimiser, rate, WEIGHT_DECAY), None

    return jax.lax.scan(step, state, (inputs, actions))[0]


def network_candidate(trees: TreeLearner, tick: Tick) -> Candidate:
    """`trees` must have evaluated the behaviour policy."""
    data, log, settings = trees.data, trees.data.log, trees.settings
    networks, held_out = _networks(data, settings, tick), data.row_fold == HELD_OUT_FOLD
    rows = np.flatnonzero(~held_out)
    behaviour = networks.clone_behaviour(rows)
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

    def next_policy(q: FittedNetwork | None) -> ActionChooser:
        """Policy iteration starts from the clone of the behaviour policy."""
        if q is None:
            return networks.sampling(softmax(relative_logits(logits)))
        policy = greedy_policy(q)
        return lambda points: policy.best(q(networks.inputs[points]), logits[points])

    policy = greedy_policy(networks.fitted_q_iteration(rows, next_policy, logged_first=True))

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
        network = networks.fitted_q_iteration(rows, lambda _: networks.sampling(policy), logged_first=False)
        q = network(networks.inputs).astype(float)
        predictions.fill(fold, (policy * q).sum(axis=1), q, policy)
    return predictions


def _networks(data: MeasuredLog, settings: EstimatorSettings, tick: Tick) -> NetworkTrainer:
    log, width = data.log, sum(len(labels) if labels else 1 for labels in data.features.labels)
    if len(log) < FEWEST_ROWS or width > MOST_INPUTS or np.isnan(log.points).any():
        raise InputError(
            f"a network needs {FEWEST_ROWS} rows or more, at most {MOST_INPUTS:,} labels and no blank "
            f"measurement, and {log.name} does not have that. Use learner='trees'."
        )
    networks = NetworkTrainer(log, data.discount, settings.seed, settings.updates, tick)
    networks.compile()
    return networks
