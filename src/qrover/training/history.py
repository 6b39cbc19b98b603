"""The metrics of a run by step, and their copy in TensorBoard's event files."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qrover.core.arrays import Arrays
from qrover.core.errors import InputError, require
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress

FEWEST_STEPS_PER_ROW = 500
# Learners give these as rewards. Where the problem has costs, the history shows them as costs.
_IN_REWARDS = frozenset({"return", "score", "predicted", "realised", "value", "optimal_value"})
_OWN_COLUMNS = _IN_REWARDS | {
    *("steps", "episodes", "trial_episodes", "generation"),
    *("loss", "epsilon", "temperature", "regret", "q_error"),
}


def metric_column(name: str) -> str:
    """A metric of the simulator's has its own name in the history, unless that is taken."""
    return f"info_{name}" if name in _OWN_COLUMNS else name


class TrainingHistory:
    """Rows grow further apart, so a run of any length has a few hundred."""

    def __init__(self, cost: bool, columns: Arrays | None = None) -> None:
        names, lists = list(columns or {}), [column.tolist() for column in (columns or {}).values()]
        self.cost, self.rows = cost, [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]
        self.latest: dict[str, float] = {}
        self.training_return = math.nan  # the latest, as a reward
        self._announced = self.last, len(self.rows[-1]) if self.rows else 0

    @property
    def last(self) -> int:
        return int(self.rows[-1]["steps"]) if self.rows else 0

    @property
    def due(self) -> int:
        return self.last + max(FEWEST_STEPS_PER_ROW, self.last // 50)

    def add(self, steps: int, metrics: dict[str, float]) -> None:
        if steps != self.last or not self.rows:
            self.rows.append({"steps": steps})
        shown = {name: signed(x, self.cost and name in _IN_REWARDS) for name, x in metrics.items()}
        self.rows[-1] |= shown
        self.latest |= {name: x for name, x in shown.items() if not math.isnan(x)}
        if not math.isnan(metrics.get("return", math.nan)):
            self.training_return = metrics["return"]

    def new_row(self) -> dict[str, float]:
        """The last row, unless this has already given it as it now is."""
        row = self.rows[-1] if self.rows else {}
        earlier, self._announced = self._announced, (self.last, len(row))
        return {} if earlier == self._announced else {name: x for name, x in row.items() if x == x}

    def evaluation_sizes(self) -> dict[int, int]:
        """The episodes of each evaluation, by step."""
        return {
            int(row["steps"]): int(size) for row in self.rows if (size := row.get("trial_episodes", 0)) > 0
        }

    def columns(self) -> Arrays:
        names = dict.fromkeys(["steps", *(name for row in self.rows for name in row)])
        return {name: np.array([row.get(name, math.nan) for row in self.rows]) for name in names}


def last_value(columns: Arrays) -> float | None:
    """The exact value of a table's final policy, where its model is known."""
    value = float(columns["value"][-1]) if "optimal_value" in columns and "value" in columns else math.nan
    return value if math.isfinite(value) else None


@contextlib.contextmanager
def logging_to(folder: str | os.PathLike[str], callback: Callback | None) -> Iterator[Callback]:
    """A callback that writes each row of the history, and then calls the user's own."""
    library = require("tensorboardX", "tensorboard", "TensorBoard output")
    path = Path(folder).expanduser().absolute()  # tensorboardX takes `name:` for a remote store
    try:
        path.mkdir(parents=True, exist_ok=True)
        writer = library.SummaryWriter(str(path), flush_secs=2)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error

    def log(event: Progress) -> None:
        for name, figure in event.row.items():
            if name != "steps":
                writer.add_scalar(name, figure, int(event.row["steps"]))
        if callback:
            callback(event)

    with contextlib.closing(writer):
        yield log
