"""Gridworlds, and their text maps."""

import math
import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated

import numpy as np

from qrover.core.arrays import Array
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels
from qrover.mdp.assemble import RawModel
from qrover.mdp.model import MDP
from qrover.problems.drawings import GridDrawing
from qrover.problems.registry import about, builtin, chance
from qrover.tables.files import as_utf8, read_bytes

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

MOVES = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}  # clockwise


@builtin
def gridworld(
    map: Annotated[str, about(f"a map's text, its file, or one of {', '.join(MAPS)}")] = "classic",
    *,
    noise: Annotated[float, chance("the chance of slipping sideways, half to each side")] = 0.2,
    living_reward: Annotated[float, about("what leaving an open cell pays")] = 0.0,
) -> MDP:
    """Walk a slippery grid to an exit. A state is (row, column), counted from 0 at the top left.

    In a map, `.` is open, `#` a wall, `S` the start, and a number is a cell whose one action, `exit`,
    pays that number and ends the episode.
    """
    cells = _read_map(map)
    signs = np.array([[cell if isinstance(cell, str) else "" for cell in row] for row in cells])
    start = (signs == START)[signs != WALL]
    return MDP(
        _grid_model(cells, signs, noise, living_reward),
        start / start.sum() if start.any() else None,
        drawing=GridDrawing(cells=cells, state_columns=("row", "column")),
    )


def _read_map(map: str) -> list[list[Cell]]:
    if map in MAPS:
        return parse_map(MAPS[map])
    if not any(c.isalpha() and c not in "SseE" for c in map) or "\n" in map:
        return parse_map(map)
    if os.path.isfile(map):  # noqa: PTH113 (Path.is_file raises for a long text)
        return parse_map(as_utf8(read_bytes(map), map).decode(), map)
    if " " not in map or Path(map).suffix[1:].isalpha():
        raise InputError(f"there is no map or file {map[:200]!r}. {did_you_mean(map[:200], MAPS)}")
    return parse_map(map)


def _grid_model(cells: list[list[Cell]], signs: Array, noise: float, living_reward: float) -> RawModel:
    row, column = np.nonzero(signs != WALL)
    here, exits = np.arange(len(row)), signs[row, column] == ""
    number = np.full((signs.shape[0] + 2, signs.shape[1] + 2), -1, np.int32)  # with a wall all round
    number[row + 1, column + 1] = here
    neighbour = np.stack(
        [number[row + 1 + down, column + 1 + right] for down, right in MOVES.values()], axis=1
    )
    neighbour = np.where(neighbour < 0, here[:, None], neighbour)[~exits]
    slips = (np.arange(4)[:, None] + [0, -1, 1]) % 4  # ahead, to the left, to the right
    moves, ends = 4 * len(neighbour), int(exits.sum())
    return RawModel(
        states=Labels(zip(row.tolist(), column.tolist(), strict=True)),
        actions=Labels([*MOVES, "exit"]),
        state=np.concatenate([here[~exits].repeat(4), here[exits]]),
        action=np.concatenate([np.arange(moves) % 4, np.full(ends, 4)]),
        row_start=np.concatenate([3 * np.arange(moves), 3 * moves + np.arange(ends + 1)]),
        next_state=np.concatenate([neighbour[:, slips].ravel(), here[exits]]),
        probability=np.concatenate([np.tile([1 - noise, noise / 2, noise / 2], moves), np.ones(ends)]),
        row_reward=np.append(np.full(moves, living_reward), [cells[row[i]][column[i]] for i in here[exits]]),
        terminated=np.arange(3 * moves + ends) >= 3 * moves,
    )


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
        row = _parse_row(words, f"{name}, row {number}")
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


def _parse_row(words: list[str], place: str) -> list[Cell]:
    if len(words) == 1 and not re.search(r"\.[0-9]", words[0]):
        pieces = re.findall(r"[+-]?[0-9]+|.", words[0])
        if not re.fullmatch(_NUMBER, words[0]) and all(x in _SIGNS or x[-1].isdigit() for x in pieces):
            words = pieces
    return [_SIGNS.get(word) or _exit_reward(word, place) for word in words]


def _exit_reward(word: str, place: str) -> float:
    if re.fullmatch(_NUMBER, word) and math.isfinite(float(word)):
        return float(word)
    raise InputError(
        f"{place}: {word[:40]!r} is not a cell. Use . (open), # (wall), S (start) or a number (an exit), "
        "with spaces between them."
    )
