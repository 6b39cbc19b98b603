"""What DQN and SAC share: collecting steps into replay, and sending JAX rounds of updates from it."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.hindsight import Hindsight
from qrover.agents.deep.network_learner import (
    NetworkLearner,
    NetworkSettings,
    Parameters,
    check_size,
    stored_type,
    transition_bytes,
)
from qrover.agents.deep.replay import (
    NStep,
    ReplayBatch,
    ReplayBuffer,
    n_step_transitions,
    one_step_transitions,
)
from qrover.agents.deep.scaling import Moments, reward_scale
from qrover.core.arrays import Array, Arrays, Flags, Floats, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError
from qrover.core.settings import setting
from qrover.envs.simulator import Simulator
from qrover.policies.heads import ActionHeads
from qrover.policies.network import Network
from qrover.policies.spaces import Action
from qrover.rl import Tensor
from qrover.training.learner import RowReward

STEPS_PER_ADVANCE = 128
BUFFER_SIZE, BUFFER_BYTES = 200_000, 2 * 10**9
NOISE_FLOOR = 0.1  # of the batch's mean: keeps exact targets from taking all of the weight
NOISE_LOSS_SHARE = 0.1
# The most that is learned from the demonstrations alone, before the first step.
IMITATION_UPDATES, IMITATION_EPOCHS = 8_000, 200
# Demonstrations then fill half of each batch, and less and less over so many steps, so that the agent can
# come to do better than they do.
DEMONSTRATED_SHARE, DEMONSTRATION_STEPS = 0.5, 50_000


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(NetworkSettings):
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
    weight_decay: float = setting(0.05, "pulls the weights towards 0, as in AdamW", at_least=0, at_most=1)
    scale_rewards: bool = setting(True, "learn values in units of the rewards' own size")
    overlap: bool = setting(True, "step the simulator while the last round of updates is still running")
    hindsight: int = setting(
        4,
        "in a goal task, replay each step with so many goals that were achieved (HER)",
        at_least=0,
        at_most=64,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size and self.buffer_size < self.batch_size:
            raise InputError(f"buffer_size must hold a batch: raise it to {self.batch_size:,} or more.")

    def buffer_size_for(self, simulator: Simulator) -> int:
        return self.buffer_size or min(BUFFER_SIZE, BUFFER_BYTES // transition_bytes(simulator, self))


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


class OffPolicyLearner(NetworkLearner[Parameters]):
    """The `network` that acts is always one round behind the updates, so timing cannot change the result."""

    settings: ReplaySettings

    def __init__(self, simulator: Simulator, settings: ReplaySettings, seed: int, network: Network) -> None:
        copies = 0 if settings.memory else settings.hindsight
        self.own_rewards = simulator.wrapper is None  # or else they are learned, and come from `relabel`
        self.hindsight = Hindsight.of(simulator, copies * self.own_rewards, settings.discount)
        super().__init__(
            simulator,
            settings,
            seed,
            centre_rewards=settings.scale_rewards and self.own_rewards and not self.hindsight,
        )
        self.settings, self.network = settings, network
        self.heads = ActionHeads(simulator.actions, joint=simulator.actions.listed)
        self.set_parameters(self.initial_parameters())
        check_size(settings.updates * settings.batch_size, simulator, settings, "updates × batch_size")
        self.replay = self._new_buffer(settings.buffer_size_for(simulator), settings.n_step > 1)
        self.demonstrations: ReplayBuffer | None = None
        self.scaling = self.scaler.scaling()
        # At each step of a collection, the envs that must end an n-step return.
        self.explored: list[Flags] = []
        self._reward: RowReward | None = None

    @abstractmethod
    def initial_parameters(self, weights: Array | None = None) -> Parameters:
        """With these `weights` for the network that acts, or else random ones."""

    @abstractmethod
    def weights_of(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """Those to act with, and those to average into the policy."""

    @abstractmethod
    def act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Action]]:
        """The behaviour policy, as `Collector.collect` takes it."""

    @abstractmethod
    def run_updates(self, batches: ReplayBatch, demonstrated: int) -> tuple[Parameters, Tensor]:
        """The parameters after an update for each batch, and the losses.

        The first `demonstrated` rows of each batch are to be imitated.
        """

    @property
    def period(self) -> int:
        """The steps between two rounds."""
        return self.settings.train_every

    @property
    def reward_scale(self) -> float:
        return float(reward_scale(self.output_moments.state)) if self.settings.scale_rewards else 1.0

    def advance(self, until: int) -> None:
        period = self.period
        for _ in range(max(1, STEPS_PER_ADVANCE // period)):
            if self.steps >= until:
                return
            if self.hindsight and self.collector.rollout.needs_reset:
                self.hindsight.forget()
            self.explored = []
            trajectories = self.collector.collect(self.act, min(period, until - self.steps), self.steps)
            with uninterrupted():
                self._store(trajectories)
                if self.steps >= self.settings.warmup_steps and len(self.replay):
                    self.learn(period)

    def _store(self, trajectories: Trajectories) -> None:
        settings = self.settings
        if change := self.offset.update(trajectories.reward[trajectories.valid]):
            self._follow_offset(change)
        if self._reward:
            steps = self._rewards_of(one_step_transitions(trajectories, self.discount))
            trajectories.reward[trajectories.valid] = steps
        trajectories = self.centred(trajectories)
        transitions, n_step = one_step_transitions(trajectories, self.discount), None
        if settings.n_step > 1:
            explored = np.array(self.explored) if self.explored else np.zeros_like(trajectories.valid)
            joined = n_step_transitions(trajectories, self.discount, settings.n_step, explored)
            n_step = NStep._make(column[trajectories.valid] for column in joined)
            if not self.own_rewards:
                two_steps = n_step_transitions(trajectories, self.discount, 2, explored)
                self.replay.link(two_steps.n_step_offset[trajectories.valid])
        self.add(self.replay, transitions, n_step)
        self.steps += len(transitions.action)
        if self.hindsight:
            for relabelled in self.hindsight.relabelled(trajectories, self.scaler.origin, self.rng):
                self.add(self.replay, relabelled)

    def add(self, buffer: ReplayBuffer, transitions: ReplayBatch, n_step: NStep | None = None) -> None:
        buffer.add(transitions, n_step)
        self.scaler.add(transitions.observation)
        self.scaling = self.scaler.scaling()
        if self.settings.scale_rewards:
            self.output_moments.add(transitions.reward[:, None])

    def learn(self, period: int) -> None:
        """JAX returns at once and works in the background; reading weights waits for it."""
        settings, before = self.settings, self.parameters
        batches, demonstrated = self.replay.sample(self.rng, (settings.updates, settings.batch_size)), 0
        if self.demonstrations and self.steps < DEMONSTRATION_STEPS:
            demonstrated = int(
                settings.batch_size * DEMONSTRATED_SHARE * (1 - self.steps / DEMONSTRATION_STEPS)
            )
            shown = self.demonstrations.sample(self.rng, (settings.updates, demonstrated))
            for column, own in zip(batches, shown, strict=True):
                np.asarray(column)[:, :demonstrated] = own
        self.parameters, losses = self.run_updates(batches, demonstrated)
        self.losses.append(losses)
        self.settled = before if settings.overlap else self.parameters  # reading these waits for no round
        acting, steady = map(np.asarray, self.weights_of(self.settled))
        self.acting = self.network.unflatten(acting)
        steady = steady if settings.average_steps else acting
        # A network that starts out good is averaged over the whole window from the first.
        steps = math.inf if self.warm_started else self.steps - settings.warmup_steps
        self.average = settings.polyak_average(self.average, steady, steps, period=period)

    def set_parameters(self, parameters: Parameters) -> None:
        self.parameters = self.settled = parameters
        self.average = np.asarray(self.weights_of(parameters)[0])
        self.acting = self.network.unflatten(self.average)

    def imitate(self, demonstrations: Trajectories) -> None:
        """Rewards are then learned as they are, since the demonstrations are stored without an offset."""
        settings, transitions = self.settings, one_step_transitions(demonstrations, self.discount)
        self.offset.disable()
        self.demonstrations = self._new_buffer(len(transitions.reward), n_step=False)
        self.add(self.demonstrations, transitions)
        updates = min(
            IMITATION_UPDATES, 1_000 + IMITATION_EPOCHS * len(transitions.reward) // settings.batch_size
        )
        for _ in range(max(1, updates // settings.updates)):
            if self.simulator.deadline.passed:
                break
            batches = self.demonstrations.sample(self.rng, (settings.updates, settings.batch_size))
            self.set_parameters(self.run_updates(batches, settings.batch_size)[0])

    def relabel(self, reward: RowReward) -> None:
        """The network's outputs are in units of the rewards' size, so they stay about right."""
        self._reward, self.output_moments = reward, Moments(1)
        for buffer in filter(None, (self.replay, self.demonstrations)):
            rewards = buffer.relabel(self._rewards_of, self.discount)
            self.output_moments.add(rewards[:, None])

    def _rewards_of(self, steps: ReplayBatch) -> Floats:
        assert self._reward
        origin, actions = self.scaler.origin, steps.action.reshape(len(steps.action), -1)
        states, next_states = (
            x if origin is None else x + origin for x in (steps.observation, steps.next_observation)
        )
        return self._reward(states, actions, next_states, steps.discount == 0)

    def _follow_offset(self, change: float) -> None:
        """Every value has changed, and a new network learns them from replay sooner than the old one."""
        self.replay.shift_rewards(-change)
        self.output_moments = Moments(1)
        self.output_moments.add(self.replay.state()["reward"][:, None])
        if self.steps >= self.settings.warmup_steps and not self.warm_started:  # whose weights are worth more
            self.set_parameters(self.initial_parameters())

    def _new_buffer(self, capacity: int, n_step: bool) -> ReplayBuffer:
        width, dtype, actions = self.inputs.width, stored_type(self.inputs), self.simulator.actions
        try:
            return ReplayBuffer(
                capacity,
                width,
                dtype,
                actions.count,
                n_step,
                self.heads.continuous,
                linked=not self.own_rewards,
            )
        except MemoryError:
            raise InputError(
                f"Replay of {capacity:,} steps does not fit in memory. Lower buffer_size."
            ) from None

    def state(self) -> Arrays:
        shown = self.demonstrations.state() if self.demonstrations else {}
        return super().state() | nest("replay", self.replay.state()) | nest("demonstrations", shown)

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.replay.restore(unnest("replay", state))
        if shown := unnest("demonstrations", state):
            self.demonstrations = self._new_buffer(int(shown["added"]), n_step=False)
            self.demonstrations.restore(shown)
        self.scaling = self.scaler.scaling()
        self.settled = self.parameters
        self.acting = self.network.unflatten(self.weights_of(self.parameters)[0])
