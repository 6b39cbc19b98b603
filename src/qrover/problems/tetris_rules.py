"""Tetris: its pieces, its features and its entry among the built-in problems."""

from typing import TYPE_CHECKING, Annotated

from qrover.problems.registry import about, builtin_simulator

if TYPE_CHECKING:
    from qrover.problems.tetris_env import Tetris

WIDTH = 10
TALLEST = 20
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


@builtin_simulator
def tetris(
    height: Annotated[int, about("rows of the board", at_least=4, at_most=TALLEST)] = 10,
) -> "Tetris":
    """Clear as many lines as you can; a simulator, far too large for a table."""
    from qrover.problems.tetris_env import Tetris

    return Tetris(height)
