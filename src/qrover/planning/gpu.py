"""The sweeps on an NVIDIA GPU. The model and the values stay there until someone asks for them."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.errors import QroverError
from qrover.planning.bellman import expected_value, first_row_reaching
from qrover.planning.sweeper import SweepArrays, Sweeper, SweepStatistics

if TYPE_CHECKING:
    cuda: Any  # its annotations describe the compiler, and not what a kernel may do
else:
    from numba import cuda

THREADS = 256  # in a block; a power of two
LOADS = 5  # outcomes that each thread has in flight at once
TILE = THREADS * LOADS
MAX_BLOCKS = 2048  # for the kernels that report statistics from each block
STATISTICS = 4  # the greatest fall, the greatest rise, the largest value, and the number of changed actions

_expected_value = cuda.jit(device=True)(expected_value)
_first_row_reaching = cuda.jit(device=True)(first_row_reaching)


class GpuSweeper(Sweeper):
    """A `Sweeper` whose `_arrays` are on the device."""

    prefers_sweeps = True
    _on_host: SweepArrays | None = None

    def arrays(self) -> SweepArrays:
        if self._on_host is None:
            self._on_host = SweepArrays._make(map(_download, self._arrays))
        return self._on_host._replace(q=self._on_host.q[: self.dynamics.row_count])

    def load(self, values: Floats | None = None, rows: Indices | None = None) -> None:
        for array, given in ((self._arrays.values, values), (self._arrays.rows, rows)):
            if given is not None:
                _overwrite(array, given)
                self._on_host = None
        self._all_zero = self._all_zero and values is None

    def advance(self) -> None:
        super().advance()
        self._on_host = None

    def _allocate(self) -> SweepArrays:
        model, states = self.dynamics, self.state_count
        row_start = model.row_start.astype(np.int32) if len(model.next_state) < 2**31 else model.row_start
        by_row = row_start, model.next_state, model.probability, model.reward
        self._blocks = min(math.ceil(states / THREADS), MAX_BLOCKS)
        try:
            self._by_row = [_upload(array) for array in by_row]
            self._state_start, self._terminal_value = map(_upload, (model.state_start, model.terminal_value))
            self._statistics = cuda.device_array((self._blocks, STATISTICS))
            return SweepArrays(
                values=_upload(np.zeros(states)),
                new_values=cuda.device_array(states),
                q=cuda.device_array(max(model.row_count, 1)),
                rows=_upload(np.full(states, -1)),
            )
        except Exception as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            needed = sum(array.nbytes for array in by_row) + model.reward.nbytes + 40 * states
            raise QroverError(
                f"the GPU has no room for this model's {needed / 1e9:.1f} GB. Use the CPU."
            ) from error

    def _sweep(self, discount: float, margin: float) -> SweepStatistics:
        if rows := self.dynamics.row_count:
            blocks = math.ceil(rows / THREADS)
            _launch(_q_values, blocks, *self._by_row, discount, self._arrays.values, self._arrays.q)
        by_state = self._state_start, self._terminal_value
        _launch(_maximise, self._blocks, *by_state, margin, *self._arrays, self._statistics)
        return self._read_statistics()

    def _evaluation_sweep(self) -> tuple[float, float]:
        model = *self._by_row, self._terminal_value, self.discount
        values, new_values, _, rows = self._arrays
        _launch(_evaluation_sweep, self._blocks, *model, values, new_values, rows, self._statistics)
        found = self._read_statistics()
        return found.min_change, found.max_change

    def _read_statistics(self) -> SweepStatistics:
        fall, rise, size, changed = _download(self._statistics).T
        self._on_host = None
        return SweepStatistics(-float(fall.max()), float(rise.max()), float(size.max()), int(changed.sum()))


def _upload(array: Array) -> Array:
    return cuda.to_device(array if len(array) else np.zeros(1, array.dtype))


def _overwrite(array: Any, values: Array) -> None:
    array.copy_to_device(np.ascontiguousarray(values, array.dtype))


def _download(array: Any) -> Array:
    return array.copy_to_host()


def _launch(kernel: Any, blocks: int, *arguments: object) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Grid size")  # a small model cannot fill a GPU
        kernel[blocks, THREADS](*arguments)


@cuda.jit
def _q_values(
    row_start: Indices,
    next_state: Indices,
    probability: Floats,
    reward: Floats,
    discount: float,
    values: Floats,
    q: Floats,
) -> None:
    """Q = r + γ P V. A block reads its rows' outcomes side by side, and then each thread adds up one row.

    That is twice as quick as if each thread read its own.
    """
    terms = cuda.shared.array(TILE, np.float64)
    thread, first = cuda.threadIdx.x, cuda.blockIdx.x * THREADS
    last = min(first + THREADS, len(q))
    row = min(first + thread, last - 1)
    begin, end, stop, total = row_start[row], row_start[row + 1], row_start[last], 0.0
    tile = np.int64(row_start[first])
    while tile < stop:
        for load in range(LOADS):
            at = np.uint32(load * THREADS + thread)
            k = np.uint64(min(tile + at, stop - 1))  # no branch, so that the loads overlap
            terms[at] = probability[k] * values[np.uint32(next_state[k])]
        cuda.syncthreads()
        for slot in range(np.int32(min(max(begin - tile, 0), TILE)), np.int32(max(min(end - tile, TILE), 0))):
            total += terms[np.uint32(slot)]
        cuda.syncthreads()
        tile += TILE
    if first + thread < last:
        q[row] = reward[row] + discount * total


@cuda.jit
def _maximise(
    state_start: Indices,
    terminal_value: Floats,
    margin: float,
    values: Floats,
    new_values: Floats,
    q: Floats,
    rows: Indices,
    statistics: Floats,
) -> None:
    fall, rise, magnitude, changed = -math.inf, -math.inf, 0.0, 0.0
    for state in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        begin, end = state_start[state], state_start[state + 1]
        best = -math.inf if begin < end else terminal_value[state]
        for row in range(begin, end):
            best = max(best, q[np.uint64(row)])
        if begin < end and (rows[state] < 0 or q[rows[state]] < best - margin):
            rows[state] = _first_row_reaching(q, begin, best - margin)
            changed += 1
        new_values[state] = best
        fall, rise = max(fall, values[state] - best), max(rise, best - values[state])
        magnitude = max(magnitude, max(abs(best), abs(values[state])))
    _reduce(fall, rise, magnitude, changed, statistics)


@cuda.jit
def _evaluation_sweep(
    row_start: Indices,
    next_state: Indices,
    probability: Floats,
    reward: Floats,
    terminal_value: Floats,
    discount: float,
    values: Floats,
    new_values: Floats,
    rows: Indices,
    statistics: Floats,
) -> None:
    fall, rise = -math.inf, -math.inf
    for state in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        row, value = rows[state], terminal_value[state]
        if row >= 0:
            next_value = _expected_value(row_start[row], row_start[row + 1], next_state, probability, values)
            value = reward[row] + discount * next_value
        new_values[state] = value
        fall, rise = max(fall, values[state] - value), max(rise, value - values[state])
    _reduce(fall, rise, 0.0, 0.0, statistics)


@cuda.jit(device=True)
def _reduce(fall: float, rise: float, magnitude: float, changed: float, statistics: Floats) -> None:
    """Combine the statistics of a block's threads."""
    shared, thread = cuda.shared.array((STATISTICS, THREADS), np.float64), cuda.threadIdx.x
    shared[0, thread], shared[1, thread], shared[2, thread], shared[3, thread] = (
        fall,
        rise,
        magnitude,
        changed,
    )
    half = THREADS // 2
    while half:
        cuda.syncthreads()
        if thread < half:
            for statistic in range(3):
                shared[statistic, thread] = max(shared[statistic, thread], shared[statistic, thread + half])
            shared[3, thread] += shared[3, thread + half]
        half //= 2
    if thread == 0:
        for statistic in range(STATISTICS):
            statistics[cuda.blockIdx.x, statistic] = shared[statistic, 0]
