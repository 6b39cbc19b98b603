"""What the learners that train networks share: their settings, scaling, collection and checkpoints."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Generic, TypeVar

import numpy as np

from qrover.agents.deep.collector import Collector, Trajectories
from qrover.agents.deep.demonstrations import as_trajectories, episodes_of_log, episodes_of_policy
from qrover.agents.deep.optimisation import from_named_arrays, load_jax, named_arrays
from qrover.agents.deep.scaling import Moments, ObservationScaler
from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.core.errors import InputError, QroverError
from qrover.core.objective import SIMULATOR_DISCOUNT, discount_setting
from qrover.core.seeds import random_stream, restore_stream, stream_state
from qrover.core.settings import Settings, finite_number, setting
from qrover.envs.simulator import Simulator
from qrover.logs.log import Log
from qrover.policies.base import Policy
from qrover.policies.heads import ActionHeads
from qrover.policies.memory import Memory
from qrover.policies.network import Image, Network
from qrover.policies.neural import NetworkPolicy
from qrover.policies.spaces import Box, Space
from qrover.rl import Tensor
from qrover.training.learner import Learner

MOST_WEIGHTS = 200_000_000
MOST_BYTES_AT_ONCE = 4 * 10**9
ADOPTED_COUNT = 20_000  # the scales of a policy that training starts from count as those of so many steps

Parameters = TypeVar("Parameters")


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    discount: float = discount_setting(SIMULATOR_DISCOUNT)
    learning_rate: float = setting(0.0035, "the size of each learning step, at first", above=0, at_most=1)
    learning_rate_steps: int = setting(
        50_000,
        "the rate is a half after this many steps, a third after twice as many; 0 holds it",
        at_least=0,
    )
    hidden: tuple[int, ...] = setting((64, 64), "the width of each hidden layer", at_least=1, at_most=8192)
    layer_norm: bool = setting(True, "normalise each hidden layer by its root mean square (RMSNorm)")
    scale_observations: bool = setting(True, "standardise observations by their running statistics")
    envs: int = setting(8, "copies of the simulator to step in turn", at_least=1, at_most=4096)
    train_every: int = setting(128, "steps between rounds of updates", at_least=1, at_most=10**6)
    average_steps: int = setting(
        2_000, "the policy averages the network's weights over about this many steps", at_least=0
    )
    memory: bool = setting(False, "a recurrent policy, for a simulator that hides a part of its state")

    # The defaults that differ where a run starts from an earlier network's weights, or from demonstrations.
    FINE_TUNING: ClassVar[Mapping[str, object]] = {}
    IMITATION: ClassVar[Mapping[str, object]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hidden) > 32:
            raise InputError("hidden takes at most 32 layers.")

    @classmethod
    def defaults_like(cls, policy: NetworkPolicy) -> dict[str, object]:
        """The settings that give a network of the same shape."""
        network, unscaled = policy.network, policy.scaling is None and policy.observations.measured.any()
        like = {"hidden": network.hidden, "layer_norm": network.layer_norm, "memory": policy.has_memory}
        return like | {"scale_observations": not unscaled}

    @property
    def iteration_steps(self) -> int:
        """`train_every`, rounded up so that every env of a compiled program takes as many steps."""
        return self.envs * math.ceil(self.train_every / self.envs)

    def learning_rate_at(self, steps: Tensor) -> Tensor:
        return self.learning_rate / (1 + steps / (self.learning_rate_steps or math.inf))

    def polyak_average(
        self, average: Tensor, weights: Tensor, steps: Tensor, xp: ModuleType = np, period: int = 0
    ) -> Tensor:
        """The running average after `steps` of learning. Early on it is shorter, so as not to lag behind.

        `period` is the number of steps since the last call, if that is not `train_every`.
        """
        if not self.average_steps:
            return weights
        window, period = xp.minimum(self.average_steps, steps / 10), period or self.train_every
        share = (period / xp.maximum(window, period)).astype(np.float32)
        return (1 - share) * average + share * weights


def memory_for(simulator: Simulator, settings: NetworkSettings) -> Memory | None:
    return Memory.of(simulator.encoding, simulator.actions) if settings.memory else None


def input_space(simulator: Simulator, settings: NetworkSettings) -> Space:
    """Of what the networks are given."""
    return memory.inputs if (memory := memory_for(simulator, settings)) else simulator.encoding


def network_for(
    simulator: Simulator,
    settings: NetworkSettings,
    outputs: int,
    auxiliary_outputs: int = 0,
    dueling: bool = False,
) -> Network:
    space = input_space(simulator, settings)
    network = Network(
        space.width,
        settings.hidden,
        outputs,
        layer_norm=settings.layer_norm,
        dueling=dueling,
        side_outputs=auxiliary_outputs,
        image=Image.of(space),
    )
    return check_weights(network, "hidden")


def check_weights(network: Network, name: str) -> Network:
    if network.size > MOST_WEIGHTS:
        raise InputError(f"The network would have over {MOST_WEIGHTS:,} weights. Make {name} smaller.")
    return network


def stored_type(space: Space) -> type:
    """The type in which a learner keeps observations."""
    return np.uint8 if space.dtype is np.uint8 else np.float32


def transition_bytes(simulator: Simulator, settings: NetworkSettings) -> int:
    space = input_space(simulator, settings)
    return 2 * space.width * np.dtype(stored_type(space)).itemsize + simulator.actions.mask_width


def check_size(transitions: int, simulator: Simulator, settings: NetworkSettings, names: str) -> None:
    """Each setting has a limit of its own, but memory follows their product with an observation's size."""
    needed = transitions * (transition_bytes(simulator, settings) + 32)  # with its reward, action and place
    if needed > MOST_BYTES_AT_ONCE:
        raise InputError(
            f"{transitions:,} steps of {simulator.name} at once would take {needed / 1e9:,.0f} GB, and the "
            f"limit is {MOST_BYTES_AT_ONCE / 1e9:.0f}. Lower {names}."
        )


