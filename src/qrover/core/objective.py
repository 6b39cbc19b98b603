"""What is optimised: the discount factor γ, and whether the rewards are costs.

Every algorithm maximises. Costs are negated where they come in, and again where figures go out.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from qrover.core.errors import InputError
from qrover.core.settings import setting

if TYPE_CHECKING:
    from qrover.core.arrays import Floats

Amount = TypeVar("Amount", float, "Floats")

SIMULATOR_DISCOUNT = 0.99


def signed(values: Amount, cost: bool) -> Amount:
    """Costs as rewards, or rewards as costs. A cost of 0 does not become -0."""
    return 0.0 - values if cost else values


def discount_setting(default: float | None = None, note: str = "") -> Any:
    """The field `discount` of a settings class. `note` says what holds where it has no default."""
    meaning = "the discount factor γ: what a reward is worth for each step that it is away"
    return setting(default, f"{meaning} ({note})" if note else meaning, at_least=0, at_most=1)


def missing_discount(what: str, instead: str = "") -> InputError:
    """`what` is "model" or "log". `instead` names anything else that could be given."""
    return InputError(
        f"A {what} has no default discount, as it changes the answer. "
        f"Give a discount, such as --discount 0.95 (discount=0.95){instead and f', or {instead}'}."
    )


def criterion_text(settings: Mapping[str, Any], timed: bool = False) -> str:
    """The `discount`, `horizon` and `average` in words. A `timed` model has steps of unequal length."""
    if settings.get("average"):
        return f"{'for each unit of time' if timed else 'a step'} in the long run"
    over = f" over {settings['horizon']:,} steps" if settings.get("horizon") else ""
    return f"at discount {settings['discount']:.12g}{over}" + " for each unit of time" * timed
