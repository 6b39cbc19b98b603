"""Tetris on bitboards. A column is one integer, whose bit r is the cell in row r, counted from the floor.

Most features are sums over columns of a term that depends only on a column and its two neighbours. So a
placement that clears no line is judged from the few columns around it, and running totals for the rest.
"""

import functools
from typing import NamedTuple, cast

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.jit import borrowed, inner_kernel, kernel

WIDTH = 10
MAX_HEIGHT = 20
ROTATIONS = 4
ACTIONS = ROTATIONS * WIDTH  # rotation * WIDTH + the piece's leftmost column

# From the top row down. Each rotation turns the one before it clockwise.
PIECES = {
    "I": ("####",),
    "O": ("##", "##"),
    "T": ("###", ".#."),
    "S": (".##", "##."),
    "Z": ("##.", ".##"),
    "J": ("#..", "###"),
    "L": ("..#", "###"),
}
# Dellacherie's six features (Fahey, 2003), and three more from Thiery and Scherrer (2009).
FEATURES = (
    "landing height",
    "eroded cells",
    "row transitions",
    "column transitions",
    "holes",
    "wells",
    "hole depth",
    "rows with holes",
    "pattern diversity",
)

FEATURE_COUNT, PIECE_COUNT = len(FEATURES), len(PIECES)
# The columns lie in the slots from LEFT up to RIGHT. Two full ones on each side are the walls.
LEFT, RIGHT, SLOTS = 2, WIDTH + 2, WIDTH + 4

# Counts share one integer, so that one addition sums them all. These are their lowest bits.
ROW_TRANSITIONS, COLUMN_TRANSITIONS, HOLES, WELLS, HOLE_DEPTH = 0, 12, 24, 36, 48
COUNT = 0xFFF
# Marks are sets, joined by OR: rows with a hole, rows with an empty cell, and steps from -2 to 2 in height.
OPEN_ROWS, STEPS = MAX_HEIGHT, 2 * MAX_HEIGHT
STEP_MARKS = np.zeros((SLOTS, 2 * MAX_HEIGHT + 1), np.int64)  # by slot, and MAX_HEIGHT + the step up to it
STEP_MARKS[LEFT + 1 : RIGHT, MAX_HEIGHT - 2 : MAX_HEIGHT + 3] = 1 << STEPS + np.arange(5)

