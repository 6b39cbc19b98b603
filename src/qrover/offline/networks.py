"""Networks fitted to a log of measured states: what past practice did, and Q-values."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from qrover.agents.deep.programs import cached, caching
from qrover.agents.deep.q_learning import QLearning, Rates, fresh_adam, of_action, updates
from qrover.agents.deep.replay import Transitions
from qrover.core.arrays import Array, Floats, Indices
from qrover.core.errors import QroverError
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.checks import horizon
from qrover.policies.network import Network, standardise
from qrover.policies.supported import Trained

HIDDEN = (64, 64)
BATCH, BURST = 128, 100  # rows in an update, and updates in a call
LEARNING_RATE, WEIGHT_DECAY, TAU = 0.003, 0.05, 0.1
ROUNDS = 8  # of policy iteration
N_STEP = 8
UPDATES_A_STEP = 100  # that values must travel
FEWEST_UPDATES, USUAL_UPDATES, MOST_UPDATES = 800, 4_000, 20_000
PRACTICE_UPDATES = 1_500
PASSES = 15  # over a small log: more would learn its rows by heart
REWARDS_A_UNIT = 5.0

Chooser = Callable[[Indices], Indices]  # an action for each of some points


class Networks:
    """Trains on the `rows` that it is given, and calls `tick` after each burst of updates."""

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
        self.horizon = horizon(log, discount)
        passes = PASSES * len(log) / BATCH
        needed = max(min(max(UPDATES_A_STEP * self.horizon, passes), USUAL_UPDATES), len(log) / BATCH)
        self.updates = count or int(np.clip(needed, FEWEST_UPDATES, MOST_UPDATES))
        self.unit = min(REWARDS_A_UNIT, self.horizon) * float(np.sqrt(np.mean(log.reward**2))) or 1.0
        self.usable = log.terminated | (log.next_state >= 0) | (discount == 0)
        self.continues = np.append(self.usable[1:], False) & (log.next_state >= 0)
        self.continues[log.episode_start[1:] - 1] = False
        width, actions = self.inputs.shape[1], len(log.actions)
        self.rule = QLearning(
            Network(width, HIDDEN, actions, True, dueling=True, side_outputs=actions), False
        )
        self.imitator = Network(width, HIDDEN, actions, layer_norm=True)

    def compile(self) -> None:
        """What `practice` and `q` will need, side by side."""
        batches = self._transitions(np.zeros((BURST, BATCH), int), np.zeros_like, logged=True)
        weights = self.rule.initial(np.zeros(self.rule.network.size, np.float32))
        flat, rates = np.zeros(self.imitator.size, np.float32), np.ones(len(Rates._fields), np.float32)
        with caching(), ThreadPoolExecutor(2) as pool:
            pool.submit(updates, self.rule, weights, batches, self.unscaled, rates)
            pool.submit(
                _imitate, self.imitator, (flat, fresh_adam(flat)), *batches[:2], self.unscaled, rates[0]
            )

    def practice(self, rows: Indices) -> Trained:
        """The logits of the logged actions."""
        log, network = self.log, self.imitator
        flat = network.initial(self.rng, 0.1)
        state = flat, fresh_adam(flat)
        for batches, rate in self._bursts(rows, min(PRACTICE_UPDATES, PASSES * len(rows) // BATCH) // BURST):
            inputs, actions = self.standard[log.state[batches]], log.action[batches]
            state = _imitate(network, state, inputs, actions, self.unscaled, np.float32(2 * rate))
        return Trained(network, np.asarray(state[0]), self.scaling)

    def q(self, rows: Indices, chooser: Callable[[Trained | None], Chooser], logged_first: bool) -> Trained:
        """Each round values the policy that `chooser` makes of the Q-values so far.

        With `logged_first`, the first round values past practice, and so never cuts a run of steps short.
        """
        rule, network, q = self.rule, self.rule.network, None
        weights = rule.initial(network.initial(self.rng, 0.1))
        usable, each = rows[self.usable[rows]], max(1, round(self.updates / ROUNDS / BURST))
        bursts = self._bursts(usable if len(usable) else np.flatnonzero(self.usable), ROUNDS * each)
        for number in range(ROUNDS):
            choose = self._remembering(chooser(q))
            for _, (batches, rate) in zip(range(each), bursts, strict=False):
                transitions = self._transitions(batches, choose, logged=logged_first and not number)
                rates = np.array(Rates(self.unit, rate, WEIGHT_DECAY, TAU), np.float32)
                weights, _ = updates(rule, weights, transitions, self.unscaled, rates)
            q = Trained(network, np.asarray(weights.target), self.scaling, self.unit)
            if not np.isfinite(q.weights).all():
                raise QroverError("fitted Q-learning diverged. Try a lower discount, or learner='trees'.")
        assert q is not None
        return q

    def drawing(self, chances: Floats) -> Chooser:
        """`chances` has a row for each point."""
        return lambda points: (self.rng.random((len(points), 1)) >= chances[points].cumsum(1)[:, :-1]).sum(1)

    def _remembering(self, choose: Chooser) -> Chooser:
        chosen = np.full(len(self.inputs), -1, np.int32)

        def remembered(points: Indices) -> Indices:
            if len(new := np.unique(points[chosen[points] < 0])):
                chosen[new] = choose(new)
            return chosen[points]

        return remembered

    def _transitions(self, first: Indices, choose: Chooser, logged: bool) -> Transitions:
        """Each row is joined with those after it, for as long as they took the policy's action."""
        log, last, reward = self.log, first.copy(), self.log.reward[first]
        going = np.ones(first.shape, bool)
        for ahead in range(1, N_STEP):
            going &= self.continues[last]
            if not logged:
                going[going] = choose(log.next_state[last[going]]) == log.action[last[going] + 1]
            last += going
            reward += going * self.discount**ahead * log.reward[last]
        reached, discount = log.next_state[last], self.discount ** (last - first + 1) * ~log.terminated[last]
        return Transitions(
            self.standard[log.state[first]], log.action[first], reward.astype(np.float32),
            discount.astype(np.float32), self.standard[reached],
            choose(reached)[..., None] == np.arange(len(log.actions)),
        )  # fmt: skip

    def _bursts(self, rows: Indices, count: int) -> Iterator[tuple[Indices, float]]:
        """Batches of rows, with a learning rate that falls towards 0 in the second half."""
        for done in range(count := max(count, 1)):
            self.tick()
            batches = rows[self.rng.integers(len(rows), size=(BURST, BATCH))]
            yield batches, LEARNING_RATE * min(1, 2 - 2 * done / count)


def _scaling(sample: Floats) -> Array:
    """Flags are only centred: a rare one would become huge."""
    spread, flags = sample.std(axis=0), ((sample == 0) | (sample == 1)).all(axis=0)
    return np.array([sample.mean(axis=0), 1 / np.where(flags | (spread == 0), 1, spread)])


def _imitation(
    network: Network, state: Any, inputs: Array, actions: Indices, scaling: Array, rate: Any
) -> Any:
    def loss(flat: Any, inputs: Any, action: Any) -> Any:
        logits = network(network.unflatten(flat), standardise(inputs, scaling, jax.numpy), jax.numpy)
        return -of_action(jax.nn.log_softmax(logits), action).mean()

    def update(state: Any, batch: Any) -> tuple[Any, None]:
        step, optimiser = optax.scale_by_adam().update(jax.grad(loss)(state[0], *batch), state[1])
        return (state[0] - rate * (step + WEIGHT_DECAY * state[0]), optimiser), None

    return jax.lax.scan(update, state, (inputs, actions))[0]


_imitate = cached(_imitation)
