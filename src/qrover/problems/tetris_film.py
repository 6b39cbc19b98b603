"""The opening of one game of Tetris, move by move, for the report."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qrover.core.arrays import Arrays
from qrover.core.seeds import derive_seed
from qrover.policies.base import Policy
from qrover.problems.tetris_rules import WIDTH

if TYPE_CHECKING:
    from qrover.problems.tetris_env import Tetris

MOST_PIECES = 300

Move = tuple[int, list[tuple[int, int]], float, bool]  # the piece, its cells, its lines, and if it lost


@dataclass(frozen=True)
class TetrisCamera:
    env: "Tetris"
    policy: Policy
    seed: int

    @functools.cached_property
    def film(self) -> tuple[dict[str, Any], Arrays]:
        """A record's details and arrays. A failure is noted in the details, and never raised."""
        try:
            pieces, cells, lines, ended = zip(*self._moves(), strict=True)
        except Exception as error:  # as when the policy was trained on a wrapper's observations
            return {"film": {"failure": f"{type(error).__name__}: {error}"[:300]}}, {}
        about = {"width": WIDTH, "height": self.env.height, "ended": ended[-1]}
        moves = {"tetris/pieces": pieces, "tetris/cells": cells, "tetris/lines": lines}
        return {"tetris": about}, {name: np.array(each, np.uint8) for name, each in moves.items()}

    def _moves(self) -> list[Move]:
        (observation, info), ended = self.env.reset(seed=derive_seed(self.seed, "film")), False
        moves: list[Move] = []
        while not ended and len(moves) < MOST_PIECES:
            action = self.policy(observation, info["action_mask"])
            piece, cells = observation["piece"], self.env.landing(action)
            observation, lines, ended, _, info = self.env.step(action)
            moves.append((piece, cells, lines, ended))
        return moves
