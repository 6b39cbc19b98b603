"""Tetris, cell by cell. A board is a list of rows from the floor up."""

import itertools

WIDTH = 10
# Each rotation as (row, column) cells, with row 0 at the bottom.
PICTURES = [
    ["####", "#/#/#/#"],
    ["##/##"],
    ["###/.#.", ".#/##/.#", ".#./###", "#./##/#."],
    [".##/##.", "#./##/.#"],
    ["##./.##", ".#/##/#."],
    ["#../###", "##/#./#.", "###/..#", ".#/.#/##"],
    ["..#/###", "#./#./##", "###/#..", "##/.#/.#"],
]


def cells_of(picture):
    rows = picture.split("/")[::-1]
    return [(r, c) for r, row in enumerate(rows) for c, mark in enumerate(row) if mark == "#"]


def placements(piece):
    for rotation, picture in enumerate(PICTURES[piece]):
        cells = cells_of(picture)
        for column in range(WIDTH - max(c for _, c in cells)):
            yield rotation * WIDTH + column, [(r, c + column) for r, c in cells]


def fall(board, cells):
    def free(lift):
        return all(r + lift >= 0 and not (r + lift < len(board) and board[r + lift][c]) for r, c in cells)

    lift = len(board)
    while free(lift - 1):
        lift -= 1
    return [(r + lift, c) for r, c in cells]


def outcome(board, cells):
    """The next board, the lines cleared and the features; None if the piece lands over the top."""
    cells = fall(board, cells)
    rows = [r for r, _ in cells]
    if max(rows) >= len(board):
        return None
    filled = [[int(x or (r, c) in cells) for c, x in enumerate(row)] for r, row in enumerate(board)]
    full = [r for r, row in enumerate(filled) if all(row)]
    after = [row for row in filled if not all(row)] + [[0] * WIDTH for _ in full]
    eroded = len(full) * sum(r in full for r in rows)
    return after, len(full), [(min(rows) + max(rows)) / 2, eroded, *board_features(after)]


def changes(line):
    return sum(a != b for a, b in itertools.pairwise(line))


def board_features(board):
    columns = [list(column) for column in zip(*board, strict=True)]
    holes = [(r, c) for c, line in enumerate(columns) for r, x in enumerate(line) if not x and any(line[r:])]
    tops = [max((r + 1 for r, x in enumerate(line) if x), default=0) for line in columns]
    walled, wells = [[1, *row, 1] for row in board], 0
    for c in range(WIDTH):
        depth = 0
        for row in walled:
            depth = depth + 1 if row[c : c + 3] == [1, 0, 1] else 0
            wells += depth
    return [
        sum(map(changes, walled)),
        sum(changes([1, *line, 0]) for line in columns),
        len(holes),
        wells,
        sum(sum(columns[c][r:]) for r, c in holes),
        len({r for r, _ in holes}),
        len({b - a for a, b in itertools.pairwise(tops) if abs(b - a) <= 2}),
    ]
