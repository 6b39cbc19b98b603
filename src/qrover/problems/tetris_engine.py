"""Tetris on bitboards. A column is one integer, whose bit r is the cell in row r, counted from the floor.

Most features are sums over columns of a term that depends only on a column and its two neighbours. So a
placement that clears no line is judged from the few columns around it, and running totals for the rest.
"""

import functools
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.jit import kernel
from qrover.problems.tetris_rules import ACTIONS, FEATURES, PIECES, ROTATIONS, TALLEST, WIDTH

FEATURE_COUNT, PIECE_COUNT = len(FEATURES), len(PIECES)
SLOTS = WIDTH + 3  # a wall, the columns, a wall and one more that it can look at

# Counts share one integer, so that one addition sums them all. These are their lowest bits.
ROW_TRANSITIONS, COLUMN_TRANSITIONS, HOLES, WELLS, HOLE_DEPTH = 0, 12, 24, 36, 48
COUNT = 0xFFF
# Marks are sets, joined by OR: rows with a hole, rows with an empty cell, and steps from -3 to 3 in height.
OPEN_ROWS, LEVEL = TALLEST, 2 * TALLEST + 3

SHAPE = np.dtype(
    [("width", "i8"), ("height", "i8"), ("cells", "i8", 4), ("bottom", "i8", 4)],  # the last two by column
)
# All that can be told from one integer's bits.
FACTS = np.dtype(
    [("counts", "i8"), ("marks", "i8"), ("wells", "i2"), ("top", "i1"), ("filled", "i1")], align=True
)


def _shapes() -> Array:
    """By piece and rotation. A rotation that repeats an earlier one has no width."""
    shapes = np.zeros((PIECE_COUNT, ROTATIONS), SHAPE)
    for piece, picture in enumerate(PIECES.values()):
        first = np.array([list(row) for row in picture]) == "#"
        for rotation in range(ROTATIONS):
            cells = np.rot90(first, -rotation)[::-1]
            if rotation and np.array_equal(cells[::-1], first):
                break
            shape = shapes[piece, rotation]
            shape["height"], shape["width"] = cells.shape
            shape["cells"][: shape["width"]] = (1 << np.arange(len(cells))) @ cells
            shape["bottom"][: shape["width"]] = cells.argmax(0)
    return shapes


SHAPES = _shapes()


@functools.cache
def _facts(height: int) -> Array:
    facts = np.zeros(1 << height, FACTS)
    bits, wall = np.arange(len(facts)), len(facts) - 1
    top = np.frexp(bits)[1].astype(np.int64)
    holes, run = ((1 << top) - 1) & ~bits, bits
    depth = np.zeros(len(facts), np.int64)
    for row in range(height):
        depth += (holes >> row & 1) * np.bitwise_count(bits >> row)
        facts["wells"] += np.bitwise_count(run)  # a run of n bits counts n + (n - 1) + ... + 1
        run = run & run >> 1
    changes = np.bitwise_count(bits ^ (bits << 1 | 1)).astype(np.int64)  # the floor is filled, the sky is not
    hole_count = np.bitwise_count(holes).astype(np.int64)
    facts["counts"] = changes << COLUMN_TRANSITIONS | hole_count << HOLES | depth << HOLE_DEPTH
    facts["marks"] = holes | (wall & ~bits) << OPEN_ROWS
    facts["top"], facts["filled"] = top, np.bitwise_count(bits)
    return facts


class Board(NamedTuple):
    height: int
    facts: Array
    shapes: Array
    columns: Indices  # between the walls, from 1 to WIDTH
    trial: Indices  # the columns with a piece tried in them
    before: Indices  # counts and marks of all slots left of each
    after: Indices  # and of each slot and all right of it
    features: Floats  # of each action; stale where it does not fit
    fits: Flags


def new_board(height: int) -> Board:
    columns = np.full(SLOTS, (1 << height) - 1)
    columns[1 : WIDTH + 1] = 0
    before, after = np.zeros((2, SLOTS, 2), np.int64)
    features, fits = np.zeros((ACTIONS, FEATURE_COUNT), np.float32), np.zeros(ACTIONS, bool)
    return Board(height, _facts(height), SHAPES, columns, columns.copy(), before, after, features, fits)


@kernel(allocates=False)
def _survey(facts: Array, columns: Indices, first: int, last: int) -> tuple[int, int]:
    """The counts and marks of the slots from `first` up to `last`. The right wall adds row transitions."""
    counts = marks = 0
    left, here = columns[np.uint64(first - 1)], columns[np.uint64(first)]
    for slot in range(first, last):
        right, own = columns[np.uint64(slot + 1)], facts[np.uint64(here)]
        counts += facts[np.uint64(left ^ here)]["filled"] + own["counts"]
        counts += np.int64(facts[np.uint64(left & right & ~here)]["wells"]) << WELLS
        step = min(max(own["top"] - facts[np.uint64(left)]["top"], -3), 3)
        marks |= own["marks"] | np.int64(1 < slot <= WIDTH) << (LEVEL + step)
        left, here = here, right
    return counts, marks


