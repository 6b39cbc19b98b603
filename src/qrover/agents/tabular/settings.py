"""The settings of the methods that learn tables."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from qrover.agents.tabular.rates import Rate, rate_of
from qrover.core.errors import InputError
from qrover.core.settings import Settings, setting

SIMULATOR_DISCOUNT = 0.99
_METHOD_OF = {
    "first_visit": "direct",
    **dict.fromkeys(["learning_rate", "learning_rate_power", "trace_decay", "trace"], "td"),
}
_EXPLORATION_OF = {
    **dict.fromkeys(["epsilon", "epsilon_end", "epsilon_steps", "epsilon_decay"], "epsilon"),
    "temperature": "softmax",
    "bonus": "bonus",
}


@dataclass(frozen=True, kw_only=True)
class Discounting(Settings):
    discount: float | None = setting(
        None,
        "what a reward is worth for each step that it is away (default: 0.99; a model has none)",
        at_least=0,
        at_most=1,
    )

    def discount_for(self, model: bool) -> float:
        if self.discount is None and model:
            raise InputError(
                "A model has no default discount, as it changes the answer. "
                "Give one, such as --discount 0.95 (discount=0.95)."
            )
        return SIMULATOR_DISCOUNT if self.discount is None else self.discount


@dataclass(frozen=True, kw_only=True)
class Rates(Discounting):
    learning_rate: float | None = setting(
        None, "the size of each learning step (default: a falling rate, averaged)", above=0, at_most=1
    )
    learning_rate_power: float | None = setting(
        None, "divide the rate by this power of the visit count: 1 gives 1/n", at_least=0, at_most=1
    )

    def rate(self, discount: float) -> Rate:
        return rate_of(self.learning_rate, self.learning_rate_power, discount)


@dataclass(frozen=True, kw_only=True)
class Prediction(Rates):
    method: Literal["direct", "td", "model"] = setting("model", "how values are estimated")
    first_visit: bool = setting(False, "direct: count only the first visit to a state in each episode")
    trace_decay: float = setting(0.0, "td: the λ of TD(λ)", at_least=0, at_most=1)
    trace: bool = setting(False, "td: keep each transition's target and error")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.changed():
            if (needed := _METHOD_OF.get(name, self.method)) != self.method:
                raise InputError(f"{name} is for method={needed!r}, not {self.method!r}.")


@dataclass(frozen=True, kw_only=True)
class ExploreAndPlan(Discounting):
    """Explore by novelty, count what follows, and solve the counted model."""

    method: ClassVar[str] = "explore_and_plan"


@dataclass(frozen=True, kw_only=True)
class ModelBased(Discounting):
    """Act on the counted model, hoping for the best where the counts are thin."""

    method: ClassVar[str] = "model_based"
    optimism: float = setting(1.0, "how much is hoped of actions that are little tried", at_least=0)


@dataclass(frozen=True, kw_only=True)
class QLearning(Rates):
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
        way = self.way
        for name, needed in _EXPLORATION_OF.items():
            if getattr(self, name) is not None and needed != way:
                raise InputError(f"{name} is for {needed} exploration, not {way}. Leave one of them out.")
            if getattr(self, name) is None and needed == way != "epsilon":
                raise InputError(f"{way} exploration needs {name}, as it depends on the size of the rewards.")
        if self.epsilon_range[1] > self.epsilon_range[0]:
            raise InputError(f"epsilon_end must be at most epsilon, which is {self.epsilon}.")

    @property
    def way(self) -> str:
        """The exploration in force."""
        given = (way for name, way in _EXPLORATION_OF.items() if getattr(self, name) is not None)
        return self.exploration or next(given, "epsilon" if "sarsa" in self.method else "novelty")

    @property
    def epsilon_range(self) -> tuple[float, float]:
        falls = (self.epsilon_end, self.epsilon_steps, self.epsilon_decay) != (None, None, None)
        first = (1.0 if falls else 0.1) if self.epsilon is None else self.epsilon
        return first, (min(0.1, first) if falls else first) if self.epsilon_end is None else self.epsilon_end


class Sarsa(QLearning):
    method = "sarsa"


class ExpectedSarsa(QLearning):
    method = "expected_sarsa"


class DoubleQ(QLearning):
    method = "double_q"


@dataclass(frozen=True, kw_only=True)
class Dyna(QLearning):
    method: ClassVar[str] = "dyna"
    planning_steps: int = setting(
        10, "remembered transitions replayed after each step", at_least=0, at_most=10**4
    )


TableSettings = ExploreAndPlan | ModelBased | QLearning
TABLE_METHODS: dict[str, type[TableSettings]] = {
    each.method: each for each in (ExploreAndPlan, QLearning, Sarsa, ExpectedSarsa, DoubleQ, Dyna, ModelBased)
}
