"""Gridworlds."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np

from qrover.core.arrays import Array
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels
from qrover.mdp.assemble import Draft
from qrover.mdp.model import MDP
from qrover.problems.drawings import GridDrawing
from qrover.problems.maps import MAPS, START, WALL, Cell, parse_map
from qrover.problems.registry import about, builtin, chance
from qrover.tables.files import as_utf8, read_bytes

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
        _draft(cells, signs, noise, living_reward),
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


def _draft(cells: list[list[Cell]], signs: Array, noise: float, living_reward: float) -> Draft:
    row, column = np.nonzero(signs != WALL)
    here, exits = np.arange(len(row)), signs[row, column] == ""
    number = np.full((signs.shape[0] + 2, signs.shape[1] + 2), -1, np.int32)  # with a wall all round
    number[row + 1, column + 1] = here
    beside = np.stack([number[row + 1 + down, column + 1 + right] for down, right in MOVES.values()], axis=1)
    beside = np.where(beside < 0, here[:, None], beside)[~exits]
    slips = (np.arange(4)[:, None] + [0, -1, 1]) % 4  # ahead, to the left, to the right
    moves, ends = 4 * len(beside), int(exits.sum())
    return Draft(
        Labels(zip(row.tolist(), column.tolist(), strict=True)),
        Labels([*MOVES, "exit"]),
        np.concatenate([here[~exits].repeat(4), here[exits]]),
        np.concatenate([np.arange(moves) % 4, np.full(ends, 4)]),
        np.concatenate([3 * np.arange(moves), 3 * moves + np.arange(ends + 1)]),
        np.concatenate([beside[:, slips].ravel(), here[exits]]),
        np.concatenate([np.tile([1 - noise, noise / 2, noise / 2], moves), np.ones(ends)]),
        row_reward=np.append(np.full(moves, living_reward), [cells[row[i]][column[i]] for i in here[exits]]),
        terminated=np.arange(3 * moves + ends) >= 3 * moves,
    )
