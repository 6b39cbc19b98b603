"""Noticing when the user changes a matrix whose memory a model shares."""

import weakref

import numpy as np

from qrover.core.errors import InputError
from qrover.model.dynamics import Dynamics


class Loan:
    """A model's hold on the user's memory. Reading it all at each use would cost as much as a copy.

    So a use compares a sample, and a small edit shows when the next model is built from the same memory.
    """

    def __init__(self, dynamics: Dynamics, fingerprint: float | None) -> None:
        self._arrays, self._fingerprint = (dynamics.next_state, dynamics.probability), fingerprint
        self._sample_then, self._changed = self._sample(), False
        for other in list(_LOANS):
            if all(map(np.may_share_memory, self._arrays, other._arrays)):
                other._changed |= other._fingerprint != fingerprint
        _LOANS.add(self)

    def check(self) -> None:
        if self._changed or self._sample() != self._sample_then:
            raise InputError("P has changed since this model was built from it. Build it with copy=True.")

    def _sample(self) -> bytes:
        return b"".join(array[:: len(array) // 509 | 1].tobytes() for array in self._arrays)


_LOANS: weakref.WeakSet[Loan] = weakref.WeakSet()