SHAPE = np.dtype(
    [("width", "i8"), ("height", "i8"), ("cells", "i8", 4), ("bottom", "i8", 4)],  # the last two by column
)
# A lookup table, by the bits of a column, of the terms that depend on nothing else.
LOOKUP_ENTRY = np.dtype(
    [("counts", "i8"), ("marks", "i8"), ("wells", "i8"), ("top", "i4"), ("filled", "i4")], align=True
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
# Numba would compile a kernel again for each plain literal that it is given.
TWO, THREE = cast(int, np.int64(2)), cast(int, np.int64(3))


@functools.cache
def _lookup_table(height: int) -> Array:
    lookup = np.zeros(max(1 << height, 32), LOOKUP_ENTRY)  # it also counts the five marks of steps
    bits, wall = np.arange(len(lookup)), (1 << height) - 1
    top = np.frexp(bits)[1].astype(np.int64)
    holes, run = ((1 << top) - 1) & ~bits, bits
    depth = np.zeros(len(lookup), np.int64)
    for row in range(height):
        depth += (holes >> row & 1) * np.bitwise_count(bits >> row)
        lookup["wells"] += np.bitwise_count(run)  # a run of n bits counts n + (n - 1) + ... + 1
        run = run & run >> 1
    changes = np.bitwise_count(bits ^ (bits << 1 | 1)).astype(np.int64)  # the floor is filled, the sky is not
    hole_count = np.bitwise_count(holes).astype(np.int64)
    lookup["counts"] = changes << COLUMN_TRANSITIONS | hole_count << HOLES | depth << HOLE_DEPTH
    lookup["wells"] <<= WELLS
    lookup["marks"] = holes | (wall & ~bits) << OPEN_ROWS
    lookup["top"], lookup["filled"] = top, np.bitwise_count(bits)
    return lookup


class Board(NamedTuple):
    height: int
    lookup: Array
    shapes: Array
    columns: Indices  # by slot
    trial: Indices  # the columns with a piece tried in them
    before: Indices  # counts and marks of all slots left of each
    after: Indices  # and of each slot and all right of it
    features: Floats  # by feature and action; stale where the action does not fit
    fits: Flags
    scores: Floats


def new_board(height: int) -> Board:
    columns = np.full(SLOTS, (1 << height) - 1)
    columns[LEFT:RIGHT] = 0
    totals = np.zeros((2, SLOTS, 2), np.int64)
    return Board(
        height=height,
        lookup=_lookup_table(height),
        shapes=SHAPES,
        columns=columns,
        trial=columns.copy(),
        before=totals[0],
        after=totals[1],
        features=np.zeros((FEATURE_COUNT, ACTIONS)),
        fits=np.zeros(ACTIONS, bool),
        scores=np.zeros(ACTIONS),
    )


@inner_kernel
def _borrowed_board(board: Board) -> Board:
    """The same board without reference counts, which would take a third of the time of a game."""
    return Board(
        height=board.height,
        lookup=borrowed(board.lookup),
        shapes=borrowed(board.shapes),
        columns=borrowed(board.columns),
        trial=borrowed(board.trial),
        before=borrowed(board.before),
        after=borrowed(board.after),
        features=borrowed(board.features),
        fits=borrowed(board.fits),
        scores=borrowed(board.scores),
    )


# Indices are unsigned wherever it is hot, which spares Numba its check for negative ones.
@kernel(inline=True)
def _scan_slots(lookup: Array, columns: Indices, first: int, count: int) -> tuple[int, int]:
    """The counts and marks of some slots. Row transitions and steps are those on a slot's left side."""
    counts = marks = 0
    left, here = columns[np.uint64(first - 1)], columns[np.uint64(first)]
    for i in range(count):
        right, own = columns[np.uint64(first + i + 1)], lookup[np.uint64(here)]
        counts += lookup[np.uint64(left ^ here)]["filled"] + own["counts"]
        counts += lookup[np.uint64(left & right & ~here)]["wells"]
        step = own["top"] - lookup[np.uint64(left)]["top"]
        marks |= own["marks"] | STEP_MARKS[np.uint64(first + i), np.uint64(step + MAX_HEIGHT)]
        left, here = here, right
    return counts, marks


@kernel(inline=True)
def landing_row(lookup: Array, columns: Indices, shape: Array, width: int, slot: int) -> int:
    """The row on which the piece's lowest cell comes to rest."""
    row = 0
    for i in range(width):
        row = max(row, lookup[np.uint64(columns[np.uint64(slot + i)])]["top"] - shape["bottom"][i])
    return row


@kernel(inline=True)
def _clear_lines(columns: Indices, full: int | np.int64) -> None:
    """Remove the rows whose bits are set in `full`."""
    while full:
        below = (full & -full) - 1
        for slot in range(LEFT, RIGHT):
            columns[slot] = columns[slot] & below | columns[slot] >> 1 & ~below
        full = (full & (full - 1)) >> 1


@kernel(inline=True)
def _accumulate(board: Board) -> None:
    """Fill in the running totals `before` and `after`."""
    before, after = board.before, board.after
    for slot in range(1, RIGHT + 1):
        after[slot, 0], after[slot, 1] = counts, marks = _scan_slots(board.lookup, board.columns, slot, 1)
        before[slot + 1, 0], before[slot + 1, 1] = before[slot, 0] + counts, before[slot, 1] | marks
        board.trial[slot] = board.columns[slot]
    for slot in range(RIGHT - 1, 0, -1):
        after[slot, 0] += after[slot + 1, 0]
        after[slot, 1] |= after[slot + 1, 1]


@kernel(inline=True)
def _try_placement(board: Board, shape: Array, width: int, slot: int, row: int) -> tuple[int, int, int]:
    """The counts, marks and eroded cells of the board that a placement leaves."""
    lookup, trial, columns = board.lookup, board.trial, board.columns
    for i in range(width):
        trial[np.uint64(slot + i)] = columns[np.uint64(slot + i)] | shape["cells"][i] << row
    first, last = np.uint64(slot - 1), np.uint64(slot + width + 1)
    counts, marks = _scan_slots(lookup, trial, slot - 1, width + 2)
    counts += board.before[first, 0] + board.after[last, 0]
    marks |= board.before[first, 1] | board.after[last, 1]
    full, eroded = np.uint64(columns[0] & ~(marks >> OPEN_ROWS)), 0
    if full:
        for i in range(width):
            eroded += lookup[full]["filled"] * lookup[shape["cells"][i] << row & np.int64(full)]["filled"]
        _clear_lines(trial, np.int64(full))
        counts, marks = _scan_slots(lookup, trial, 1, RIGHT)
        for i in range(LEFT, RIGHT):
            trial[i] = columns[i]
    for i in range(width):
        trial[np.uint64(slot + i)] = columns[np.uint64(slot + i)]
    return counts, marks, eroded


@kernel(inline=True)
def _rotation_features(board: Board, shape: Array, width: int, first_action: int) -> None:
    lookup, features, wall = board.lookup, board.features, board.columns[0]
    for column in range(WIDTH + 1 - width):
        row = landing_row(lookup, board.columns, shape, width, LEFT + column)
        if row + shape["height"] <= board.height:
            counts, marks, eroded = _try_placement(board, shape, width, LEFT + column, row)
            action, steps = np.uint64(first_action + column), marks >> STEPS
            board.fits[action] = True
            features[0, action] = row + (shape["height"] - 1) * 0.5
            features[1, action] = eroded
            features[2, action] = counts >> ROW_TRANSITIONS & COUNT
            features[3, action] = (counts >> COLUMN_TRANSITIONS & COUNT) - 2  # each wall has one
            features[4, action] = counts >> HOLES & COUNT
            features[5, action] = counts >> WELLS & COUNT
            features[6, action] = counts >> HOLE_DEPTH
            features[7, action] = lookup[np.uint64(marks & wall)]["filled"]
            features[8, action] = lookup[np.uint64(steps)]["filled"]


@kernel(inline=True)
def compute_features(board: Board, piece: int) -> None:
    """Fill in `fits` and `features` for a piece."""
    board = _borrowed_board(board)
    _accumulate(board)
    for action in range(ACTIONS):
        board.fits[action] = False
    for rotation in range(ROTATIONS):
        shape, first_action = board.shapes[piece, rotation], rotation * WIDTH
        # With a constant width, the loops over a piece's columns are unrolled.
        if shape["width"] == 2:
            _rotation_features(board, shape, TWO, first_action)
        elif shape["width"] == 3:
            _rotation_features(board, shape, THREE, first_action)
        elif shape["width"]:
            _rotation_features(board, shape, shape["width"], first_action)


@kernel(inline=True)
def place(board: Board, piece: int, rotation: int, column: int) -> int:
    """Drop a piece, and give the lines that it clears; or -1, with no change, if it lands over the top."""
    columns, shape = board.columns, board.shapes[piece, rotation]
    row = landing_row(board.lookup, columns, shape, shape["width"], LEFT + column)
    if row + shape["height"] > board.height:
        return -1
    for i in range(shape["width"]):
        columns[LEFT + column + i] |= shape["cells"][i] << row
    full = columns[0]
    for slot in range(LEFT, RIGHT):
        full &= columns[slot]
    _clear_lines(columns, full)
    return board.lookup[full]["filled"]


@kernel(inline=True)
def _best_action(board: Board, weights: Floats) -> int:
    """The first action with the highest weighted sum of features, or -1 if none fits."""
    for action in range(ACTIONS):
        score = 0.0
        for feature in range(FEATURE_COUNT):
            score += weights[feature] * board.features[feature, action]
        board.scores[action] = score if board.fits[action] else -np.inf
    best, highest = -1, -np.inf
    for action in range(ACTIONS):
        best = action if board.scores[action] > highest else best
        highest = max(highest, board.scores[action])
    return best


@kernel
def play(board: Board, weights: Floats, pieces: Indices, lines: Indices) -> int:
    """Place each piece by the weights, noting the lines that it clears. Gives how many pieces fitted."""
    board = _borrowed_board(board)
    for turn in range(len(pieces)):
        compute_features(board, pieces[turn])
        best = _best_action(board, weights)
        if best < 0:
            return turn
        lines[turn] = place(board, pieces[turn], best // WIDTH, best % WIDTH)
    return len(pieces)
