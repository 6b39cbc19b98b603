"""The text map of a gridworld."""

import math
import re
import unicodedata

from qrover.core.errors import InputError

OPEN, WALL, START = ".", "#", "S"
MAX_CELLS = 4_000_000
MAPS = {
    "classic": ". . . 1 / . # . -1 / S . . .",
    "cliff": ". . . . . / . # . . . / . # 1 # 10 / S . . . . / -10 -10 -10 -10 -10",
    "bridge": "# -100 -100 -100 -100 -100 # / 1 S . . . . 10 / # -100 -100 -100 -100 -100 #",
}
_SIGNS = {OPEN: OPEN, "_": OPEN, WALL: WALL, START: START, "s": START}
_NUMBER = r"[+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"

Cell = str | float  # one of the three signs, or what an exit pays


def parse_map(text: str, name: str = "the map") -> list[list[Cell]]:
    """The cells of a map, top row first. Rows end at a line break or a slash; spaces separate cells.

    Cells may also be run together, as in `S.#+1`, where no digit follows a point.
    """
    text = unicodedata.normalize("NFKC", text).replace("−", "-").removeprefix("\ufeff")
    lines = text.splitlines() if len(text.strip().splitlines()) > 1 else text.split("/")
    rows: list[list[Cell]] = []
    for number, line in enumerate(lines, 1):
        if not (words := line.strip().removesuffix("/").split()):
            continue
        if (len(rows) + 1) * len(words) > MAX_CELLS or len(line) > 25 * MAX_CELLS:
            raise InputError(f"{name} has over {MAX_CELLS:,} cells.")
        row = _cells(words, f"{name}, row {number}")
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"{name}, row {number}: there are {len(row)} cells, but the first row has {len(rows[0])}. "
                "Fill the gap with # or a point, and put spaces between cells."
            )
        rows.append(row)
    if all(cell == WALL for row in rows for cell in row):
        raise InputError(f"{name} has no cell to stand on. Write rows such as: S . # 1")
    if len(rows) * len(rows[0]) > MAX_CELLS:
        raise InputError(f"{name} has over {MAX_CELLS:,} cells.")
    return rows


def _cells(words: list[str], place: str) -> list[Cell]:
    if len(words) == 1 and not re.search(r"\.[0-9]", words[0]):
        pieces = re.findall(r"[+-]?[0-9]+|.", words[0])
        if not re.fullmatch(_NUMBER, words[0]) and all(x in _SIGNS or x[-1].isdigit() for x in pieces):
            words = pieces
    return [_SIGNS.get(word) or _payment(word, place) for word in words]


def _payment(word: str, place: str) -> float:
    if re.fullmatch(_NUMBER, word) and math.isfinite(float(word)):
        return float(word)
    raise InputError(
        f"{place}: {word[:40]!r} is not a cell. Use . (open), # (wall), S (start) or a number (an exit), "
        "with spaces between them."
    )
