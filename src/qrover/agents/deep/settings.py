"""The settings of the deep learners."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from qrover.core.errors import InputError
from qrover.core.settings import Settings, setting, with_default

PRESETS: dict[str, dict[str, Any]] = {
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
# For PPO. A small change of force shows its effect late, so advantages need longer stretches of experience.
CONTINUOUS = {"train_every": 1024, "epochs": 10, "gae_lambda": 0.98}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    discount: float = setting(
        0.99, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    learning_rate: float = setting(0.0035, "the size of each learning step, at first", above=0, at_most=1)
    learning_rate_steps: int = setting(
        50_000,
        "the rate is a half after this many steps, a third after twice as many; 0 holds it",
        at_least=0,
    )
    hidden: tuple[int, ...] = setting((64, 64), "the width of each hidden layer", at_least=1, at_most=8192)
    layer_norm: bool = setting(True, "normalise each hidden layer by its root mean square")
    scale_observations: bool = setting(True, "standardise observations by their running statistics")
    envs: int = setting(8, "copies of the simulator to step in turn", at_least=1, at_most=4096)
    train_every: int = setting(128, "steps between bursts of updates", at_least=1, at_most=10**6)
    average_steps: int = setting(
        2_000, "the policy averages the network's weights over about this many steps", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hidden) > 32:
            raise InputError("hidden takes at most 32 layers.")

    def learning_rate_at(self, steps: Any) -> Any:
        return self.learning_rate / (1 + steps / (self.learning_rate_steps or math.inf))

    def averaged(self, average: Any, weights: Any, steps: Any, xp: Any = np) -> Any:
        """The running average after `steps` of learning. Early on it is shorter, so as not to lag behind."""
        if not self.average_steps:
            return weights
        window = xp.minimum(self.average_steps, steps / 10)
        share = (self.train_every / xp.maximum(window, self.train_every)).astype(np.float32)
        return (1 - share) * average + share * weights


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
    updates: int = setting(64, "updates in each burst", at_least=1, at_most=10_000)
    tau: float = setting(0.05, "how far the target network follows each update", above=0, at_most=1)
    n_step: int = setting(
        6, "the most rewards that a target adds up before it bootstraps", at_least=1, at_most=1000
    )
    epsilon: float = setting(1.0, "the chance of a random action, at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.06, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(6_000, "steps over which epsilon falls in a straight line", at_least=1)
    epsilon_episode_rate: float | None = setting(
        None, "instead, let epsilon fall as exp(-this × episodes)", above=0
    )
    weight_decay: float = setting(0.05, "pulls the weights towards 0, as in AdamW", at_least=0, at_most=1)
    double: bool = setting(True, "choose the next action with one network and value it with the other")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    noise_weighting: bool = setting(True, "weigh each error by how exact its target is expected to be")
    scale_rewards: bool = setting(True, "learn values in units of the rewards' own size")
    overlap: bool = setting(True, "step the simulator while the last burst of updates is still running")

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

    def epsilon_at(self, steps: Any, episodes: Any, xp: Any = np) -> Any:
        if self.epsilon_episode_rate:
            left = xp.exp(-self.epsilon_episode_rate * episodes)
        else:
            left = xp.maximum(0.0, 1 - steps / self.epsilon_steps)
        return self.epsilon_end + (self.epsilon - self.epsilon_end) * left

    @classmethod
    def of(cls, keywords: Mapping[str, Any], owner: str) -> Self:
        return super().of(PRESETS.get(str(keywords.get("preset")), {}) | dict(keywords), owner)


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(NetworkSettings):
    entropy: float = setting(0.01, "a bonus that keeps the policy exploring", at_least=0)
    action_noise: float = setting(0.5, "the spread of continuous actions at first, in half-ranges", above=0)
    noise_by_state: bool = setting(True, "learn that spread for each state, and not one for all")
    stochastic: bool = setting(False, "the trained policy draws discrete actions, not always the likeliest")


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PolicyGradientSettings):
    discount: float = with_default(NetworkSettings, "discount", 0.995)
    learning_rate_steps: int = with_default(NetworkSettings, "learning_rate_steps", 60_000)
    average_steps: int = with_default(NetworkSettings, "average_steps", 10_000)
    learning_rate: float = with_default(NetworkSettings, "learning_rate", 0.0013)
    envs: int = with_default(NetworkSettings, "envs", 16)
    train_every: int = with_default(NetworkSettings, "train_every", 512)
    batch_size: int = with_default(DQNSettings, "batch_size", 128)
    epochs: int = setting(
        6, "passes over each batch of experience; 10 for continuous actions", at_least=1, at_most=1000
    )
    clip: float = setting(0.25, "how far an update may move an action's probability", above=0)
    gae_lambda: float = setting(
        0.96,
        "advantages trust rewards at 1, and the critic at 0; 0.98 for continuous actions",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs * self.train_every > 10**8:  # every pass is shuffled in advance
            raise InputError("epochs × train_every must be at most 100,000,000. Lower one of them.")


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(PolicyGradientSettings):
    learning_rate: float = with_default(NetworkSettings, "learning_rate", 0.004)
    train_every: int = with_default(NetworkSettings, "train_every", 64)
    # With nothing to clip its steps, it learns less surely when each state has its own spread.
    noise_by_state: bool = with_default(PolicyGradientSettings, "noise_by_state", False)
