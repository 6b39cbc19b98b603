"""Numbering the different cells of a column. Polars' categories are too slow at this when there are many."""

import functools
import itertools

import numpy as np
import polars as pl

from qrover.core.arrays import Indices
from qrover.core.jit import kernel, sized, together

FIRST_SLOTS = 1 << 12
BLOCK = 1 << 16  # cells handled at once, so that what is made of them stays in the cache


def factorize(cells: pl.Series) -> tuple[pl.Series, Indices]:
    """The different cells in order of appearance, and each cell's place among them; -1 for null."""
    if cells.has_nulls():
        distinct, filled = factorize(cells.drop_nulls())
        places: Indices = np.full(len(cells), -1, np.int32)
        places[cells.is_not_null().to_numpy()] = filled
        return distinct, places
    for seed in itertools.count():  # again only if two different cells had one hash
        first, places = _by_hash(cells, seed)
        distinct = cells.gather(first).rechunk()
        if all(together([functools.partial(_agree, cells, distinct, places, half) for half in (0, 1)])):
            break
    return distinct, places


def _by_hash(cells: pl.Series, seed: int) -> tuple[Indices, Indices]:
    """Where each different hash first occurs, and each cell's place among those."""
    hashes = (
        cells.to_frame().lazy().select(pl.first().hash(seed).reinterpret(signed=True)).collect().to_series()
    )
    number, places = sized(_number, len(cells)), np.empty(len(cells), np.int32)
    keys, slots = hashes.to_numpy(), FIRST_SLOTS
    while True:
        first = np.empty(slots // 2, np.int64)
        if (count := number(keys, np.zeros(slots, np.int32), first, places)) >= 0:
            return first[:count], places
        slots *= 4


def _agree(cells: pl.Series, distinct: pl.Series, places: Indices, half: int) -> bool:
    blocks = range(half * BLOCK, len(cells), 2 * BLOCK)
    codes = pl.Series(places.view(np.uint32))
    return all((distinct.gather(codes.slice(at, BLOCK)) == cells.slice(at, BLOCK)).all() for at in blocks)


@kernel
def _number(hashes: Indices, slots: Indices, first: Indices, places: Indices) -> int:
    """Open addressing; a slot holds a place plus one. Gives the count, or -1 if `first` is too short."""
    count, last, known = 0, len(slots) - 1, np.empty(len(first), np.int64)
    for cell in range(len(hashes)):
        slot = (hashes[cell] ^ (hashes[cell] >> 32)) & last
        while slots[slot] and known[slots[slot] - 1] != hashes[cell]:
            slot = (slot + 1) & last
        if not slots[slot]:
            if count == len(first):
                return -1
            known[count], first[count] = hashes[cell], cell
            count += 1
            slots[slot] = count
        places[cell] = slots[slot] - 1
    return count
