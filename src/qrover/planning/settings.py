"""The settings of `solve`."""

from dataclasses import dataclass
from typing import Literal

from qrover.core.errors import InputError
from qrover.core.settings import Settings, setting

MAX_SWEEPS = 1_000_000

Method = Literal["auto", "value_iteration", "q_iteration", "policy_iteration", "modified_policy_iteration"]


@dataclass(frozen=True, kw_only=True)
class SolveSettings(Settings):
    discount: float | None = setting(
        None, "what a reward is worth for each step that it is away; 1 for no discount", at_least=0, at_most=1
    )
    horizon: int | None = setting(None, "count only this many steps", at_least=1)
    average: bool = setting(False, "seek the best long-run average for each step, in place of a total")
    method: Method = setting("auto", "the fastest way for this model, or a textbook one")  # noqa: RUF009
    tolerance: float | None = setting(
        None, "the largest error in any value (default: 1e-6, or less where the amounts are small)", above=0
    )
    max_sweeps: int = setting(MAX_SWEEPS, "give up after this many sweeps", at_least=1)
    evaluation_sweeps: int = setting(20, "sweeps for each policy in modified_policy_iteration", at_least=0)
    device: Literal["cpu", "cuda"] = setting("cpu", "where the sweeps run")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average and (self.discount not in (None, 1) or self.horizon is not None):
            raise InputError("average takes neither a discount nor a horizon. Give one criterion.")
        if self.discount is None and not self.average:
            other = "" if self.horizon else " Or ask for the long-run average."
            raise InputError(f"give a discount, such as 0.95, or 1 for none. It changes the answer.{other}")

    @property
    def criterion(self) -> str:
        if self.average:
            return "average"
        return "horizon" if self.horizon else "undiscounted" if self.discount == 1 else "discounted"
