"""Factorising a long column with a compiled hash table.

Polars is slow at this when many cells are distinct: without this module, `qrover solve` takes 40% longer on
a shuffled table of a million states with names.
"""

import functools
import itertools

import numpy as np
import polars as pl

from qrover.core.arrays import Indices
from qrover.core.concurrency import run_in_threads
from qrover.core.jit import kernel

FIRST_SLOTS = 1 << 12
BLOCK = 1 << 16  # cells handled at once, so that what is made of them stays in the cache
CODE_BITS = (1 << 31) - 1  # these bits of a slot hold a code plus one, and the others part of the hash


def factorize(cells: pl.Series) -> tuple[pl.Series, Indices]:
    """The distinct cells in order of appearance, and each cell's index among them. No cell may be null."""
    for seed in itertools.count():  # a second pass is needed only after a hash collision
        first, codes = _by_hash(cells, seed)
        distinct = cells.gather(first).rechunk()
        if all(
            run_in_threads([functools.partial(_matches, cells, distinct, codes, half) for half in (0, 1)])
        ):
            break
    return distinct, codes


def _by_hash(cells: pl.Series, seed: int) -> tuple[Indices, Indices]:
    """The row where each distinct hash first occurs, and each cell's index among those."""
    codes, size, count = np.empty(len(cells), np.int32), FIRST_SLOTS, -1
    while count < 0:
        slots, first, count = np.zeros(size, np.int64), np.empty(size // 2, np.int64), 0
        for start in range(0, len(cells), BLOCK):
            hashes = cells.slice(start, BLOCK).hash(seed).to_numpy(writable=True).view(np.int64)
            if (count := _insert(hashes, start, count, slots, first, codes)) < 0:
                break
        size *= 4
    return first[:count], codes


def _matches(cells: pl.Series, distinct: pl.Series, codes: Indices, half: int) -> bool:
    """Whether each cell in every other block equals the one that its code stands for."""
    blocks = range(half * BLOCK, len(cells), 2 * BLOCK)
    indices = pl.Series(codes.view(np.uint32))
    return all(
        (distinct.gather(indices.slice(start, BLOCK)) == cells.slice(start, BLOCK)).all() for start in blocks
    )


@kernel
def _insert(hashes: Indices, start: int, count: int, slots: Indices, first: Indices, codes: Indices) -> int:
    """Insert the hashes of the cells from `start` on, with linear probing.

    Returns the new count of distinct cells, or -1 if the table is full.
    """
    slot_mask = len(slots) - 1
    for cell in range(len(hashes)):
        slot, tag = (hashes[cell] ^ (hashes[cell] >> 32)) & slot_mask, hashes[cell] & ~CODE_BITS
        while slots[slot] and slots[slot] & ~CODE_BITS != tag:
            slot = (slot + 1) & slot_mask
        if not slots[slot]:
            if count == len(first):
                return -1
            first[count] = start + cell
            count += 1
            slots[slot] = tag | count
        codes[start + cell] = (slots[slot] & CODE_BITS) - 1
    return count
