"""The settings of the tabular methods. They are apart from the algorithms, whose modules load Numba."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from qrover.core.errors import InputError
from qrover.core.objective import SIMULATOR_DISCOUNT, discount_setting, missing_discount
from qrover.core.settings import SeedSettings, Settings, setting

DEFAULT_POWER = 0.75
LONGEST_HORIZON = 100.0  # stands in for 1 / (1 - γ) at discount 1
_METHOD_OF = {
    "first_visit": "direct",
    **dict.fromkeys(["learning_rate", "learning_rate_power", "trace_decay", "trace"], "td"),
}
_EXPLORATION_OF = {
    **dict.fromkeys(["epsilon", "epsilon_end", "epsilon_steps", "epsilon_decay"], "epsilon"),
    "temperature": "softmax",
    "bonus": "bonus",
}


class RateSchedule(NamedTuple):
    """The learning rate of an entry's n-th update: α = first × (delay / (delay + n − 1)) ^ power."""

    first: float = 1.0
    power: float = 0.0
    delay: float = 1.0
    averaged: bool = False  # whether the estimate is the iterate average, which has far less noise


def rate_schedule(learning_rate: float | None, power: float | None, discount: float) -> RateSchedule:
    """`learning_rate / n ** power`: alone, a rate is fixed, and a power of 1 gives the running mean.

    With neither, the rate stays high for as many updates as values need to propagate, and is averaged.
    """
    if learning_rate is None and power is None:
        horizon = LONGEST_HORIZON if discount == 1 else 1 / (1 - discount)
        return RateSchedule(power=DEFAULT_POWER, delay=horizon, averaged=True)
    return RateSchedule(first=float(learning_rate or 1), power=float(power or 0))


@dataclass(frozen=True, kw_only=True)
class TableDiscountSettings(Settings):
    discount: float | None = discount_setting(note="default: 0.99; a model has none")

    def discount_for(self, model: bool) -> float:
        if self.discount is None and model:
            raise missing_discount("model")
        return SIMULATOR_DISCOUNT if self.discount is None else self.discount


@dataclass(frozen=True, kw_only=True)
class LearningRateSettings(TableDiscountSettings):
    learning_rate: float | None = setting(
        None, "α, the size of each learning step (default: a falling rate, averaged)", above=0, at_most=1
    )
    learning_rate_power: float | None = setting(
        None, "divide the rate by this power of the visit count: 1 gives 1/n", at_least=0, at_most=1
    )

    def rate(self, discount: float) -> RateSchedule:
        return rate_schedule(self.learning_rate, self.learning_rate_power, discount)


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(LearningRateSettings):
    method: Literal["direct", "td", "model"] = setting(
        "model", "how values are estimated: Monte Carlo (direct), temporal differences, or a counted model"
    )
    first_visit: bool = setting(False, "direct: count only the first visit to a state in each episode")
    trace_decay: float = setting(0.0, "td: the λ of TD(λ)", at_least=0, at_most=1)
    trace: bool = setting(False, "td: keep each transition's target and error")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.changed():
            if (needed := _METHOD_OF.get(name, self.method)) != self.method:
                raise InputError(f"{name} is for method={needed!r}, not {self.method!r}.")


@dataclass(frozen=True, kw_only=True)
class SimulatedPredictionSettings(PredictionSettings, SeedSettings):
    episodes: int | None = setting(
        None, "episodes to play (default: those of 2,000,000 sampled steps, or 200,000 others)", at_least=1
    )
    max_episode_steps: int | None = setting(
        None,
        "cut episodes at this length (default: the simulator's limit, or 10,000)",
        at_least=1,
        at_most=10**8,
    )


@dataclass(frozen=True, kw_only=True)
class ExploreAndPlanSettings(TableDiscountSettings):
    """Explore by novelty, count what follows, and solve the counted model."""

    method: ClassVar[str] = "explore_and_plan"


@dataclass(frozen=True, kw_only=True)
class ModelBasedSettings(TableDiscountSettings):
    """Act on the counted model, with optimism where the counts are thin."""

    method: ClassVar[str] = "model_based"
    optimism: float = setting(1.0, "scales the exploration bonus of little-tried actions", at_least=0)


@dataclass(frozen=True, kw_only=True)
class QLearningSettings(LearningRateSettings):
    method: ClassVar[str] = "q_learning"
    exploration: Literal["novelty", "epsilon", "softmax", "bonus"] | None = setting(
        None, "how to explore (default: the one whose settings are given; else novelty, or epsilon for SARSA)"
    )
    epsilon: float | None = setting(
        None, "the chance of a random action (default: 0.1, or 1 if it falls)", at_least=0, at_most=1
    )
    epsilon_end: float | None = setting(
        None, "what epsilon falls to (default: it stays, or 0.1 if it falls)", at_least=0, at_most=1
    )
    epsilon_steps: int | None = setting(
        None, "steps over which epsilon falls (default: half of steps, or 100,000)", at_least=1
    )
    epsilon_decay: Literal["linear", "exponential"] | None = setting(
        None, "how epsilon falls (default: linear); exponential gets 99% of the way in epsilon_steps"
    )
    temperature: float | None = setting(None, "of softmax exploration, in units of value", above=0)
    bonus: float | None = setting(
        None, "choose by Q + this / sqrt(visits), in units of value, and untried actions first", at_least=0
    )
    initial_value: float = setting(0.0, "of every entry in the table")

    def __post_init__(self) -> None:
        super().__post_init__()
        used = self.strategy
        for name, needed in _EXPLORATION_OF.items():
            if getattr(self, name) is not None and needed != used:
                raise InputError(f"{name} is for {needed} exploration, not {used}. Leave one of them out.")
            if getattr(self, name) is None and needed == used != "epsilon":
                raise InputError(
                    f"{used} exploration needs {name}, as it depends on the size of the rewards."
                )
        start, end = self.epsilon_range
        if end > start:
            raise InputError(f"epsilon_end must be at most epsilon, which is {self.epsilon}.")

    @property
    def strategy(self) -> str:
        """The exploration in force."""
        implied = (strategy for name, strategy in _EXPLORATION_OF.items() if getattr(self, name) is not None)
        return self.exploration or next(implied, "epsilon" if "sarsa" in self.method else "novelty")

    @property
    def epsilon_range(self) -> tuple[float, float]:
        """Where ε starts and ends."""
        falls = (self.epsilon_end, self.epsilon_steps, self.epsilon_decay) != (None, None, None)
        start = (1.0 if falls else 0.1) if self.epsilon is None else self.epsilon
        return start, (min(0.1, start) if falls else start) if self.epsilon_end is None else self.epsilon_end


class SarsaSettings(QLearningSettings):
    method = "sarsa"


class ExpectedSarsaSettings(QLearningSettings):
    method = "expected_sarsa"


class DoubleQSettings(QLearningSettings):
    method = "double_q"


@dataclass(frozen=True, kw_only=True)
class DynaSettings(QLearningSettings):
    method: ClassVar[str] = "dyna"
    planning_steps: int = setting(
        10, "remembered transitions replayed after each step", at_least=0, at_most=10**4
    )


TableSettings = ExploreAndPlanSettings | ModelBasedSettings | QLearningSettings
TABLE_METHODS: dict[str, type[TableSettings]] = {
    each.method: each
    for each in (
        ExploreAndPlanSettings,
        QLearningSettings,
        SarsaSettings,
        ExpectedSarsaSettings,
        DoubleQSettings,
        DynaSettings,
        ModelBasedSettings,
    )
}
