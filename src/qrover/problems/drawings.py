"""What the built-in problems supply so that a report can draw them."""

from dataclasses import dataclass

from qrover.mdp.description import Drawing, VideoDrawing


@dataclass(frozen=True, kw_only=True)
class GridDrawing(Drawing):
    kind, animated = "grid", True

    cells: list[list[str | float]]  # by row: a sign of the map, or the reward of an exit


@dataclass(frozen=True, kw_only=True)
class CrawlerDrawing(Drawing):
    kind, animated = "crawler", True

    body: list[float]  # its width and height
    arm: float  # its length
    hand: float
    arm_angles: list[float]  # at each notch, in radians
    hand_angles: list[float]
    start: list[int]  # the notches of the arm and the hand
    moves: dict[str, list[int]]  # for each action, the change in those


@dataclass(frozen=True, kw_only=True)
class TetrisDrawing(Drawing):
    """The opening of one game. Its moves are among the record's arrays."""

    kind = "tetris"

    width: int
    height: int
    ended: bool


DRAWINGS = {each.kind: each for each in (Drawing, GridDrawing, CrawlerDrawing, TetrisDrawing, VideoDrawing)}
