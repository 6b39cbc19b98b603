"""The settings of `train` that hold for every method."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting
from qrover.envs.settings import SimulatorSettings


@dataclass(frozen=True, kw_only=True)
class StoppingSettings(Settings):
    """A resumed run may change these."""

    steps: int | None = setting(None, "train for exactly this many steps, target met or not", at_least=1)
    target: float | None = setting(
        None, "stop once the mean return is shown to reach this (default: the simulator's threshold)"
    )
    max_steps: int | None = setting(
        None, "without steps, give up on the target after this many (default: by method)", at_least=1
    )
    stop_at: int | None = setting(
        None, "stop at this step, as a run that was cut short did; the schedules stay as they are", at_least=1
    )
    keep_step: int | None = setting(None, "keep the policy of this step, in place of the best", at_least=0)
    time_limit: float | None = setting(
        None, "stop training after this many seconds; scoring takes up to a quarter more", above=0
    )
    episodes: int | None = setting(
        None,
        "fresh episodes in the final score (default: 100, and more where they are short)",
        at_least=2,
        at_most=10**9,
    )
    checkpoint_seconds: float = setting(2.0, "the least time between checkpoints", above=0)
    film: bool = setting(True, "put a film of the agent in the report, where the simulator can draw")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(StoppingSettings, SimulatorSettings):
    select: str | None = setting(
        None,
        "choose the policy by this number or flag in info, and apply target to it; -NAME for the lowest",
    )
