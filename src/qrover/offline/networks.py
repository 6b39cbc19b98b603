"""Networks fitted to a log of measured states: what past practice did, and Q-values."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import QroverError
from qrover.core.seeds import stream
from qrover.deep.q_learning import QLearning, Rates, compiled, fresh_adam, of_action, updates
from qrover.deep.replay import Transitions
from qrover.logs.log import Log
from qrover.policy.network import Network, standardise
from qrover.policy.supported import Trained

HIDDEN = (64, 64)
BATCH, BURST = 128, 100  # rows in an update, and updates in a call
LEARNING_RATE, WEIGHT_DECAY, TAU = 0.003, 0.05, 0.1
UPDATES_A_STEP = 50  # that values must travel
FEWEST_UPDATES, MOST_UPDATES = 500, 20_000
PRACTICE_UPDATES = 1_500
PASSES = 15  # over a small log: more would learn its rows by heart
REWARDS_A_UNIT = 5.0


class Networks:
    """Trains on the `rows` that it is given."""

    def __init__(
        self, log: Log, discount: float, seed: int, count: int | None, tick: Callable[[], object]
    ) -> None:
        assert log.features is not None
        self.log, self.discount, self.tick, self.rng = log, discount, tick, stream(seed, "networks")
        self.inputs = log.features.inputs(log.points)
        sample = self.inputs[log.state[:: 1 + len(log) // 100_000]].astype(float)
        spread, flags = (
            sample.std(axis=0),
            ((sample == 0) | (sample == 1)).all(axis=0),
        )  # a rare flag would be huge
        self.scaling = np.array(
            [sample.mean(axis=0), 1 / np.where(flags | (spread == 0), 1, spread)], np.float32
        )
        self.horizon = 1 / max(1 - discount * (1 - log.terminated.mean()), 1e-9)
        needed = max(UPDATES_A_STEP * self.horizon, min(PASSES * len(log) / BATCH, 3_000))
        self.updates = count or int(np.clip(needed, FEWEST_UPDATES, MOST_UPDATES))
        self.usable: Flags = log.terminated | (log.next_state >= 0) | (discount == 0)
        self.unit = min(REWARDS_A_UNIT, self.horizon) * float(np.sqrt(np.mean(log.reward**2))) or 1.0

    def practice(self, rows: Indices) -> Trained:
        """The logits of the logged actions."""
        log, network = self.log, Network(self.inputs.shape[1], HIDDEN, len(self.log.actions), layer_norm=True)
        flat = network.initial(self.rng, 0.1)
        state = flat, fresh_adam(flat)
        for batches, rate in self._bursts(rows, min(PRACTICE_UPDATES, PASSES * len(rows) // BATCH)):
            inputs = self.inputs[log.state[batches]]
            state = _imitate(network, state, inputs, log.action[batches], self.scaling, np.float32(2 * rate))
        return Trained(network, np.asarray(state[0]), self.scaling)

    def q(self, rows: Indices, allowed: Callable[[Indices], Flags], first: Trained | None = None) -> Trained:
        """Q-learning in which the next action is the best of those `allowed` at some points. If just one is
        allowed at each, that is the value of a policy."""
        log, actions = self.log, len(self.log.actions)
        network = Network(
            self.inputs.shape[1], HIDDEN, actions, layer_norm=True, dueling=True, side_outputs=actions
        )
        rule = QLearning(network, double=True)
        weights = rule.initial(network.initial(self.rng, 0.1) if first is None else first.weights)
        usable = rows[self.usable[rows]]
        for batches, rate in self._bursts(
            usable if len(usable) else np.flatnonzero(self.usable), self.updates
        ):
            reached = log.next_state[batches]
            transitions = Transitions(
                self.inputs[log.state[batches]], log.action[batches], log.reward[batches].astype(np.float32),
                np.float32(self.discount) * ~log.terminated[batches], self.inputs[reached], allowed(reached),
            )  # fmt: skip
            rates = np.array(Rates(self.unit, rate, WEIGHT_DECAY, TAU), np.float32)
            jax.block_until_ready(weights)  # or all bursts would queue up in memory
            weights, _ = updates(rule, weights, transitions, self.scaling, rates)
        if not np.isfinite(flat := np.asarray(weights.target)).all():
            raise QroverError("fitted Q-learning diverged. Try a lower discount, or bins.")
        return Trained(network, flat, self.scaling, self.unit)

    def drawing(self, chances: Floats) -> Callable[[Indices], Flags]:
        """What `q` takes in order to value a policy that has these chances at each point."""
        edges, actions = chances.cumsum(axis=1)[:, :-1], np.arange(chances.shape[1])
        return lambda points: (
            (self.rng.random((*points.shape, 1)) >= edges[points]).sum(-1, keepdims=True) == actions
        )

    def _bursts(self, rows: Indices, count: int) -> Any:
        """Batches of rows, with a learning rate that falls towards 0 in the second half."""
        bursts = max(1, round(count / BURST))
        for done in range(bursts):
            self.tick()
            yield (
                rows[self.rng.integers(len(rows), size=(BURST, BATCH))],
                LEARNING_RATE * min(1, 2 - 2 * done / bursts),
            )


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


_imitate = compiled(_imitation)
