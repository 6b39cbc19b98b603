"""Which learners suit a log, and the data that each needs."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg  # noqa: F401  # so that the controller finds SciPy's own BLAS too
from threadpoolctl import ThreadpoolController

from qrover.core.errors import InputError
from qrover.logs.binning import as_measured
from qrover.logs.log import Log
from qrover.offline.checks import is_smooth_control
from qrover.offline.folds import grouped_folds
from qrover.offline.settings import EstimatorSettings
from qrover.policies.boosted import ActionGroups

if TYPE_CHECKING:
    from qrover.offline.measured import MeasuredLog

MEASURED_FOLDS = 4
# A table is thin, or bare, if most of the rows are in states with fewer rows than this for each action.
THIN_ROWS, BARE_ROWS = 100, 3
FEWEST_STATES = 30  # for trees to find a pattern among them
NETWORK_ROWS, NETWORK_LABELS = 1_000, 100  # the fewest and the most
MOST_CELLS = 300_000_000  # points times actions
SAMPLE_ROWS = 20_000


def suited(log: Log, discount: float, settings: EstimatorSettings) -> list[str]:
    """In order of preference."""
    if settings.learner == "table" and log.features:
        raise InputError(f"the states of {log.name} are measurements, so a table needs bins.")
    if chosen := settings.learner or ("network" if settings.updates else None):
        return [chosen]
    if log.features:
        takes = len(log) >= NETWORK_ROWS and not np.isnan(log.points).any()
        takes &= sum(len(labels or ()) for labels in log.features.labels) <= NETWORK_LABELS
        return ["network", "trees"] if takes and is_smooth_control(log, discount) else ["trees"]
    if log.binning or len(log.states) < FEWEST_STATES or not (log.states.columns or log.terminated.all()):
        return ["table"]
    visits = np.bincount(log.state)
    rows = np.median(visits[log.state[:: 1 + len(log) // SAMPLE_ROWS]]) / len(log.actions)
    if rows >= THIN_ROWS or len(log.states) * len(log.actions) > MOST_CELLS:
        return ["table"]
    return ["table", "trees"] if rows >= BARE_ROWS else ["trees"]


def measured(
    log: Log,
    discount: float,
    folds: int | None,
    seed: int,
    groups: ActionGroups,
    support: float | None = None,
) -> "MeasuredLog":
    from qrover.offline.measured import MeasuredLog  # LightGBM takes a while to load

    log = as_measured(log)
    if len(log.points) * len(log.actions) > MOST_CELLS:
        raise InputError(
            f"{log.name} has {len(log.points):,} states and {len(log.actions):,} actions, and their product "
            f"may be {MOST_CELLS:,} at the most. Group the actions, or use fewer rows."
        )
    return MeasuredLog(
        log, discount, grouped_folds(log, folds or MEASURED_FOLDS, seed), seed, groups, support
    )


def one_blas_thread() -> contextlib.AbstractContextManager[Any]:
    """The matrices are small, so threads only wait for one another, and would change the rounding."""
    return _controller().limit(limits=1, user_api="blas")


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()
