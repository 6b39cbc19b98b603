"""Deep Q-learning: act with NumPy, remember, and learn from replay with JAX on another core."""

import math

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, nest, unnest
from qrover.core.interrupts import uninterrupted
from qrover.deep.learner import NetworkLearner
from qrover.deep.q_learning import QLearning, Rates, updates
from qrover.deep.replay import Replay, look_ahead, transitions_of
from qrover.deep.settings import DQNSettings
from qrover.envs.rollout import Rollout
from qrover.envs.simulator import Simulator
from qrover.policy.base import Policy
from qrover.policy.network import standardise
from qrover.policy.q_network import QNetworkPolicy
from qrover.policy.scoring import greedy

STEPS_A_CALL = 128
REWARDS_A_UNIT = 4.0  # of typical size; it keeps the network's outputs near 1
BUFFER_SIZE, BUFFER_BYTES = 200_000, 2 * 10**9


class DQN(NetworkLearner):
    def __init__(self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None) -> None:
        super().__init__(simulator, settings, seed)
        self.settings = settings
        self.max_steps = 500_000 if settings.preset == "tuned" else 1_000_000
        space, actions = simulator.observations, simulator.actions.count
        side_outputs = actions * settings.noise_weighting
        self.network = self.network_for(actions, dueling=settings.dueling, side_outputs=side_outputs)
        self.rule = QLearning(self.network, settings.double)
        self.weights = self.rule.initial(self.network.initial(self.rng, 0.1 if settings.layer_norm else 1.0))
        row_bytes = 2 * space.width * np.dtype(space.dtype).itemsize + actions
        capacity = settings.buffer_size or min(BUFFER_SIZE, BUFFER_BYTES // row_bytes)
        self.replay = Replay(capacity, space.width, space.dtype, actions, settings.n_step > 1)
        self._scaling = self.inputs.scaling()
        self._acting = self.network.unflatten(self.weights.online)
        self._explored: list[Flags] = []

    @property
    def epsilon(self) -> float:
        settings = self.settings
        if settings.epsilon_episode_rate:
            left = math.exp(-settings.epsilon_episode_rate * self.collector.episodes)
        else:
            left = max(0.0, 1 - self.steps / settings.epsilon_steps)
        return settings.epsilon_end + (settings.epsilon - settings.epsilon_end) * left

    @property
    def unit(self) -> float:
        """The return that an output of 1 stands for."""
        if not self.settings.scale_rewards:
            return 1.0
        return REWARDS_A_UNIT * math.sqrt(self.outputs.variance[0] + self.outputs.mean[0] ** 2) or 1.0

    def advance(self, until: int) -> None:
        period = self.settings.train_every
        for _ in range(max(1, STEPS_A_CALL // period)):
            if self.steps >= until:
                return
            self._explored = []
            rollout = self.collector.collect(self._act, min(period, until - self.steps), self.steps)
            with uninterrupted():
                self._remember(rollout)
                if self.steps >= self.settings.warmup_steps and len(self.replay):
                    self._learn()

    def _act(self, features: Array, mask: Flags | None) -> tuple[Array, list[object]]:
        """ε-greedy among the allowed actions."""
        q = self.network(self._acting, standardise(features, self._scaling))
        chosen = best = greedy(q, mask)
        explore = self.rng.random(len(best)) < self.epsilon
        if np.count_nonzero(explore):
            chosen = np.where(explore, greedy(self.rng.random(q.shape), mask), best)
        self._explored.append(chosen != best)
        values = self.simulator.actions.values
        return chosen, [values[index] for index in chosen.tolist()]

    def _remember(self, rollout: Rollout) -> None:
        settings = self.settings
        transitions, lookahead = transitions_of(rollout, self.discount), None
        if settings.n_step > 1:
            lookahead = look_ahead(rollout, self.discount, settings.n_step, np.array(self._explored))
        self.replay.add(transitions, lookahead)
        self.steps += len(transitions.action)
        self.inputs.add(transitions.observation)
        self._scaling = self.inputs.scaling()
        if settings.scale_rewards:
            self.outputs.add(transitions.reward[:, None])

    def _learn(self) -> None:
        """JAX returns at once and works in the background; reading weights waits for it."""
        settings, before = self.settings, self.weights
        batches = self.replay.sample(self.rng, (settings.updates, settings.batch_size))
        rates = np.array(
            Rates(self.unit, self.learning_rate, settings.weight_decay, settings.tau), np.float32
        )
        self.weights, losses = updates(self.rule, before, batches, self._scaling, rates)
        self.losses.append(losses)
        self._acting = self.network.unflatten(
            np.asarray((before if settings.overlap else self.weights).online)
        )

    def policy(self) -> Policy:
        flat = self.weights.target if self.settings.use_target_policy else self.weights.online
        spaces, weights = (self.simulator.observations, self.simulator.actions), np.array(flat)
        return self.labelled(
            QNetworkPolicy(*spaces, self.network, self.network.unflatten(weights), self._scaling, self.unit)
        )

    def figures(self) -> dict[str, float]:
        return super().figures() | {"epsilon": self.epsilon}

    def state(self) -> Arrays:
        return super().state() | nest("replay", self.replay.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        self._scaling = self.inputs.scaling()
        self._acting = self.network.unflatten(self.weights.online)
