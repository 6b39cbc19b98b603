"""A gridworld's values and arrows in the terminal."""

import math
import shutil
import sys
from typing import TYPE_CHECKING, Any

from qrover.mdp.description import Drawing
from qrover.problems.drawings import GridDrawing

if TYPE_CHECKING:
    from qrover.policies.table import TablePolicy

ARROWS = {"north": "↑", "east": "→", "south": "↓", "west": "←"}
ASCII_ARROWS = {"north": "^", "east": ">", "south": "v", "west": "<"}
MOST_ROWS = 60


def print_grid(drawing: Drawing, policy: "TablePolicy") -> bool:
    """Print the model's grid, if it has one that fits the terminal, and say whether it did."""
    if not isinstance(drawing, GridDrawing):
        return False
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    text = draw_grid(drawing.cells, policy, shutil.get_terminal_size().columns, unicode)
    if text:
        print(text)
    return bool(text)


def draw_grid(cells: list[list[Any]], policy: "TablePolicy", width: int, unicode: bool = True) -> str:
    """Values with arrows; arrows alone where those are too wide; nothing where even they are."""
    if len(cells) > MOST_ROWS or 2 * len(cells[0]) > width:
        return ""
    arrows = ARROWS if unicode else ASCII_ARROWS
    values = dict(zip(policy.states, policy.state_values().tolist(), strict=True))
    largest = max(filter(math.isfinite, map(abs, values.values())), default=0.0)
    style = ".3g" if 0 < largest < 0.01 or largest >= 1e5 else ".4f" if largest < 10 else ".2f"

    def full(cell: Any, state: tuple[int, int]) -> str:
        if not isinstance(cell, str):
            return f"[{cell:g}]  "
        return (
            "####  "
            if cell == "#"
            else f"{'S ' * (cell == 'S')}{values[state]:z{style}} {brief(cell, state)}"
        )

    def brief(cell: Any, state: tuple[int, int]) -> str:
        if not isinstance(cell, str):
            return "-" if cell < 0 else "+"
        return "#" if cell == "#" else arrows[policy(state)]

    for draw, gap in ((full, "  "), (brief, " ")):
        rows = [[draw(cell, (r, c)) for c, cell in enumerate(row)] for r, row in enumerate(cells)]
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if sum(sizes) + len(gap) * (len(sizes) - 1) <= width:
            return "\n".join(gap.join(map(str.rjust, row, sizes)).rstrip() for row in rows)
    return ""
