"""The settings of bandits. They are apart from the algorithms, whose modules load Numba."""

from dataclasses import dataclass
from typing import Literal, get_args

from qrover.core.errors import InputError
from qrover.core.settings import SeedSettings, Settings, setting

BanditMethod = Literal["thompson", "kl_ucb", "ucb1", "epsilon_greedy", "greedy"]
METHODS: tuple[BanditMethod, ...] = get_args(BanditMethod)
CURVES = ("regret", "best", "reward")  # that a simulation gives for each method


@dataclass(frozen=True, kw_only=True)
class BanditSettings(Settings):
    rewards: Literal["bernoulli", "gaussian"] | None = setting(
        None, "bernoulli for rewards from 0 to 1, gaussian for any (default: gaussian if there is noise)"
    )
    noise: float | None = setting(None, "the standard deviation of Gaussian rewards", above=0)
    epsilon: float = setting(0.1, "epsilon_greedy's chance of a random arm", at_least=0, at_most=1)
    initial_value: float | None = setting(
        None,
        "what the greedy methods take an untried arm to be worth (default: they try it first; testbed: 0)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise and self.rewards == "bernoulli":
            raise InputError("noise is for gaussian rewards, not bernoulli. Leave one of them out.")

    @property
    def gaussian(self) -> bool:
        return self.rewards == "gaussian" or self.noise is not None


@dataclass(frozen=True, kw_only=True)
class LiveBanditSettings(BanditSettings):
    method: BanditMethod = setting("thompson", "how to choose")  # noqa: RUF009 (it makes a field)
    seed: int | None = setting(None, "fixes the choices (default: they differ each time)", at_least=0)


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(BanditSettings, SeedSettings):
    method: tuple[BanditMethod, ...] = setting(METHODS, "the methods to compare")
    testbed: int | None = setting(
        None,
        "instead of arms: this many Gaussian ones, with means drawn anew for each run",
        at_least=2,
        at_most=10**5,
    )
    pulls: int = setting(1_000, "in each run", at_least=1, at_most=10**10)
    runs: int = setting(1_000, "independent runs of each method", at_least=1, at_most=10**7)
    confidence: float = setting(0.95, "of the intervals", above=0, below=1)
