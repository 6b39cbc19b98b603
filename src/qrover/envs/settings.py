"""The settings that change a simulator, in training and in evaluation alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from qrover.core.errors import InputError
from qrover.core.objective import discount_setting
from qrover.core.settings import Settings, setting

MOST_WORKERS = 4096

EPISODE_CAP = 10_000  # steps, for a simulator that declares no time limit


@dataclass(frozen=True, kw_only=True)
class SimulatorSettings(Settings):
    seed: int = setting(0, "fixes the result on one machine", at_least=0)
    max_episode_steps: int | None = setting(
        None,
        "cut episodes at this length (default: the simulator's limit, or 10,000)",
        at_least=1,
        at_most=10**9,
    )
    sensor_noise: float = setting(0.0, "the spread of Gaussian noise on each measurement", at_least=0)
    action_delay: int = setting(0, "steps before an action takes effect", at_least=0)

    def varying(self, vary: Mapping[str, object] | None) -> dict[str, object]:
        """`vary`, with these settings' fixed disturbances."""
        fixed = {"sensor_noise": self.sensor_noise, "action_delay": self.action_delay}
        return {name: amount for name, amount in fixed.items() if amount} | ranges_as_text(vary)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    """Where a simulator is stepped. No run folder records it, so resuming contacts no cluster unasked."""

    workers: int = setting(
        0, "step a slow simulator in this many processes at once", at_least=0, at_most=MOST_WORKERS
    )
    ray: str | None = setting(None, "put the workers on the Ray cluster at this HOST:PORT, or auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray is not None and not self.workers:
            raise InputError("Say how many copies to step on Ray, as in --workers 16 (workers=16).")


def ranges_as_text(vary: Mapping[str, object] | None) -> dict[str, object]:
    """Ranges as "low:high": JSON would turn a pair into a list, which means a choice of two."""
    if not isinstance(vary, Mapping | None):
        raise InputError('vary maps names to ranges, as in vary={"gravity": (-11, -9)}.')
    return {name: ":".join(map(str, x)) if isinstance(x, tuple) else x for name, x in (vary or {}).items()}


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(WorkerSettings, SimulatorSettings):
    episodes: int | None = setting(
        None,
        "episodes to play (default: 100, and more where they are short; 300 with vary; 5 when watched)",
        at_least=1,
        at_most=10**9,
    )
    watch: bool | None = setting(
        None, "show the agent in the simulator's own window (default: if its render_mode is human)"
    )
    discount: float = discount_setting(1.0)
    confidence: float = setting(0.95, "of the interval", above=0, below=1)
