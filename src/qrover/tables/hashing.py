"""Numbering the different cells of a long column. Polars is too slow at this when there are many."""

import functools
import itertools

import numpy as np
import polars as pl

from qrover.core.arrays import Indices
from qrover.core.concurrency import run_in_threads
from qrover.core.jit import kernel

FIRST_SLOTS = 1 << 12
BLOCK = 1 << 16  # cells handled at once, so that what is made of them stays in the cache
PLACE = (1 << 31) - 1  # the bits of a slot that hold a place plus one; the others are of the hash


def factorize(cells: pl.Series) -> tuple[pl.Series, Indices]:
    """The different cells in order of appearance, and each cell's place among them. None may be null."""
    for seed in itertools.count():  # again only if two different cells had one hash
        first, places = _by_hash(cells, seed)
        distinct = cells.gather(first).rechunk()
        if all(run_in_threads([functools.partial(_agree, cells, distinct, places, half) for half in (0, 1)])):
            break
    return distinct, places


def _by_hash(cells: pl.Series, seed: int) -> tuple[Indices, Indices]:
    """Where each different hash first occurs, and each cell's place among those."""
    places, size, count = np.empty(len(cells), np.int32), FIRST_SLOTS, -1
    while count < 0:
        slots, first, count = np.zeros(size, np.int64), np.empty(size // 2, np.int64), 0
        for at in range(0, len(cells), BLOCK):
            hashes = cells.slice(at, BLOCK).hash(seed).to_numpy(writable=True).view(np.int64)
            if (count := _number(hashes, at, count, slots, first, places)) < 0:
                break
        size *= 4
    return first[:count], places


def _agree(cells: pl.Series, distinct: pl.Series, places: Indices, half: int) -> bool:
    blocks = range(half * BLOCK, len(cells), 2 * BLOCK)
    codes = pl.Series(places.view(np.uint32))
    return all((distinct.gather(codes.slice(at, BLOCK)) == cells.slice(at, BLOCK)).all() for at in blocks)


@kernel(inline=True)
def _number(hashes: Indices, at: int, count: int, slots: Indices, first: Indices, places: Indices) -> int:
    """Open addressing, for the cells from `at` on. Gives the new count, or -1 if `first` is too short."""
    last = len(slots) - 1
    for cell in range(len(hashes)):
        slot, mark = (hashes[cell] ^ (hashes[cell] >> 32)) & last, hashes[cell] & ~PLACE
        while slots[slot] and slots[slot] & ~PLACE != mark:
            slot = (slot + 1) & last
        if not slots[slot]:
            if count == len(first):
                return -1
            first[count] = at + cell
            count += 1
            slots[slot] = mark | count
        places[at + cell] = (slots[slot] & PLACE) - 1
    return count