@kernel(allocates=False)
def _drop(facts: Array, columns: Indices, shape: Array, slot: int) -> int:
    """The row on which the piece's lowest cell comes to rest."""
    row = 0
    for i in range(shape["width"]):
        row = max(row, facts[np.uint64(columns[np.uint64(slot + i)])]["top"] - shape["bottom"][i])
    return row


@kernel(allocates=False)
def _clear(columns: Indices, full: int) -> None:
    while full:
        below = (full & -full) - 1
        for slot in range(1, WIDTH + 1):
            columns[slot] = columns[slot] & below | columns[slot] >> 1 & ~below
        full = (full & (full - 1)) >> 1


@kernel(allocates=False)
def _total_up(board: Board) -> None:
    before, after = board.before, board.after
    for slot in range(1, WIDTH + 2):
        after[slot, 0], after[slot, 1] = counts, marks = _survey(board.facts, board.columns, slot, slot + 1)
        before[slot + 1, 0], before[slot + 1, 1] = before[slot, 0] + counts, before[slot, 1] | marks
        board.trial[slot] = board.columns[slot]
    for slot in range(WIDTH, 0, -1):
        after[slot, 0] += after[slot + 1, 0]
        after[slot, 1] |= after[slot + 1, 1]


@kernel(inline=True, allocates=False)
def _try(board: Board, shape: Array, slot: int, row: int) -> tuple[int, int, int]:
    """The counts, marks and eroded cells of the board that a placement leaves."""
    facts, trial, columns, width = board.facts, board.trial, board.columns, shape["width"]
    for i in range(width):
        trial[np.uint64(slot + i)] |= shape["cells"][i] << row
    first, last = np.uint64(max(slot - 1, 1)), np.uint64(slot + width + 1)
    counts, marks = _survey(facts, trial, np.int64(first), np.int64(last))
    counts += board.before[first, 0] + board.after[last, 0]
    marks |= board.before[first, 1] | board.after[last, 1]
    full, eroded = columns[0] & ~(marks >> OPEN_ROWS), 0
    if full:
        for i in range(width):
            eroded += facts[full]["filled"] * facts[shape["cells"][i] << row & full]["filled"]
        _clear(trial, full)
        counts, marks = _survey(facts, trial, 1, WIDTH + 2)
        for i in range(1, WIDTH + 1):
            trial[i] = columns[i]
    for i in range(width):
        trial[np.uint64(slot + i)] = columns[np.uint64(slot + i)]
    return counts, marks, eroded


@kernel(allocates=False)
def describe(board: Board, piece: int) -> None:
    """Fill in `fits` and `features` for a piece."""
    facts, features, wall = board.facts, board.features, board.columns[0]
    _total_up(board)
    for action in range(ACTIONS):
        board.fits[action] = False
    for rotation in range(ROTATIONS):
        shape = board.shapes[piece, rotation]
        for slot in range(1, WIDTH + 2 - shape["width"] if shape["width"] else 0):
            row = _drop(facts, board.columns, shape, slot)
            if row + shape["height"] > board.height:
                continue
            counts, marks, eroded = _try(board, shape, slot, row)
            action, steps = np.uint64(rotation * WIDTH + slot - 1), marks >> (LEVEL - 2)
            board.fits[action] = True
            features[action, 0] = row + (shape["height"] - 1) * 0.5
            features[action, 1] = eroded
            features[action, 2] = counts >> ROW_TRANSITIONS & COUNT
            features[action, 3] = (counts >> COLUMN_TRANSITIONS & COUNT) - 1  # the wall has one
            features[action, 4] = counts >> HOLES & COUNT
            features[action, 5] = counts >> WELLS & COUNT
            features[action, 6] = counts >> HOLE_DEPTH
            features[action, 7] = facts[np.uint64(marks & wall)]["filled"]
            features[action, 8] = facts[np.uint64(steps & 15)]["filled"] + (steps >> 4 & 1)


@kernel(allocates=False)
def place(board: Board, piece: int, rotation: int, column: int) -> int:
    """Drop a piece, and give the lines that it clears; or -1, with no change, if it lands over the top."""
    columns, shape, slot = board.columns, board.shapes[piece, rotation], column + 1
    row = _drop(board.facts, columns, shape, slot)
    if row + shape["height"] > board.height:
        return -1
    for i in range(shape["width"]):
        columns[slot + i] |= shape["cells"][i] << row
    full = columns[0]
    for slot in range(1, WIDTH + 1):
        full &= columns[slot]
    _clear(columns, full)
    return board.facts[full]["filled"]


@kernel(allocates=False)
def play(board: Board, weights: Floats, pieces: Indices, lines: Indices) -> int:
    """Place each piece by the highest weighted sum of features, noting its lines. Gives how many fitted."""
    for turn in range(len(pieces)):
        describe(board, pieces[turn])
        best, highest = -1, -np.inf
        for action in range(ACTIONS):
            if board.fits[action]:
                score = 0.0
                for feature in range(FEATURE_COUNT):
                    score += weights[feature] * board.features[action, feature]
                if score > highest:
                    best, highest = action, score
        if best < 0:
            return turn
        lines[turn] = place(board, pieces[turn], best // WIDTH, best % WIDTH)
    return len(pieces)
