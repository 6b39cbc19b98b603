"""`load`: from a run folder back to its result."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from qrover.runs.commit import MANIFEST
from qrover.runs.format import Newer
from qrover.runs.reading import checking, read_record

# A folder names only a key of this table, so it cannot choose what is imported.
RESULTS = {
    "agent": "qrover.tabular.agent:Agent",
    "bandit": "qrover.bandits.result:Simulation",
    "live_bandit": "qrover.bandits.live:Bandit",
    "solve": "qrover.planning.solution:Solution",
    "fit": "qrover.offline.result:Fit",
    "sweep": "qrover.sweeps.comparison:Comparison",
    "train": "qrover.training.run:Run",
}


def load(path: str | os.PathLike[str]) -> Any:
    """The result that was saved in a run folder. Nothing that the folder names is imported or run."""
    record = read_record(path)
    with checking(Path(path), MANIFEST):
        if record.kind not in RESULTS:
            raise Newer
        return pkgutil.resolve_name(RESULTS[record.kind]).from_record(record)
