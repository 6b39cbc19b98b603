"""Deep Q-learning: act with NumPy, remember, and learn from replay with JAX on another core."""

from typing import Any

import numpy as np

from qrover.agents.deep.learner import NetworkLearner, check_memory, kept_type, network_for, transition_bytes
from qrover.agents.deep.q_learning import QLearning, Rates, updates
from qrover.agents.deep.replay import Lookahead, Replay, look_ahead, transitions_of
from qrover.agents.deep.scaling import BASELINE_ROWS, Moments, offset_baseline, reward_unit
from qrover.agents.deep.settings import DQNSettings
from qrover.agents.deep.tables import q_table
from qrover.core.arrays import Array, Arrays, Flags, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError
from qrover.envs.rollout import Rollout
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.network import Network, standardise
from qrover.policies.q_network import QNetworkPolicy
from qrover.policies.scoring import greedy

STEPS_A_CALL = 128
BUFFER_SIZE, BUFFER_BYTES = 200_000, 2 * 10**9


def q_learning_rule(simulator: Simulator, settings: DQNSettings) -> QLearning:
    actions = simulator.actions.count
    head = {"dueling": settings.dueling, "side_outputs": actions * settings.noise_weighting}
    return QLearning(network_for(simulator, settings, actions, **head), settings.double)


def buffer_size(simulator: Simulator, settings: DQNSettings) -> int:
    return settings.buffer_size or min(BUFFER_SIZE, BUFFER_BYTES // transition_bytes(simulator))


def q_baseline(network: Network, weights: Arrays, scaling: Any, offset: float, replay: Arrays) -> list[float]:
    """What the rewards' offset adds to the network's Q-values, from some columns of replay."""
    if not offset:
        return []
    count = len(replay["discount"])
    rows = np.random.default_rng(0).choice(count, min(count, BASELINE_ROWS), replace=False)
    here, there = (
        network.last_hidden(weights, standardise(replay[name][rows], scaling))
        for name in ("observation", "next_observation")
    )
    return offset_baseline(offset, here, there, replay["discount"][rows])


class DQN(NetworkLearner):
    def __init__(self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None) -> None:
        super().__init__(simulator, settings, seed)
        self.settings, self.max_steps = settings, settings.budget
        self.rule = q_learning_rule(simulator, settings)
        self.network = self.rule.network
        self._start_network()
        check_memory(settings.updates * settings.batch_size, simulator, "updates × batch_size")
        space, capacity = simulator.observations, buffer_size(simulator, settings)
        try:
            self.replay = Replay(
                capacity, space.width, kept_type(space), simulator.actions.count, settings.n_step > 1
            )
        except MemoryError:
            raise InputError(
                f"Replay of {capacity:,} steps does not fit in memory. Lower buffer_size."
            ) from None
        self._scaling = self.inputs.scaling()
        self._explored: list[Flags] = []

    def _start_network(self) -> None:
        self.weights = self.rule.initial(self.network.initial(self.rng, self.settings.output_gain))
        self._acting = self.network.unflatten(self.weights.online)
        self.average = self.weights.online

    @property
    def epsilon(self) -> float:
        return float(self.settings.epsilon_at(self.steps, self.collector.episodes))

    @property
    def unit(self) -> float:
        return float(reward_unit(self.outputs.state)) if self.settings.scale_rewards else 1.0

    def advance(self, until: int) -> None:
        period = self.settings.train_every
        for _ in range(max(1, STEPS_A_CALL // period)):
            if self.steps >= until:
                return
            self._explored, self._epsilon = [], self.epsilon
            rollout = self.collector.collect(self._act, min(period, until - self.steps), self.steps)
            with uninterrupted():
                self._remember(rollout)
                if self.steps >= self.settings.warmup_steps and len(self.replay):
                    self._learn()

    def _act(self, features: Array, mask: Flags | None) -> tuple[Array, list[object]]:
        """ε-greedy among the allowed actions."""
        explore = self.rng.random(len(features)) < self._epsilon
        exploring, looks_ahead = np.count_nonzero(explore), self.settings.n_step > 1
        if exploring:
            chosen = greedy(self.rng.random((len(features), self.network.outputs)), mask)
        if exploring < len(features) or looks_ahead:  # or else the network's choice is of no use
            best = greedy(self.network(self._acting, standardise(features, self._scaling)), mask)
            chosen = np.where(explore, chosen, best) if exploring else best
            self._explored.append(chosen != best)
        values = self.simulator.actions.values
        return chosen, [values[index] for index in chosen.tolist()]

    def _remember(self, rollout: Rollout) -> None:
        settings = self.settings
        if change := self.offset.update(rollout.reward[rollout.live]):
            self._follow_offset(change)
        rollout = self.centred(rollout)
        transitions, lookahead = transitions_of(rollout, self.discount), None
        if settings.n_step > 1:
            joined = look_ahead(rollout, self.discount, settings.n_step, np.array(self._explored))
            lookahead = Lookahead._make(column[rollout.live] for column in joined)
        self.replay.add(transitions, lookahead)
        self.steps += len(transitions.action)
        self.inputs.add(transitions.observation)
        self._scaling = self.inputs.scaling()
        if settings.scale_rewards:
            self.outputs.add(transitions.reward[:, None])

    def _follow_offset(self, change: float) -> None:
        """Every value has changed, and a new network learns them from replay sooner than the old one."""
        self.replay.shift_rewards(-change)
        self.outputs = Moments(1)
        self.outputs.add(self.replay.state()["reward"][:, None])
        if self.steps >= self.settings.warmup_steps:
            self._start_network()

    def _learn(self) -> None:
        """JAX returns at once and works in the background; reading weights waits for it."""
        settings, before = self.settings, self.weights
        batches = self.replay.sample(self.rng, (settings.updates, settings.batch_size))
        rates = np.array(
            Rates(self.unit, settings.learning_rate_at(self.steps), settings.weight_decay, settings.tau),
            np.float32,
        )
        self.weights, losses = updates(self.rule, before, batches, self._scaling, rates)
        self.losses.append(losses)
        ready = before if settings.overlap else self.weights
        self._acting = self.network.unflatten(np.asarray(ready.online))
        steady = np.asarray(ready.target if settings.average_steps else ready.online)
        self.average = settings.averaged(self.average, steady, self.steps - settings.warmup_steps)

    def policy(self) -> Policy:
        simulator, weights = self.simulator, self.network.unflatten(self.average)
        spaces = simulator.observations, simulator.actions
        baseline = q_baseline(self.network, weights, self._scaling, self.offset.value, self.replay.state())
        scaling = self.inputs.for_policy(self._scaling)
        policy = QNetworkPolicy(*spaces, self.network, weights, scaling, self.unit, baseline)
        return q_table(simulator.mdp, policy) if simulator.mdp else policy

    def figures(self) -> dict[str, float]:
        return super().figures() | {"epsilon": self.epsilon}

    def state(self) -> Arrays:
        return super().state() | nest("replay", self.replay.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        self._scaling = self.inputs.scaling()
        self._acting = self.network.unflatten(self.weights.online)
