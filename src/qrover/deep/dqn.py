"""Deep Q-learning: act with NumPy, remember, and learn from replay with JAX on another core."""

import math

import jax
import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, nest, unnest
from qrover.core.errors import InputError, QroverError
from qrover.core.interrupts import uninterrupted
from qrover.core.seeds import restore_stream, stream, stream_state
from qrover.deep.q_learning import QLearning, Rates, updates
from qrover.deep.replay import Replay, look_ahead, transitions_of
from qrover.deep.scaling import Moments, ObservationScaler
from qrover.deep.settings import DQNSettings
from qrover.envs.rollout import Collector, Rollout
from qrover.envs.simulator import Simulator
from qrover.policy.network import Network, standardise
from qrover.policy.q_network import QNetworkPolicy
from qrover.policy.scoring import greedy
from qrover.training.learner import Learner

STEPS_A_CALL = 128
REWARDS_A_UNIT = 5.0  # of typical size; it keeps the network's outputs near 1


class DQN(Learner):
    def __init__(self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None) -> None:
        self.simulator, self.settings, self.discount = simulator, settings, settings.discount
        self.max_steps = 1_000_000 if settings.preset == "textbook" else 500_000
        self.rng = stream(seed, "dqn")
        self.collector = Collector(simulator, settings.envs, seed)
        observations, actions = simulator.observations, simulator.actions.count
        side_outputs = actions * settings.noise_weighting
        self.network = Network(
            observations.width, settings.hidden, actions, settings.layer_norm, settings.dueling, side_outputs
        )
        self.rule = QLearning(self.network, settings.double)
        self.weights = self.rule.initial(self.network.initial(self.rng, 0.1 if settings.layer_norm else 1.0))
        self.replay = Replay(
            settings.buffer_size, observations.width, observations.dtype, actions, settings.n_step > 1
        )
        self.inputs, self.rewards = ObservationScaler(observations), Moments(1)
        self._scaling: Array | None = None
        self._acting = self.network.unflatten(self.weights.online)
        self._explored: list[Flags] = []
        self._losses: list[jax.Array] = []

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
        return REWARDS_A_UNIT * math.sqrt(self.rewards.variance[0] + self.rewards.mean[0] ** 2) or 1.0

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
        if explore.any():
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
        if settings.scale_observations:
            self.inputs.add(transitions.observation)
            self._scaling = self.inputs.scaling()
        if settings.scale_rewards:
            self.rewards.add(rollout.reward[rollout.live][:, None])

    def _learn(self) -> None:
        """JAX returns at once and works in the background; reading weights waits for it."""
        settings, before = self.settings, self.weights
        batches = self.replay.sample(self.rng, (settings.updates, settings.batch_size))
        rates = np.array(
            Rates(self.unit, settings.learning_rate, settings.weight_decay, settings.tau), np.float32
        )
        self.weights, losses = updates(self.rule, before, batches, self._scaling, rates)
        self._losses.append(losses)
        self._acting = self.network.unflatten(
            np.asarray((before if settings.overlap else self.weights).online)
        )

    def policy(self) -> QNetworkPolicy:
        flat = self.weights.target if self.settings.use_target_policy else self.weights.online
        weights = self.network.unflatten(np.array(flat))
        simulator = self.simulator
        return QNetworkPolicy(
            simulator.observations, simulator.actions, self.network, weights, self._scaling, self.unit
        )

    def figures(self) -> dict[str, float]:
        losses, self._losses = self._losses[:-1], self._losses[-1:]  # the last may still be running
        loss = float(np.mean(losses[-16:])) if losses else math.nan
        if losses and not np.isfinite(np.asarray(self._acting["bias0"])).all():
            raise QroverError(f"Learning diverged by step {self.steps:,}. Try a lower learning_rate.")
        return {**self.collector.figures(), "epsilon": self.epsilon, "loss": loss}

    def state(self) -> Arrays:
        leaves = {str(place): np.asarray(leaf) for place, leaf in enumerate(jax.tree.leaves(self.weights))}
        return {
            **nest("weights", leaves),
            **nest("replay", self.replay.state()),
            "inputs": self.inputs.state,
            "rewards": self.rewards.state,
            "episodes": np.array(self.collector.episodes),
            "rng": stream_state(self.rng),
        }

    def restore(self, state: Arrays) -> None:
        leaves, structure = jax.tree.flatten(self.weights)
        if state["weights/0"].shape != leaves[0].shape:
            raise InputError("the simulator's observations or actions have changed since the run began")
        self.weights = structure.unflatten([state[f"weights/{place}"] for place in range(len(leaves))])
        self.replay.restore(unnest("replay", state))
        self.inputs.state, self.rewards.state = state["inputs"], state["rewards"]
        self.collector.episodes = int(state["episodes"])
        restore_stream(self.rng, state["rng"])
        self._scaling = self.inputs.scaling() if self.settings.scale_observations else None
        self._acting = self.network.unflatten(self.weights.online)
