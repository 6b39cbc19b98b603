"""The settings of the methods that learn tables."""

from dataclasses import dataclass
from typing import Literal

from qrover.core.settings import Settings, setting
from qrover.tabular.rates import Rate, rate_of


@dataclass(frozen=True, kw_only=True)
class Discounting(Settings):
    discount: float | None = setting(
        None,
        "what a reward is worth for each step that it is away (default: 0.99; a model has none)",
        at_least=0,
        at_most=1,
    )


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
