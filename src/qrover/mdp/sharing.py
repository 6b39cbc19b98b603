"""Keeping a model apart from the user's sparse matrix: by a copy or, for a huge one, by a checksum."""

from typing import Any

import numpy as np

from qrover.core import concurrency
from qrover.core.arrays import Array
from qrover.mdp.assemble import Draft
from qrover.mdp.dynamics import Outcomes

SHARED_FROM = 25_000_000  # transitions, or 300 MB
HUGE_PAGE = 2 << 20


def copied(outcomes: Draft | Outcomes) -> dict[str, Any]:
    """New arrays for `next_state` and `probability`."""
    count = len(outcomes.probability)
    copies = {"next_state": _fresh(count, np.int32), "probability": _fresh(count, np.float64)}

    def job(first: int, last: int) -> None:
        for name, copy in copies.items():
            copy[first:last] = getattr(outcomes, name)[first:last]

    concurrency.map_ranges(job, count, concurrency.threads_for(count))
    return copies


def checksum(outcomes: Outcomes) -> int:
    """Changes with any next state or probability."""
    from qrover.mdp import kernels

    def job(first: int, last: int) -> int:
        bits = outcomes.probability[first:last].view(np.uint64)
        return int(kernels.checksum(outcomes.next_state[first:last], bits))

    return hash(tuple(concurrency.map_ranges(job, len(outcomes.probability), 16)))


def _fresh(count: int, dtype: type) -> Array:
    """A large array lies on whole huge pages: faulting in small ones takes longer than filling them."""
    if (size := count * np.dtype(dtype).itemsize) < HUGE_PAGE:
        return np.empty(count, dtype)
    block = np.empty(size + 2 * HUGE_PAGE, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size].view(dtype)
