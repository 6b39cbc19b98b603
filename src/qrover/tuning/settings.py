"""The settings of a sweep itself."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting, with_default
from qrover.envs.settings import MOST_WORKERS, WorkerSettings

SEEDS = 5
MOST_RUNS = 50_000


@dataclass(frozen=True, kw_only=True)
class Sweeping(Settings):
    seed: int = setting(0, "the first seed; it also fixes a search", at_least=0, below=2**32)
    fresh_seeds: int | None = setting(
        None, "new seeds that score the winner (default: as many as seeds)", at_least=0, at_most=MOST_RUNS
    )
    trials: int = setting(24, "configurations that a search tries", at_least=1, at_most=MOST_RUNS)
    round_size: int = setting(8, "trials that a search runs side by side before it learns", at_least=1)
    prune: bool = setting(True, "in a search, give up early on what does worse than the median")
    confidence: float = setting(0.95, "of the intervals", above=0, below=1)


@dataclass(frozen=True, kw_only=True)
class Running(Settings):
    """These change only the time that a sweep takes, and are never recorded."""

    workers: int | None = setting(
        None,
        "runs at a time, each in its own process; 0 stays in this one (default: one for each core)",
        at_least=0,
        at_most=MOST_WORKERS,
    )
    ray: str | None = with_default(WorkerSettings, "ray", None)
