"""Tetris as a Gymnasium environment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from qrover.core.arrays import Array, Arrays, Floats, Indices, nest
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed
from qrover.envs.masks import masking_of
from qrover.envs.rollout import Deadline, Rollout
from qrover.envs.vector_env import SerialVectorEnv
from qrover.policies.base import Policy
from qrover.problems import tetris_engine as engine
from qrover.problems.drawings import TetrisDrawing
from qrover.problems.tetris_engine import ACTIONS, FEATURES, MAX_HEIGHT, PIECES, WIDTH

Observation = dict[str, Any]

RECORDED_PIECES = 300
PIECES_AT_ONCE = 2048
CELL_PIXELS = 16
COLOURS = np.array([[24, 26, 34], [96, 165, 250]], np.uint8)  # empty and filled


class Tetris(gym.Env[Observation, int]):
    """Seven equally likely pieces, no preview, and a reward of 1 for each line cleared.

    Action `10 * rotation + column` turns the piece clockwise and drops it straight, with its leftmost cell
    in that column, or as far right as it can go. A piece that lands over the top ends the game before any
    line clears. The mask flags each distinct placement that fits or, when none does, every action.
    """

    # A good game on a tall board would take hours, so games are cut, but far beyond the usual cap.
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 10, "episode_cap": 1_000_000}  # noqa: RUF012
    feature_names = FEATURES

    def __init__(self, height: int = 10, render_mode: str | None = None) -> None:
        if not (isinstance(height, int | np.integer) and 4 <= height <= MAX_HEIGHT):
            raise InputError(f"height must be a whole number from 4 to {MAX_HEIGHT}, not {height!r}.")
        self.height, self.render_mode = int(height), render_mode
        self.action_space = spaces.Discrete(ACTIONS)  # type: ignore[assignment]
        self.observation_space = spaces.Dict(
            board=spaces.MultiBinary((self.height, WIDTH)),
            piece=spaces.Discrete(len(PIECES)),
            action_mask=spaces.MultiBinary(ACTIONS),
            action_features=spaces.Box(0, engine.COUNT, (ACTIONS, len(FEATURES))),
        )
        self._board = engine.new_board(self.height)
        self._rows = np.arange(self.height)[::-1, None]
        self._pieces: list[int] = []  # those to come, with the current one last

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._board, self._pieces = engine.new_board(self.height), []
        return self._next_piece()

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        lines = engine.place(self._board, *self._placement(action))
        self._pieces.pop()
        observation, info = self._next_piece()
        return observation, float(max(lines, 0)), lines < 0, False, info

    def landing(self, action: int) -> list[tuple[int, int]]:
        """The cells that an action would fill, each as a row counted from the floor and a column."""
        piece, rotation, column = self._placement(action)
        board, shape = self._board, engine.SHAPES[piece, rotation]
        row = engine.landing_row(board.lookup, board.columns, shape, shape["width"], engine.LEFT + column)
        return [(row + y, column + x) for x in range(4) for y in range(4) if shape["cells"][x] >> y & 1]

    def episode_recorder(self, policy: Policy, seed: int) -> Callable[[], tuple[TetrisDrawing, Arrays]]:
        """For the report: sampled pictures of a game would skip most of its moves."""
        return functools.partial(record_game, Tetris(self.height), policy, seed)

    def play_linear(self, weights: Floats, seed: int, max_steps: int) -> tuple[Array, bool]:
        """The rewards of the game that `reset(seed=seed)` starts, and whether it ended within `max_steps`.

        Each action has the highest `action_features @ weights` of those allowed. Threads may call this.
        """
        if np.shape(weights) != (len(FEATURES),) or not np.isfinite(weights).all():
            raise InputError(f"Tetris takes {len(FEATURES)} finite weights, one for each feature.")
        board, rng, rewards = engine.new_board(self.height), np.random.default_rng(seed), []
        for done in range(0, max_steps, PIECES_AT_ONCE):
            pieces = _draw_pieces(rng)[: max_steps - done]
            lines = np.zeros(len(pieces), np.uint8)
            fitted = engine.play(board, np.array(weights, float), pieces, lines)
            rewards.append(lines[: fitted + 1])
            if fitted < len(pieces):
                return np.concatenate(rewards), True
        return np.concatenate(rewards), False

    def render(self) -> Any:
        cells = self._cells()
        if self.render_mode == "ansi":
            return "\n".join("".join(".#"[cell] for cell in row) for row in cells)
        return COLOURS[cells].repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1) if self.render_mode else None

    def _placement(self, action: int) -> tuple[int, int, int]:
        if not self._pieces:
            raise gym.error.ResetNeeded("call reset before step.")
        if not (hasattr(action, "__index__") and 0 <= action < ACTIONS):
            raise InputError(f"an action is a whole number from 0 to {ACTIONS - 1}, not {action!r}.")
        piece = self._pieces[-1]
        widths = engine.SHAPES[piece]["width"].tolist()
        rotation = int(action) // WIDTH % (len(widths) - widths.count(0))
        return piece, rotation, min(int(action) % WIDTH, WIDTH - widths[rotation])

    def _cells(self) -> Array:
        """From the top row down."""
        return (self._board.columns[engine.LEFT : engine.RIGHT] >> self._rows & 1).astype(np.int8)

    def _next_piece(self) -> tuple[Observation, dict[str, Any]]:
        self._pieces = self._pieces or _draw_pieces(self.np_random)[::-1].tolist()
        board, piece = self._board, self._pieces[-1]
        engine.compute_features(board, piece)
        mask = (board.fits if board.fits.any() else ~board.fits).astype(np.int8)
        observation = {"board": self._cells(), "piece": np.int64(piece), "action_mask": mask}
        observation["action_features"] = (board.features * board.fits).T.astype(np.float32, order="C")
        return observation, {"action_mask": mask.copy()}


def _draw_pieces(rng: np.random.Generator) -> Indices:
    return rng.integers(len(PIECES), size=PIECES_AT_ONCE)


gym.register("qrover/Tetris-v0", f"{__name__}:Tetris")


def record_game(env: Tetris, policy: Policy, seed: int) -> tuple[TetrisDrawing, Arrays]:
    """The opening of one game, for the report: each piece, where it landed, and the lines it cleared."""
    envs = SerialVectorEnv("tetris", masking_of(env), [env])
    rollout = Rollout(envs, Deadline(), autoreset=False, max_length=RECORDED_PIECES)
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
