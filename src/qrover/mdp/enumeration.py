"""A model from a transition function: every state, action and noise, in chunks of states on all cores."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.concurrency import core_count
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.progress import Callback, Progress
from qrover.mdp.assemble import MAX_STATES, ROUNDING, RawModel, contiguous
from qrover.mdp.dynamics import DURATION, Transitions
from qrover.mdp.endpoints import declared_terminal
from qrover.mdp.transition_function import (
    Batch,
    Successors,
    TransitionFunction,
    finite_where_used,
    flags_from,
)

CHUNK = 1_000_000  # combinations of state, action and noise in one call of `step`
SAMPLED_STATES = 256  # from which the size of the model is estimated
MOST_FOR_A_STATE = 100_000_000  # combinations of action and noise
# The bytes that solving needs besides the model's own arrays, and those of each part of a state's label.
ROW_BYTES, STATE_BYTES, PART_BYTES = 32, 250, 8


class Enumeration:
    """Builds the rows of a model, after trying the function on a sample of the states."""

    def __init__(self, function: TransitionFunction, terminal: object) -> None:
        self.function, self.count = function, function.states.count
        self._refuse_if_too_large(STATE_BYTES + PART_BYTES * len(function.states.parts))
        self._terminal = terminal
        self._declared: Flags | None = None
        if terminal is not None and not callable(terminal):
            self._declared = declared_terminal(terminal, self.labels, np.ones(self.count, bool))
        rng = np.random.default_rng(0)  # evenly spaced states could all have the same last part
        sample = rng.permutation(np.unique(rng.integers(self.count, size=SAMPLED_STATES)))
        self._chunk_size = self._states_in_a_chunk(sample)
        self._sample = np.sort(sample[: 4 * self._chunk_size])
        self._sampled = self.rows(self._sample)
        size = sum(x.nbytes for x in self._sampled.values()) + ROW_BYTES * len(self._sampled["state"])
        transitions = len(self._sampled["next_state"]) * self.count / len(self._sample)
        self._refuse_if_too_large(size / len(self._sample) + STATE_BYTES, transitions)
        self._check_element_wise()

    @functools.cached_property
    def labels(self) -> Labels:
        return self.function.states.labels()

    def build(self, notify: Callback) -> RawModel:
        scale = self.count / len(self._sample)
        buffers = {name: _Buffer(int(1.1 * scale * len(x)), x.dtype) for name, x in self._sampled.items()}
        buffers["size"].extend(np.zeros(1, np.int64))
        firsts = range(0, self.count, self._chunk_size)
        chunks = (np.arange(first, min(first + self._chunk_size, self.count)) for first in firsts)
        with contextlib.closing(_map_in_order(self.rows, chunks)) as results:
            for first, rows in zip(firsts, results, strict=True):
                for name, buffer in buffers.items():
                    buffer.extend(rows[name])
                notify(Progress("building", min(first + self._chunk_size, self.count), self.count))
        arrays = {name: buffer.finish() for name, buffer in buffers.items()}
        return RawModel(
            states=self.labels,
            actions=self.function.actions,
            state=arrays["state"],
            action=arrays["action"],
            row_start=np.cumsum(arrays["size"], out=arrays["size"]),
            next_state=arrays["next_state"],
            probability=arrays["probability"],
            row_reward=arrays.get("row_reward"),
            reward=arrays.get("reward"),
            row_amounts=unnest("row_amounts", arrays),
            amounts=unnest("amounts", arrays),
            cost=self.function.cost,
            continuous_time=self.function.rate,
        )

    def sampler(self) -> Callable[[Indices, Indices, np.random.Generator], Transitions]:
        """What draws steps from states and actions, provided that the function still gives this model."""
        if not _same(self.rows(self._sample), self._sampled):
            raise InputError(
                "step no longer gives the model that was built from it. Has a variable that it uses changed? "
                "Build the model again."
            )
        return self.function.sample

    def rows(self, states: Indices) -> Arrays:
        """The fields of a `RawModel` for some states, with the `size` of each row in place of its start."""
        with np.errstate(all="ignore"):  # an action that is not allowed may well divide by 0
            batch = self._batch(states)
            found = self.function.successors(batch)
            state, action = np.nonzero(batch.allowed)
            rows = {"state": states[state], "action": action.astype(np.int32)}
            # Under a discount, outcomes that take different times cannot be merged.
            timed = DURATION in found.amounts and not self.function.rate
            if timed and (self.function.noise_varies or found.amounts[DURATION].shape[2] > 1):
                return rows | self._every_outcome(batch, found)
            return rows | self._merged_outcomes(batch, found)

    def _batch(self, states: Indices) -> Batch:
        acting = np.ones(len(states), bool) if self._declared is None else ~self._declared[states]
        if callable(self._terminal):
            state = self.function.states.at(states[:, None, None])
            acting = ~flags_from(self._terminal, "terminal", (len(states), 1, 1), state)[:, 0, 0]
        batch = self.function.batch(states, acting=acting)
        if (stuck := acting & ~batch.allowed.any(axis=1)).any():
            label = short_repr(batch.at(batch.state, (int(stuck.argmax()), 0, 0)))
            raise InputError(f"allowed leaves no action in state {label}. Allow one, or make it terminal.")
        return batch

    def _merged_outcomes(self, batch: Batch, found: Successors) -> Arrays:
        from qrover.core import jit
        from qrover.mdp import kernels

        sizes = np.empty(np.count_nonzero(batch.allowed), np.int64)
        most = len(sizes) * found.varying.shape[2]
        next_state, probability = np.empty(most, np.int32), np.empty(most)
        steps = most * self.count // len(batch.allowed)  # of the whole model
        filled = jit.compiled_if_large(kernels.merge_outcomes, steps)(
            batch.allowed,
            contiguous(np.broadcast_to(found.offset[..., 0], batch.allowed.shape), np.int64),
            contiguous(found.varying, np.int64),
            contiguous(found.chance, np.float64),
            np.empty(self.count, np.int32),
            sizes,
            next_state,
            probability,
        )
        means = {name: _row_means(x, repr(name), batch) for name, x in found.amounts.items()}
        return {
            "size": sizes,
            "next_state": next_state[:filled],
            "probability": probability[:filled],
            "row_reward": _row_means(found.reward, self._reward_name, batch),
        } | nest("row_amounts", means)

    def _every_outcome(self, batch: Batch, found: Successors) -> Arrays:
        kept = batch.allowed[..., None] & (found.chance > 0)

        def of_outcomes(values: Array) -> Array:
            return np.broadcast_to(np.tile(values, kept.shape[2] // values.shape[2]), kept.shape)[kept]

        def amount(values: Floats, name: str) -> Floats:
            return of_outcomes(finite_where_used(values, name, batch))

        return {
            "size": kept.sum(axis=2)[batch.allowed],
            "next_state": of_outcomes(found.offset + found.varying).astype(np.int32),
            "probability": of_outcomes(found.chance),
            "reward": amount(found.reward, self._reward_name),
        } | nest("amounts", {name: amount(x, repr(name)) for name, x in found.amounts.items()})

    @property
    def _reward_name(self) -> str:
        return "cost" if self.function.cost else "reward"

    def _states_in_a_chunk(self, sample: Indices) -> int:
        actions = len(self.function.actions)
        with np.errstate(all="ignore"):
            _, _, noise = self._batch(np.sort(sample[: max(1, CHUNK // actions // 100)])).shape
        if (each := actions * noise * 2 ** len(self.function.states.grid)) > MOST_FOR_A_STATE:
            raise InputError(
                f"each state has {actions:,} actions and {noise:,} values of the noise, which with the grid "
                f"makes {each:,} outcomes. The limit is {MOST_FOR_A_STATE:,}. Give fewer of either."
            )
        return max(1, CHUNK // each)

    def _check_element_wise(self) -> None:
        """A sum or a maximum over a whole array, or a random draw, would quietly give a wrong model."""
        halves = [self.rows(x) for x in np.array_split(self._sample, 2) if len(x)]
        joined = {name: np.concatenate([each[name] for each in halves]) for name in self._sampled}
        with np.errstate(all="ignore"):
            if _same(joined, self._sampled) and self.function.is_element_wise(self._batch(self._sample[:8])):
                return
        raise InputError(
            "what step gives for one state, action and noise changes with the others that it is given. Work "
            "element by element (a + b and np.maximum, not np.sum or np.max), and leave all chance "
            "to the noise."
        )

    def _refuse_if_too_large(self, bytes_for_a_state: float, transitions: float | None = None) -> None:
        states, actions = self.function.states, len(self.function.actions)
        needed, memory = self.count * math.ceil(bytes_for_a_state), memory_size()
        if needed <= memory and self.count <= MAX_STATES:
            return
        sizes = " × ".join(f"{size:,} {name}" for name, size in zip(states.names, states.sizes, strict=True))
        rest = f" and about {transitions:,.0f} transitions" if transitions else ""
        raise InputError(
            f"the model is too large: {self.count:,} states ({sizes}), {actions:,} actions{rest} need "
            f"{'about' if transitions else 'over'} {needed / 2**30:,.0f} GB of memory, and there are "
            f"{memory / 2**30:,.0f}. Give a part fewer values or a coarser grid, forbid actions with "
            "allowed=, or give the noise fewer values."
        )


def memory_size() -> float:
    """The machine's memory in bytes, or the limit of its container."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def _row_means(values: Floats, what: str, batch: Batch) -> Floats:
    """The mean over the noise, for each allowed action. That of a fair bet is exactly 0."""

    def mean(values: Floats) -> Floats:
        means = values[..., 0] if values.shape[2] == 1 else np.einsum("...k,...k", values, batch.noise.chance)
        return np.broadcast_to(means, batch.allowed.shape)[batch.allowed].astype(float, copy=False)

    if not np.isfinite(means := mean(values)).all():
        means = mean(values := finite_where_used(values, what, batch))
    sizes, rounding = np.abs(means), ROUNDING * values.shape[2]
    largest = np.abs(values[..., [0, -1]]).max(initial=0.0, where=np.isfinite(values[..., [0, -1]]))
    if ((sizes > 0) & (sizes <= 1e3 * rounding * largest)).any():
        means[sizes <= rounding * mean(np.abs(values))] = 0.0
    return means


