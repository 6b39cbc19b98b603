"""What the network learners share."""

import math
from typing import Any

import jax
import numpy as np

from qrover.agents.deep.scaling import Moments, ObservationScaler
from qrover.agents.deep.settings import NetworkSettings
from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.concurrency import refuse_if_forked
from qrover.core.errors import InputError, QroverError
from qrover.core.seeds import random_stream, restore_stream, stream_state
from qrover.envs.offset import RewardOffset
from qrover.envs.rollout import Collector, Rollout
from qrover.envs.simulator import Simulator
from qrover.policies.images import Image
from qrover.policies.network import Network
from qrover.policies.spaces import Space
from qrover.training.learner import Learner

MOST_WEIGHTS = 200_000_000
MOST_BYTES_AT_ONCE = 4 * 10**9


def network_for(simulator: Simulator, settings: NetworkSettings, outputs: int, **head: Any) -> Network:
    refuse_if_forked("jax")
    space = simulator.observations
    network = Network(
        space.width, settings.hidden, outputs, settings.layer_norm, image=Image.of(space), **head
    )
    if network.size > MOST_WEIGHTS:
        raise InputError(f"The network would have over {MOST_WEIGHTS:,} weights. Make hidden smaller.")
    return network


def kept_type(space: Space) -> type:
    return np.uint8 if space.dtype is np.uint8 else np.float32


def transition_bytes(simulator: Simulator) -> int:
    space = simulator.observations
    return 2 * space.width * np.dtype(kept_type(space)).itemsize + simulator.actions.count


def check_memory(transitions: int, simulator: Simulator, settings: str) -> None:
    """Each setting has a limit of its own, but memory follows their product with an observation's size."""
    needed = transitions * (transition_bytes(simulator) + 32)  # with its reward, action and place
    if needed > MOST_BYTES_AT_ONCE:
        raise InputError(
            f"{transitions:,} steps of {simulator.name} at once would take {needed / 1e9:,.0f} GB, and the "
            f"limit is {MOST_BYTES_AT_ONCE / 1e9:.0f}. Lower {settings}."
        )


def arrays_of(tree: Any) -> Arrays:
    return {str(place): np.asarray(leaf) for place, leaf in enumerate(jax.tree.leaves(tree))}


def restored(like: Any, arrays: Arrays) -> Any:
    leaves, structure = jax.tree.flatten(like)
    saved = [arrays[str(place)] for place in range(len(arrays))]
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in saved]:
        raise InputError("the simulator's observations or actions have changed since the run began")
    return jax.tree.unflatten(structure, saved)


class NetworkLearner(Learner):
    weights: Any  # a tree of arrays: all that an update changes
    average: Any  # of the acting network over time. Its noise helps it explore, but the average plays better

    def __init__(self, simulator: Simulator, settings: NetworkSettings, seed: int) -> None:
        self.simulator, self.discount = simulator, settings.discount
        check_memory(settings.train_every, simulator, "train_every")
        self.rng = random_stream(seed, "network")
        self.inputs = ObservationScaler(simulator.observations, settings.scale_observations)
        self.offset = RewardOffset(settings.discount, getattr(settings, "scale_rewards", True))
        self.collector = Collector(simulator, settings.envs, seed, self.inputs.centred, self.offset)
        self.outputs = Moments(1)
        self.losses: list[jax.Array] = []

    def centred(self, rollout: Rollout) -> Rollout:
        """With the rewards that the network learns from."""
        return rollout._replace(reward=(rollout.reward - self.offset.value).astype(np.float32))

    def figures(self) -> dict[str, float]:
        done, self.losses = self.losses[:-1], self.losses[-1:]  # the last may still be running
        loss = float(np.concatenate(done[-16:]).mean(dtype=float)) if done else math.nan
        if done and math.isnan(loss):
            raise QroverError(f"Learning diverged by step {self.steps:,}. Try a lower learning_rate.")
        return {**self.collector.figures(), "loss": loss}

    def state(self) -> Arrays:
        return {
            **nest("weights", arrays_of(self.weights)),
            "average": self.average,
            "inputs": self.inputs.state,
            "outputs": self.outputs.state,
            "episodes": np.array(self.collector.episodes),
            "rng": stream_state(self.rng),
            **self.offset.state(),
            **({} if self.inputs.origin is None else {"origin": self.inputs.origin}),
        }

    def restore(self, state: Arrays) -> None:
        self.weights = restored(self.weights, unnest("weights", state))
        self.average, self.inputs.state, self.outputs.state = (
            state["average"],
            state["inputs"],
            state["outputs"],
        )
        self.collector.episodes = int(state["episodes"])
        restore_stream(self.rng, state["rng"])
        self.offset.restore(state)
        if self.simulator.observations.dtype is np.float64 and self.inputs.count:
            self.inputs.origin = state.get("origin", np.zeros(self.simulator.observations.width))
