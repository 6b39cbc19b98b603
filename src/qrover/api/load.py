"""`load`: from a run folder back to its result."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from qrover.policies.packing import Newer
from qrover.storage.commit import MANIFEST
from qrover.storage.folder import checking, read_record
from qrover.storage.record import Record

if TYPE_CHECKING:
    from qrover.api.agent import Agent
    from qrover.api.live_bandit import Bandit
    from qrover.api.results.comparison import Comparison
    from qrover.api.results.fit import Fit
    from qrover.api.results.reward import RewardFit
    from qrover.api.results.rule import Rule
    from qrover.api.results.run import Run
    from qrover.api.results.simulation import Simulation
    from qrover.api.results.solution import Solution

SavedResult: TypeAlias = "Solution | Fit | Run | Comparison | Simulation | Agent | Bandit | RewardFit | Rule"


def load(path: str | os.PathLike[str]) -> SavedResult:
    """The result that was saved in a run folder. Nothing that the folder names is imported or run."""
    record = read_record(path)
    with checking(Path(path), MANIFEST):
        return _from_record(record)


def _from_record(record: Record) -> SavedResult:
    """Only the class that is needed is imported, since an `Agent` and a `Bandit` load Numba."""
    match record.kind:
        case "solve":
            from qrover.api.results.solution import Solution

            return Solution.from_record(record)
        case "fit":
            from qrover.api.results.fit import Fit

            return Fit.from_record(record)
        case "train":
            from qrover.api.results.run import Run

            return Run.from_record(record)
        case "sweep":
            from qrover.api.results.comparison import Comparison

            return Comparison.from_record(record)
        case "bandit":
            from qrover.api.results.simulation import Simulation

            return Simulation.from_record(record)
        case "agent":
            from qrover.api.agent import Agent

            return Agent.from_record(record)
        case "live_bandit":
            from qrover.api.live_bandit import Bandit

            return Bandit.from_record(record)
        case "reward":
            from qrover.api.results.reward import RewardFit

            return RewardFit.from_record(record)
        case "distill":
            from qrover.api.results.rule import Rule

            return Rule.from_record(record)
    raise Newer
