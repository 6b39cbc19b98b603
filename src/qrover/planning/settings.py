"""The settings of `solve`. Importing them loads no compiler."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from qrover.core.errors import InputError
from qrover.core.objective import discount_setting, missing_discount
from qrover.core.settings import Settings, setting

MAX_SWEEPS = 1_000_000

Method = Literal["auto", "value_iteration", "q_iteration", "policy_iteration", "modified_policy_iteration"]
Device = Literal["cpu", "cuda"]


class SolverKeywords(TypedDict, total=False):
    """The fields of `SolveSettings`, as keywords for a type checker, apart from `discount` and `method`."""

    horizon: int | None
    average: bool
    tolerance: float | None
    max_sweeps: int
    evaluation_sweeps: int
    device: Device


@dataclass(frozen=True, kw_only=True)
class SolveSettings(Settings):
    discount: float | None = discount_setting(note="1 for no discount")
    horizon: int | None = setting(None, "count only this many steps (a finite horizon)", at_least=1)
    average: bool = setting(
        False, "seek the best long-run average for each step (the gain), in place of a total"
    )
    method: Method = setting("auto", "the fastest way for this model, or a textbook one")  # noqa: RUF009
    tolerance: float | None = setting(
        None, "the largest error in any value (default: 1e-6, or less where the amounts are small)", above=0
    )
    max_sweeps: int = setting(MAX_SWEEPS, "give up after this many sweeps", at_least=1)
    evaluation_sweeps: int = setting(20, "sweeps for each policy in modified_policy_iteration", at_least=0)
    device: Device = setting("cpu", "where the sweeps run")  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average and (self.discount not in (None, 1) or self.horizon is not None):
            raise InputError("average takes neither a discount nor a horizon. Give one criterion.")
        if self.discount is None and not self.average:
            average = "" if self.horizon else ", or ask for the long-run average"
            raise missing_discount("model", f"1 for none{average}")

    @property
    def criterion(self) -> str:
        if self.average:
            return "average"
        return "horizon" if self.horizon else "undiscounted" if self.discount == 1 else "discounted"
