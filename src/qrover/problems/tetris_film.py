"""The opening of one game of Tetris, move by move, for the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from qrover.core.arrays import Arrays, nest
from qrover.core.seeds import derive_seed
from qrover.envs.masks import masking_of
from qrover.envs.rollout import Deadline, Rollout
from qrover.envs.vector_env import SerialVectorEnv
from qrover.policies.base import Policy
from qrover.problems.drawings import TetrisDrawing
from qrover.problems.tetris_rules import WIDTH

if TYPE_CHECKING:
    from qrover.problems.tetris_env import Tetris

MOST_PIECES = 300


def record_game(env: "Tetris", policy: Policy, seed: int) -> tuple[TetrisDrawing, Arrays]:
    """Each piece, the cells where it landed, and the lines that it cleared."""
    envs = SerialVectorEnv("tetris", masking_of(env), [env])
    rollout = Rollout(envs, Deadline(), autoreset=False, max_length=MOST_PIECES)
    pieces, cells = [], []

    def act(_: list[int]) -> Sequence[int]:
        action = policy(envs.observations[0], envs.masks[0])
        pieces.append(envs.observations[0]["piece"])
        cells.append(env.landing(action))
        return [action]

    rollout.reset(derive_seed(seed, "film"))
    lines = [step.reward for (step,) in rollout.run(act) if step]
    moves = {
        "pieces": np.array(pieces, np.uint8),
        "cells": np.array(cells, np.uint8),
        "lines": np.array(lines, np.uint8),
    }
    return TetrisDrawing(width=WIDTH, height=env.height, ended=rollout.terminated[0]), nest("tetris", moves)
