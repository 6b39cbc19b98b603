"""The settings of the deep learners."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from qrover.core.errors import InputError
from qrover.core.settings import Settings, setting

TEXTBOOK: dict[str, Any] = {
    "discount": 0.985,
    "hidden": (64, 64),
    "learning_rate": 0.001,
    "batch_size": 64,
    "buffer_size": 100_000,
    "tau": 0.01,
    "n_step": 1,
    "envs": 1,
    "train_every": 4,
    "updates": 1,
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
    "overlap": False,
    "use_target_policy": False,
}


@dataclass(frozen=True, kw_only=True)
class DQNSettings(Settings):
    preset: Literal["tuned", "textbook"] = setting("tuned", "the recipe that the other settings adjust")
    discount: float = setting(
        0.99, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    learning_rate: float = setting(0.0025, "the size of each learning step", above=0, at_most=1)
    hidden: tuple[int, ...] = setting((64, 64), "the width of each hidden layer", at_least=1, at_most=8192)
    envs: int = setting(8, "copies of the simulator to step in turn", at_least=1, at_most=4096)
    batch_size: int = setting(64, "transitions in each update", at_least=1, at_most=65_536)
    buffer_size: int = setting(200_000, "transitions kept for replay", at_least=1, at_most=10**9)
    warmup_steps: int = setting(1_000, "steps before the first update", at_least=0)
    train_every: int = setting(128, "steps between bursts of updates", at_least=1, at_most=10**6)
    updates: int = setting(64, "updates in each burst", at_least=1, at_most=10_000)
    tau: float = setting(0.04, "how far the target network follows each update", above=0, at_most=1)
    n_step: int = setting(
        6, "the most rewards that a target adds up before it bootstraps", at_least=1, at_most=1000
    )
    epsilon: float = setting(1.0, "the chance of a random action, at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.06, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(8_000, "steps over which epsilon falls in a straight line", at_least=1)
    epsilon_episode_rate: float | None = setting(
        None, "instead, let epsilon fall as exp(-this × episodes)", above=0
    )
    weight_decay: float = setting(0.05, "pulls the weights towards 0, as in AdamW", at_least=0, at_most=1)
    double: bool = setting(True, "choose the next action with one network and value it with the other")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    layer_norm: bool = setting(True, "normalise each hidden layer")
    noise_weighting: bool = setting(True, "weigh each error by how exact its target is expected to be")
    scale_observations: bool = setting(True, "standardise observations by their running statistics")
    scale_rewards: bool = setting(True, "learn values in units of the rewards' own size")
    overlap: bool = setting(True, "step the simulator while the last burst of updates is still running")
    use_target_policy: bool = setting(
        True, "the policy is the target network, a steadier average of the other"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.batch_size:
            raise InputError(f"buffer_size must hold a batch: raise it to {self.batch_size:,} or more.")
        if self.epsilon < self.epsilon_end:
            object.__setattr__(self, "epsilon_end", self.epsilon)  # it never rises

    @classmethod
    def of(cls, keywords: Mapping[str, Any], owner: str) -> Self:
        return super().of((TEXTBOOK if keywords.get("preset") == "textbook" else {}) | dict(keywords), owner)
