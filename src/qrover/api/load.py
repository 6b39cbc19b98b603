"""`load`: from a run folder back to its result."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from qrover.policies.packing import Newer
from qrover.storage.commit import MANIFEST
from qrover.storage.reading import checking, read_record

# A folder names only a key of this table, so it cannot choose what is imported.
RESULTS = {
    "agent": "qrover.api.agent:Agent",
    "bandit": "qrover.api.results.simulation:Simulation",
    "live_bandit": "qrover.api.live_bandit:Bandit",
    "solve": "qrover.api.results.solution:Solution",
    "fit": "qrover.api.results.fit:Fit",
    "sweep": "qrover.tuning.comparison:Comparison",
    "train": "qrover.api.results.run:Run",
}


def load(path: str | os.PathLike[str]) -> Any:
    """The result that was saved in a run folder. Nothing that the folder names is imported or run."""
    record = read_record(path)
    with checking(Path(path), MANIFEST):
        if record.kind not in RESULTS:
            raise Newer
        return pkgutil.resolve_name(RESULTS[record.kind]).from_record(record)