def _same(first: Arrays, second: Arrays) -> bool:
    def close(a: Array, b: Array) -> bool:
        margin = 1e-9 * np.abs(a).max(initial=0) if a.dtype.kind == "f" else 0
        return a.shape == b.shape and bool((np.abs(a - b) <= margin).all())

    return first.keys() == second.keys() and all(close(first[name], second[name]) for name in first)


def _map_in_order(
    job: Callable[[Indices], Arrays], chunks: Iterable[Indices]
) -> Generator[Arrays, None, None]:
    """Only a few results wait at a time, as `Executor.map` would hold them all."""
    waiting: collections.deque[Future[Arrays]] = collections.deque()
    with ThreadPoolExecutor(core_count()) as pool:
        for chunk in chunks:
            waiting.append(pool.submit(job, chunk))
            if len(waiting) > 2 * core_count():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class _Buffer:
    """An array that grows in place. Joining the chunks at the end would need the memory twice."""

    def __init__(self, capacity: int, dtype: np.dtype) -> None:
        self._array, self._filled = np.empty(capacity, dtype), 0

    def extend(self, values: Array) -> None:
        if (end := self._filled + len(values)) > len(self._array):
            self._array.resize(end + end // 10, refcheck=False)
        self._array[self._filled : end], self._filled = values, end

    def finish(self) -> Array:
        self._array.resize(self._filled, refcheck=False)
        return self._array
