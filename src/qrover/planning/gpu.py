"""The sweep on an NVIDIA GPU. The model and the values stay there until someone asks for them."""

import importlib
import math
import warnings
from typing import Any

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import QroverError
from qrover.planning.sweeps import Backup, Sweeper, expected

cuda: Any = importlib.import_module("numba.cuda")  # its types are those of the compiler, not of the kernels

THREADS = 256  # in a block; a power of two
LOADS = 5  # outcomes that each thread has in flight at once
TILE = THREADS * LOADS
MOST_BLOCKS = 2048  # for the kernels that report a figure from each block
FIGURES = 4  # the greatest fall, the greatest rise, the largest value, and the number of changed actions

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 cannot compile without it; NumPy 2.5 drops it

_expected = cuda.jit(device=True)(expected)


class GpuSweeper(Sweeper):
    patient = True
    _fetched: Backup | None = None

    def fetch(self) -> Backup:
        if self._fetched is None:
            self._fetched = Backup(*(array.copy_to_host() for array in self._on_device()))
        return self._fetched._replace(q=self._fetched.q[: len(self.dynamics.reward)])

    def load(self, values: Floats | None = None, rows: Indices | None = None) -> None:
        for array, given in ((self._before, values), (self._rows, rows)):
            if given is not None:
                array.copy_to_device(np.ascontiguousarray(given, array.dtype))
                self._fetched = None
        self._all_zero = self._all_zero and values is None

    def advance(self) -> None:
        super().advance()
        self._fetched = None

    def _on_device(self) -> tuple[Any, ...]:
        return self._before, self._after, self._q, self._rows

    def _allocate(self) -> None:
        model = self.dynamics
        row_start = model.row_start.astype(np.int32) if len(model.next_state) < 2**31 else model.row_start
        outcomes = row_start, model.next_state, model.probability, model.reward
        needed = sum(array.nbytes for array in outcomes) + model.reward.nbytes + 40 * self.states
        try:
            self._outcomes = [_upload(array) for array in outcomes]
            self._states = _upload(model.state_start), _upload(model.terminal_value)
            self._before, self._after = _upload(np.zeros(self.states)), cuda.device_array(self.states)
            self._q, self._rows = (
                cuda.device_array(max(len(model.reward), 1)),
                _upload(np.full(self.states, -1)),
            )
        except Exception as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise QroverError(
                f"the GPU has no room for this model's {needed / 1e9:.1f} GB. Use the CPU."
            ) from error
        self._blocks = min(math.ceil(self.states / THREADS), MOST_BLOCKS)
        self._figures = cuda.device_array((self._blocks, FIGURES))
        self.widest = int(np.diff(model.row_start).max(initial=0))

    def _sweep(self, discount: float) -> tuple[float, float, float, int, int]:
        if rows := len(self.dynamics.reward):
            _launch(_q_values, math.ceil(rows / THREADS), *self._outcomes, discount, self._before, self._q)
        _launch(_choose, self._blocks, *self._states, self.noise / 2, *self._on_device(), self._figures)
        return *self._read_figures(), self.widest

    def _follow(self) -> tuple[float, float]:
        arrays = self._before, self._after, self._rows, self._figures
        _launch(_follow, self._blocks, *self._outcomes, self._states[1], self.discount, *arrays)
        return self._read_figures()[:2]

    def _read_figures(self) -> tuple[float, float, float, int]:
        fall, rise, largest, changed = self._figures.copy_to_host().T
        self._fetched = None
        return -float(fall.max()), float(rise.max()), float(largest.max()), int(changed.sum())


def _upload(array: np.ndarray) -> Any:
    return cuda.to_device(array if len(array) else np.zeros(1, array.dtype))


def _launch(kernel: Any, blocks: int, *arguments: Any) -> None:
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
    """A block reads its rows' outcomes side by side, which is twice as quick; then each thread adds a row."""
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
        for own in range(np.int32(min(max(begin - tile, 0), TILE)), np.int32(max(min(end - tile, TILE), 0))):
            total += terms[np.uint32(own)]
        cuda.syncthreads()
        tile += TILE
    if first + thread < last:
        q[row] = reward[row] + discount * total


@cuda.jit
def _choose(
    state_start: Indices,
    terminal_value: Floats,
    margin: float,
    before: Floats,
    after: Floats,
    q: Floats,
    rows: Indices,
    figures: Floats,
) -> None:
    fall, rise, largest, changed = -math.inf, -math.inf, 0.0, 0.0
    for state in range(cuda.grid(1), len(before), cuda.gridsize(1)):
        top, bottom = state_start[state], state_start[state + 1]
        best = -math.inf if top < bottom else terminal_value[state]
        for row in range(top, bottom):
            best = max(best, q[np.uint64(row)])
        if top < bottom and (rows[state] < 0 or q[rows[state]] < best - margin):
            while q[top] < best - margin:
                top += 1
            rows[state] = top
            changed += 1
        after[state] = best
        fall, rise = max(fall, before[state] - best), max(rise, best - before[state])
        largest = max(largest, max(abs(best), abs(before[state])))
    _report(fall, rise, largest, changed, figures)


@cuda.jit
def _follow(
    row_start: Indices,
    next_state: Indices,
    probability: Floats,
    reward: Floats,
    terminal_value: Floats,
    discount: float,
    before: Floats,
    after: Floats,
    rows: Indices,
    figures: Floats,
) -> None:
    fall, rise = -math.inf, -math.inf
    for state in range(cuda.grid(1), len(before), cuda.gridsize(1)):
        row, value = rows[state], terminal_value[state]
        if row >= 0:
            ahead = _expected(row_start[row], row_start[row + 1], next_state, probability, before)
            value = reward[row] + discount * ahead
        after[state] = value
        fall, rise = max(fall, before[state] - value), max(rise, value - before[state])
    _report(fall, rise, 0.0, 0.0, figures)


@cuda.jit(device=True)
def _report(fall: float, rise: float, largest: float, changed: float, figures: Floats) -> None:
    """Combine the figures of a block's threads."""
    own, thread = cuda.shared.array((FIGURES, THREADS), np.float64), cuda.threadIdx.x
    own[0, thread], own[1, thread], own[2, thread], own[3, thread] = fall, rise, largest, changed
    half = THREADS // 2
    while half:
        cuda.syncthreads()
        if thread < half:
            for figure in range(3):
                own[figure, thread] = max(own[figure, thread], own[figure, thread + half])
            own[3, thread] += own[3, thread + half]
        half //= 2
    if thread == 0:
        for figure in range(FIGURES):
            figures[cuda.blockIdx.x, figure] = own[figure, 0]
