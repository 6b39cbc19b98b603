"""Deep Q-learning (DQN), after Mnih et al. (2015).

An ε-greedy policy fills a replay buffer. Each update moves Q(s, a) towards y = r + γ max Q⁻(s', a') on a
batch from that buffer, where the target network Q⁻ slowly follows Q. By default it also has double
Q-learning, a dueling head (Wang et al., 2016) and n-step returns, and one refinement of our own: the
`noise_weighted_loss`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple, Self

import numpy as np

from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.network_learner import (
    NetworkLearner,
    NetworkSettings,
    check_memory,
    network_for,
    stored_type,
    transition_bytes,
)
from qrover.agents.deep.optimisation import AdamState, adamw_step, cached_on_disk
from qrover.agents.deep.replay import (
    NStep,
    ReplayBatch,
    ReplayBuffer,
    n_step_transitions,
    one_step_transitions,
)
from qrover.agents.deep.scaling import CORRECTION_ROWS, Moments, offset_correction, reward_scale
from qrover.agents.tabulation import tabulate
from qrover.core.arrays import Array, Arrays, Flags, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError
from qrover.core.settings import setting
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.network import Image, Network, standardise
from qrover.policies.neural import QNetworkPolicy
from qrover.policies.spaces import Action, Observation
from qrover.rl import Tensor
from qrover.rl.exploration import epsilon_greedy, exponential_schedule, greedy, linear_schedule
from qrover.rl.losses import double_dqn_target, dqn_loss, dqn_target, of_action
from qrover.training.learner import greedy_value

STEPS_AN_ADVANCE = 128
BUFFER_SIZE, BUFFER_BYTES = 200_000, 2 * 10**9
NOISE_FLOOR = 0.1  # of the batch's mean: keeps exact targets from taking all of the weight
NOISE_LOSS_SHARE = 0.1

PRESETS: dict[str, dict[str, object]] = {
    "textbook": {
        "discount": 0.985,
        "hidden": (64, 64),
        "learning_rate": 0.001,
        "learning_rate_steps": 0,
        "batch_size": 64,
        "buffer_size": 100_000,
        "tau": 0.01,
        "n_step": 1,
        "envs": 1,
        "train_every": 64,  # one update for every 4 steps, sent to JAX 16 at a time
        "updates": 16,
        "warmup_steps": 64,
        "epsilon": 1.0,
        "epsilon_end": 0.01,
        "epsilon_episode_rate": 0.005,
        "weight_decay": 0.0,
        "double": False,
        "dueling": False,
        "layer_norm": False,
        "noise_weighting": False,
        "scale_observations": False,
        "scale_rewards": False,
        "average_steps": 0,
    },
    "pixels": {
        "hidden": (128,),
        "learning_rate": 0.001,
        "learning_rate_steps": 200_000,
        "envs": 16,
        "updates": 16,
        "epsilon_steps": 30_000,
        "double": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class DQNSettings(NetworkSettings):
    preset: Literal["tuned", "textbook", "pixels"] = setting(
        "tuned", "the recipe that the other settings adjust; images get pixels"
    )
    batch_size: int = setting(64, "transitions in each update", at_least=1, at_most=65_536)
    buffer_size: int | None = setting(
        None,
        "transitions kept for replay (default: 200,000, or what fits in 2 GB)",
        at_least=1,
        at_most=10**9,
    )
    warmup_steps: int = setting(1_000, "steps before the first update", at_least=0)
    updates: int = setting(64, "updates in each round", at_least=1, at_most=10_000)
    tau: float = setting(
        0.05, "how far the target network follows each update (Polyak averaging)", above=0, at_most=1
    )
    n_step: int = setting(
        6,
        "n-step returns: the most rewards that a target adds up before it bootstraps",
        at_least=1,
        at_most=1000,
    )
    epsilon: float = setting(1.0, "the chance of a random action (ε-greedy), at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.06, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(6_000, "steps over which epsilon falls in a straight line", at_least=1)
    epsilon_episode_rate: float | None = setting(
        None, "instead, let epsilon fall as exp(-this × episodes)", above=0
    )
    weight_decay: float = setting(0.05, "pulls the weights towards 0, as in AdamW", at_least=0, at_most=1)
    double: bool = setting(True, "double DQN: one network chooses the next action, the other values it")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    noise_weighting: bool = setting(True, "weigh each error by how exact its target is expected to be")
    scale_rewards: bool = setting(True, "learn values in units of the rewards' own size")
    overlap: bool = setting(True, "step the simulator while the last round of updates is still running")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size and self.buffer_size < self.batch_size:
            raise InputError(f"buffer_size must hold a batch: raise it to {self.batch_size:,} or more.")
        if self.epsilon < self.epsilon_end:
            object.__setattr__(self, "epsilon_end", self.epsilon)  # it never rises

    @property
    def budget(self) -> int:
        return 500_000 if self.preset == "tuned" else 1_000_000

    @property
    def output_gain(self) -> float:
        """Normalised layers are large from the start, so the first Q-values need holding near 0."""
        return 0.1 if self.layer_norm else 1.0

    def epsilon_at(self, steps: Tensor, episodes: Tensor, xp: ModuleType = np) -> Tensor:
        if self.epsilon_episode_rate:
            return exponential_schedule(
                self.epsilon, self.epsilon_end, self.epsilon_episode_rate, episodes, xp
            )
        return linear_schedule(self.epsilon, self.epsilon_end, self.epsilon_steps, steps, xp)

    def buffer_size_for(self, simulator: Simulator) -> int:
        return self.buffer_size or min(BUFFER_SIZE, BUFFER_BYTES // transition_bytes(simulator))

    @staticmethod
    def defaults_for(simulator: Simulator) -> dict[str, object]:
        return {"preset": "pixels"} if Image.of(simulator.observations) else {}

    @classmethod
    def of(cls, keywords: Mapping[str, object], owner: str) -> Self:
        return super().of(PRESETS.get(str(keywords.get("preset")), {}) | dict(keywords), owner)


class DQNParameters(NamedTuple):
    """Everything that an update changes. Each network is one flat vector."""

    online: Tensor
    target: Tensor
    optimiser: AdamState

    @classmethod
    def initial(cls, weights: Array) -> Self:
        return cls(weights, weights, AdamState.initial(weights))


class DQNHyperparameters(NamedTuple):
    """Numbers that can change without compiling again."""

    reward_scale: Tensor  # the return that an output of 1 stands for
    learning_rate: Tensor
    weight_decay: Tensor
    tau: Tensor


def noise_weighted_loss(error: Tensor, log_noise: Tensor) -> Tensor:
    """Squared TD errors, each divided by the square of the size that an auxiliary head expects it to have.

    Large errors, as before a crash, then no longer drown the fine differences between actions. The Huber
    loss does the same, but shrinks rare losses and so favours risk; these weights depend only on the state
    and action, so Q stays a mean. The second term trains that head, as the scale of a Laplace distribution.
    """
    from jax import lax
    from jax import numpy as jnp

    noise = jnp.exp(jnp.minimum(log_noise, 10.0)) + 1e-3
    size, expected = lax.stop_gradient((jnp.abs(error), noise))
    weight = (expected + NOISE_FLOOR * expected.mean()) ** -2
    fit = (weight * error**2).sum() / (2 * (weight * size).sum() + 1e-12)
    return fit + NOISE_LOSS_SHARE * jnp.mean(jnp.log(noise) + size / noise)


@dataclass(frozen=True)
class DQNUpdate:
    """The learning step as pure JAX functions. It is hashable, so equal settings share a compiled program."""

    network: Network
    double: bool
    noise_weighting: bool  # the network then has an auxiliary output for each action

    @classmethod
    def of(cls, simulator: Simulator, settings: DQNSettings) -> Self:
        actions = simulator.actions.count
        network = network_for(
            simulator, settings, actions, actions * settings.noise_weighting, settings.dueling
        )
        return cls(network, settings.double, settings.noise_weighting)

    def step(
        self, parameters: DQNParameters, batch: ReplayBatch, scaling: Tensor, hyper: DQNHyperparameters
    ) -> tuple[DQNParameters, Tensor]:
        """One AdamW step, then a soft update of the target network. Also gives the mean squared TD error."""
        import jax
        import optax
        from jax import numpy as jnp

        network, reward = self.network, batch.reward / hyper.reward_scale
        online = network.unflatten(parameters.online)
        state, next_state = (
            standardise(x, scaling, jnp) for x in (batch.observation, batch.next_observation)
        )
        target_q = network(network.unflatten(parameters.target), next_state, jnp)
        if self.double:
            online_q = network(online, next_state, jnp)
            target = double_dqn_target(reward, batch.discount, target_q, online_q, batch.next_mask, jnp)
        else:
            target = dqn_target(reward, batch.discount, target_q, batch.next_mask, jnp)

        def loss(online: Arrays) -> tuple[Tensor, Tensor]:
            q, log_noise = network.heads(online, state, jnp)
            squared_error = dqn_loss(q, batch.action, target, jnp)
            if not self.noise_weighting:
                return squared_error, squared_error
            error = of_action(q, batch.action, jnp) - target
            return noise_weighted_loss(error, of_action(log_noise, batch.action, jnp)), squared_error

        gradient, squared_error = jax.grad(loss, has_aux=True)(online)
        weights, optimiser = adamw_step(
            parameters.online,
            network.flatten(gradient, jnp),
            parameters.optimiser,
            hyper.learning_rate,
            hyper.weight_decay,
        )
        target_weights = optax.incremental_update(weights, parameters.target, hyper.tau)
        return DQNParameters(weights, target_weights, optimiser), squared_error * hyper.reward_scale**2

    @cached_on_disk
    def steps(
        self, parameters: DQNParameters, batches: ReplayBatch, scaling: Tensor, hyper: Tensor
    ) -> tuple[DQNParameters, Tensor]:
        """A step for each batch in turn. `hyper` is one array, which is quicker to pass than four."""
        from jax import lax

        return lax.scan(
            lambda now, batch: self.step(now, batch, scaling, DQNHyperparameters(*hyper)), parameters, batches
        )


def q_offset_correction(
    network: Network, weights: Arrays, scaling: Array | None, offset: float, replay: Arrays
) -> list[float]:
    """What the rewards' offset adds to the network's Q-values, from some columns of replay."""
    if not offset:
        return []
    count = len(replay["discount"])
    rows = np.random.default_rng(0).choice(count, min(count, CORRECTION_ROWS), replace=False)
    hidden, next_hidden = (
        network.last_hidden(weights, standardise(replay[name][rows], scaling))
        for name in ("observation", "next_observation")
    )
    return offset_correction(offset, hidden, next_hidden, replay["discount"][rows])


class DQN(NetworkLearner[DQNParameters]):
    def __init__(self, simulator: Simulator, settings: DQNSettings, seed: int) -> None:
        super().__init__(simulator, settings, seed, centre_rewards=settings.scale_rewards)
        self.settings, self.max_steps = settings, settings.budget
        self.update = DQNUpdate.of(simulator, settings)
        self.network = self.update.network
        self._initialise_network()
        check_memory(settings.updates * settings.batch_size, simulator, "updates × batch_size")
        space, capacity = simulator.observations, settings.buffer_size_for(simulator)
        try:
            self.replay = ReplayBuffer(
                capacity, space.width, stored_type(space), simulator.actions.count, settings.n_step > 1
            )
        except MemoryError:
            raise InputError(
                f"Replay of {capacity:,} steps does not fit in memory. Lower buffer_size."
            ) from None
        self._scaling = self.scaler.scaling()
        self._explored: list[Flags] = []  # at each step of a collection, the envs that took no greedy action

    def advance(self, until: int) -> None:
        period = self.settings.train_every
        for _ in range(max(1, STEPS_AN_ADVANCE // period)):
            if self.steps >= until:
                return
            self._explored, self._epsilon = [], self.epsilon
            trajectories = self.collector.collect(self._act, min(period, until - self.steps), self.steps)
            with uninterrupted():
                self._store(trajectories)
                if self.steps >= self.settings.warmup_steps and len(self.replay):
                    self._learn()

    def _act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Action]]:
        best = greedy(self.network(self._acting, standardise(features, self._scaling)), mask)
        chosen = epsilon_greedy(best, self.network.outputs, mask, self._epsilon, self.rng)
        self._explored.append(chosen != best)
        actions = self.simulator.actions.values
        return chosen, [actions[index] for index in chosen.tolist()]

    def _store(self, trajectories: Trajectories) -> None:
        settings = self.settings
        if change := self.offset.update(trajectories.reward[trajectories.valid]):
            self._follow_offset(change)
        trajectories = self.centred(trajectories)
        transitions, n_step = one_step_transitions(trajectories, self.discount), None
        if settings.n_step > 1:
            joined = n_step_transitions(
                trajectories, self.discount, settings.n_step, np.array(self._explored)
            )
            n_step = NStep._make(column[trajectories.valid] for column in joined)
        self.replay.add(transitions, n_step)
        self.steps += len(transitions.action)
        self.scaler.add(transitions.observation)
        self._scaling = self.scaler.scaling()
        if settings.scale_rewards:
            self.output_moments.add(transitions.reward[:, None])

    def _learn(self) -> None:
        """JAX returns at once and works in the background; reading weights waits for it."""
        settings, before = self.settings, self.parameters
        batches = self.replay.sample(self.rng, (settings.updates, settings.batch_size))
        learning_rate = settings.learning_rate_at(self.steps)
        hyper = DQNHyperparameters(self.reward_scale, learning_rate, settings.weight_decay, settings.tau)
        self.parameters, losses = self.update.steps(
            before, batches, self._scaling, np.array(hyper, np.float32)
        )
        self.losses.append(losses)
        ready = before if settings.overlap else self.parameters
        self._acting = self.network.unflatten(np.asarray(ready.online))
        steady = np.asarray(ready.target if settings.average_steps else ready.online)
        self.average = settings.polyak_average(self.average, steady, self.steps - settings.warmup_steps)

    def _initialise_network(self) -> None:
        self.parameters = DQNParameters.initial(self.network.initial(self.rng, self.settings.output_gain))
        self._acting = self.network.unflatten(self.parameters.online)
        self.average = self.parameters.online

    def _follow_offset(self, change: float) -> None:
        """Every value has changed, and a new network learns them from replay sooner than the old one."""
        self.replay.shift_rewards(-change)
        self.output_moments = Moments(1)
        self.output_moments.add(self.replay.state()["reward"][:, None])
        if self.steps >= self.settings.warmup_steps:
            self._initialise_network()

    @property
    def epsilon(self) -> float:
        return float(self.settings.epsilon_at(self.steps, self.collector.rollout.episodes))

    @property
    def reward_scale(self) -> float:
        return float(reward_scale(self.output_moments.state)) if self.settings.scale_rewards else 1.0

    def policy(self) -> Policy:
        simulator, weights = self.simulator, self.network.unflatten(self.average)
        policy = QNetworkPolicy(
            simulator.observations,
            simulator.actions,
            self.network,
            weights,
            scaling=self.scaler.for_policy(self._scaling),
            unit=self.reward_scale,
            baseline=q_offset_correction(
                self.network, weights, self._scaling, self.offset.value, self.replay.state()
            ),
        )
        if simulator.mdp is None:
            return policy
        return tabulate(simulator.mdp, lambda states, _: policy.scores(policy.observations.encode(states)))

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        return greedy_value(self.simulator, policy, observation, mask)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"epsilon": self.epsilon}

    def state(self) -> Arrays:
        return super().state() | nest("replay", self.replay.state())

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        self._scaling = self.scaler.scaling()
        self._acting = self.network.unflatten(self.parameters.online)
