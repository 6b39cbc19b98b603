"""Logs that several test files use."""

import os
from pathlib import Path

import numpy as np
import pytest

import qrover as qr

HISTORY = Path(__file__).parents[1] / "examples" / "history.csv"
HISTORY_COLUMNS = {"state": ["age", "wear"], "action": "decision", "episode": "machine", "time": "month"}


def real(name):
    if not (folder := os.environ.get("QROVER_TEST_DATA")):
        pytest.skip("QROVER_TEST_DATA does not name the folder of real data")
    return Path(folder) / name


def table(text):
    """Columns from words, with rows ended by a semicolon. A lone `_` is an empty cell."""
    header, *rows = (row.split() for row in text.split(";"))
    columns = zip(header, zip(*rows, strict=True), strict=True)
    return {name: [None if cell == "_" else cell for cell in cells] for name, cells in columns}


def log_of(text, **keywords):
    return qr.Log.read(table(text), **keywords)


FOUR_EPISODES = """episode state action next_state reward;
    1 B east C -1; 1 C east D -1; 1 D exit x 10;  2 B east C -1; 2 C east D -1; 2 D exit x 10;
    3 E north C -1; 3 C east D -1; 3 D exit x 10;  4 E north C -1; 4 C east A -1; 4 A exit x -10"""


def one_step(rewards, **keywords):
    """A log of one state, from the rewards of each action."""
    actions = [action for action, own in rewards.items() for _ in own]
    columns = {"action": actions, "reward": np.concatenate(list(rewards.values()), dtype=float)}
    return qr.Log.read(columns, one_step=True, **keywords)


def doses(rows, seed=0):
    """One step with a measured state: "high" is right above 0, and "low" below."""
    rng = np.random.default_rng(seed)
    level, high = rng.uniform(-1, 1, rows), rng.random(rows) < 0.5
    return {
        "level": level,
        "ward": rng.choice(["east", "west"], rows),
        "action": np.where(high, "high", "low"),
        "reward": np.where(high, level, -level) + rng.normal(0, 0.2, rows),
    }