def checked_schedule(schedule: Callable[[int], float], budget: int) -> Callable[[int], float]:
    """A user's learning rate. Trying both ends now catches one that expects the share left."""

    def rate(steps: int) -> float:
        value = finite_number(schedule(steps), f"learning_rate({steps})")
        if not 0 <= value <= 1:
            raise InputError(
                f"learning_rate({steps}) gave {value:g}, and a rate is from 0 to 1. Its argument is the "
                "number of steps so far, as in lambda steps: 0.001 * max(0, 1 - steps / 100_000)."
            )
        return value

    for steps in (0, budget):
        rate(steps)
    return rate


class NetworkLearner(Learner, Generic[Parameters]):
    """Python steps the simulator and acts with NumPy, while JAX runs the updates on another core."""

    settings: NetworkSettings
    heads: ActionHeads
    schedule: Callable[[int], float] | None = None  # the user's own learning rate, by the steps so far
    parameters: Parameters  # a named tuple of arrays: all that an update changes
    average: Array  # the Polyak average of the acting network's weights, which plays better than they do

    def __init__(
        self,
        simulator: Simulator,
        settings: NetworkSettings,
        seed: int,
        *,
        centre_rewards: bool = True,
        whole_episodes: bool = False,
    ) -> None:
        super().__init__(simulator, settings.discount, seed)
        if settings.memory and simulator.mdp:
            raise InputError("A model's state hides nothing, so memory cannot help. Leave it out.")
        if settings.memory and isinstance(simulator.encoding, Box) and Image.of(simulator.encoding):
            raise InputError(
                "memory takes no images. Wrap the simulator in FrameStackObservation, or give features= too."
            )
        load_jax()
        check_size(settings.train_every, simulator, settings, "train_every")
        self.rng = random_stream(seed, "network")
        self.memory, self.inputs = memory_for(simulator, settings), input_space(simulator, settings)
        self.scaler = ObservationScaler(self.inputs, settings.scale_observations)
        self.offset = RewardOffset(settings.discount, centre_rewards)
        self.collector = Collector(
            simulator, settings.envs, seed, self.scaler.centred, self.offset, whole_episodes, self.memory
        )
        self.output_moments = Moments(1)  # of the rewards or returns that set the scale of the outputs
        self.losses: list[Tensor] = []

    @property
    def learning_rate(self) -> float:
        return self.schedule(self.steps) if self.schedule else self.settings.learning_rate_at(self.steps)

    def start_from(self, init: Policy | Log, most_steps: int) -> None:
        """Copy a policy's weights if they fit. Otherwise imitate the log, or some episodes of the policy.

        Those episodes count as steps of training, of which they take `most_steps` at most.
        """
        self.warm_started, own = True, self.policy()
        if isinstance(init, NetworkPolicy) and isinstance(own, NetworkPolicy) and own.same_shape(init):
            self.scaler.adopt(init.scaling, ADOPTED_COUNT)
            self.copy_weights(init)
            return
        if isinstance(init, Log):
            episodes = episodes_of_log(init, self.simulator)
        else:
            episodes = episodes_of_policy(init, self.simulator, self.seed, most_steps)
            self.steps += sum(len(each.actions) for each in episodes)
        if episodes:
            self.imitate(as_trajectories(episodes, self.collector, self.heads))

    @abstractmethod
    def copy_weights(self, policy: NetworkPolicy) -> None:
        """From a policy that has the same shape as this learner's own."""

    @abstractmethod
    def imitate(self, demonstrations: Trajectories) -> None:
        """Learn to take the demonstrated actions, each of which is a row of `heads.of_actions`."""

    def centred(self, trajectories: Trajectories) -> Trajectories:
        """With the rewards that the network learns from."""
        return trajectories._replace(reward=(trajectories.reward - self.offset.value).astype(np.float32))

    def metrics(self) -> dict[str, float]:
        done, self.losses = self.losses[:-1], self.losses[-1:]  # the last may still be running
        loss = float(np.concatenate(done[-16:]).mean(dtype=float)) if done else math.nan
        if done and math.isnan(loss):
            raise QroverError(f"Learning diverged by step {self.steps:,}. Try a lower learning_rate.")
        return {**self.collector.rollout.metrics(), "loss": loss}

    def state(self) -> Arrays:
        return {
            **nest("parameters", named_arrays(self.parameters)),
            "average": self.average,
            "observation_moments": self.scaler.state,
            "output_moments": self.output_moments.state,
            "episodes": np.array(self.collector.rollout.episodes),
            "rng": stream_state(self.rng),
            **({"warm_started": np.array(True)} if self.warm_started else {}),
            **self.offset.state(),
            **({} if self.scaler.origin is None else {"origin": self.scaler.origin}),
        }

    def restore(self, state: Arrays) -> None:
        self.parameters = from_named_arrays(self.parameters, unnest("parameters", state))
        self.average, self.output_moments.state = state["average"], state["output_moments"]
        self.scaler.state, self.scaler.origin = state["observation_moments"], state.get("origin")
        self.collector.rollout.episodes = int(state["episodes"])
        restore_stream(self.rng, state["rng"])
        self.warm_started = "warm_started" in state
        self.offset.restore(state)
