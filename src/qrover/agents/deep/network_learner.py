"""What the learners that train networks share: their settings, scaling, collection and checkpoints."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Generic, TypeVar

import numpy as np

from qrover.agents.deep.collector import Collector, Trajectories
from qrover.agents.deep.optimisation import from_named_arrays, load_jax, named_arrays
from qrover.agents.deep.scaling import Moments, ObservationScaler
from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.core.errors import InputError, QroverError
from qrover.core.objective import SIMULATOR_DISCOUNT, discount_setting
from qrover.core.seeds import random_stream, restore_stream, stream_state
from qrover.core.settings import Settings, setting
from qrover.envs.simulator import Simulator
from qrover.policies.network import Image, Network
from qrover.policies.spaces import Space
from qrover.rl import Tensor
from qrover.training.learner import Learner

MOST_WEIGHTS = 200_000_000
MOST_BYTES_AT_ONCE = 4 * 10**9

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hidden) > 32:
            raise InputError("hidden takes at most 32 layers.")

    def learning_rate_at(self, steps: Tensor) -> Tensor:
        return self.learning_rate / (1 + steps / (self.learning_rate_steps or math.inf))

    def polyak_average(self, average: Tensor, weights: Tensor, steps: Tensor, xp: ModuleType = np) -> Tensor:
        """The running average after `steps` of learning. Early on it is shorter, so as not to lag behind."""
        if not self.average_steps:
            return weights
        window = xp.minimum(self.average_steps, steps / 10)
        share = (self.train_every / xp.maximum(window, self.train_every)).astype(np.float32)
        return (1 - share) * average + share * weights


def network_for(
    simulator: Simulator,
    settings: NetworkSettings,
    outputs: int,
    auxiliary_outputs: int = 0,
    dueling: bool = False,
) -> Network:
    space = simulator.observations
    network = Network(
        space.width,
        settings.hidden,
        outputs,
        layer_norm=settings.layer_norm,
        dueling=dueling,
        side_outputs=auxiliary_outputs,
        image=Image.of(space),
    )
    if network.size > MOST_WEIGHTS:
        raise InputError(f"The network would have over {MOST_WEIGHTS:,} weights. Make hidden smaller.")
    return network


def stored_type(space: Space) -> type:
    """The type in which a learner keeps observations."""
    return np.uint8 if space.dtype is np.uint8 else np.float32


def transition_bytes(simulator: Simulator) -> int:
    space = simulator.observations
    return 2 * space.width * np.dtype(stored_type(space)).itemsize + simulator.actions.count


def check_memory(transitions: int, simulator: Simulator, settings: str) -> None:
    """Each setting has a limit of its own, but memory follows their product with an observation's size."""
    needed = transitions * (transition_bytes(simulator) + 32)  # with its reward, action and place
    if needed > MOST_BYTES_AT_ONCE:
        raise InputError(
            f"{transitions:,} steps of {simulator.name} at once would take {needed / 1e9:,.0f} GB, and the "
            f"limit is {MOST_BYTES_AT_ONCE / 1e9:.0f}. Lower {settings}."
        )


class NetworkLearner(Learner, Generic[Parameters]):
    """Python steps the simulator and acts with NumPy, while JAX runs the updates on another core."""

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
        load_jax()
        check_memory(settings.train_every, simulator, "train_every")
        self.rng = random_stream(seed, "network")
        self.scaler = ObservationScaler(simulator.observations, settings.scale_observations)
        self.offset = RewardOffset(settings.discount, centre_rewards)
        self.collector = Collector(
            simulator, settings.envs, seed, self.scaler.centred, self.offset, whole_episodes
        )
        self.output_moments = Moments(1)  # of the rewards or returns that set the scale of the outputs
        self.losses: list[Tensor] = []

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
            **self.offset.state(),
            **({} if self.scaler.origin is None else {"origin": self.scaler.origin}),
        }

    def restore(self, state: Arrays) -> None:
        self.parameters = from_named_arrays(self.parameters, unnest("parameters", state))
        self.average, self.output_moments.state = state["average"], state["output_moments"]
        self.scaler.state, self.scaler.origin = state["observation_moments"], state.get("origin")
        self.collector.rollout.episodes = int(state["episodes"])
        restore_stream(self.rng, state["rng"])
        self.offset.restore(state)
