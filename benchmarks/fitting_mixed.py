"""Fitting mixed columns: python -m benchmarks.fitting_mixed [steps one_step million]

The peers are scikit-learn and EconML. `ECONML_PYTHON` names an interpreter that has EconML.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingRegressor

import qrover as qr
from benchmarks.fitting_simulators import Columns, Process, loans, offers, pumps, treatments
from benchmarks.harness import print_table, run_parts, run_python

LOGS = 3
SWEEPS = 25
TREES = {"max_iter": 30, "learning_rate": 0.25, "max_leaf_nodes": 24, "min_samples_leaf": 200}


def timed(job: Callable[[], object]) -> tuple:
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def coded(process: Process, frame: pl.DataFrame) -> np.ndarray:
    """The state's columns, with each label as its position."""
    positions = [pl.col(x).replace_strict(own, range(len(own))) for x, own in process.labels.items()]
    return frame.select(process.columns).with_columns(positions).to_numpy().astype(float)


def actions_of(process: Process, frame: pl.DataFrame) -> np.ndarray:
    return frame["action"].replace_strict(process.actions, range(len(process.actions))).to_numpy()


def true_gain(process: Process, choose: Callable[[np.ndarray], np.ndarray]) -> float:
    def probabilities(state: Columns) -> np.ndarray:
        return np.eye(len(process.actions))[choose(np.column_stack([state[x] for x in process.columns]))]

    return process.value(probabilities) - process.baseline


def fitted_q_iteration(process: Process, frame: pl.DataFrame) -> Callable[[np.ndarray], np.ndarray]:
    """The textbook's, with one boosted model of the state and action for each sweep."""
    states, used = coded(process, frame), frame["time"].to_numpy() < process.limit - 1
    inputs, reached = (
        np.column_stack([states, actions_of(process, frame)])[used],
        np.roll(states, -1, 0)[used],
    )
    reward, going = frame["reward"].to_numpy()[used], ~frame["terminated"].to_numpy()[used]
    labelled = [*(name in process.labels for name in process.columns), True]
    model = HistGradientBoostingRegressor(**TREES, categorical_features=labelled, early_stopping=False)

    def q(rows: np.ndarray) -> list[np.ndarray]:
        return [
            model.predict(np.column_stack([rows, np.full(len(rows), x)])) for x in range(len(process.actions))
        ]

    target = 10 * reward
    for _ in range(SWEEPS):
        model.fit(inputs, target)
        target = reward + process.discount * going * np.max(q(reached), axis=0)
    return lambda rows: np.argmax(q(rows), axis=0)


def t_learner(process: Process, frame: pl.DataFrame) -> Callable[[np.ndarray], np.ndarray]:
    states, action, reward = coded(process, frame), actions_of(process, frame), frame["reward"].to_numpy()
    labelled = [name in process.labels for name in process.columns]
    models = [
        HistGradientBoostingRegressor(categorical_features=labelled, early_stopping=True, random_state=0).fit(
            states[action == x], reward[action == x]
        )
        for x in range(len(process.actions))
    ]
    return lambda rows: np.argmax([model.predict(rows) for model in models], axis=0)


def ours(process: Process, frame: pl.DataFrame) -> tuple[qr.Fit, float]:
    return timed(lambda: qr.fit(qr.Log.read(frame, state=process.columns), process.discount))


def steps() -> None:
    def row(name: str, process: Process, episodes: int) -> tuple[object, ...]:
        seen = []
        for seed in range(1000, 1000 + LOGS):
            fitted, seconds = ours(process, frame := process.draw(episodes, seed))
            peer, peer_seconds = timed(lambda: fitted_q_iteration(process, frame))
            gains = process.gain(fitted.policy), true_gain(process, peer), fitted.gain.mean
            seen.append(
                (*gains, fitted.gain.high - fitted.gain.low, seconds, peer_seconds, fitted.gain_shown)
            )
        *means, shown = np.mean(seen, axis=0).tolist()
        return name, f"{len(frame):,}", *means, means[-1] / means[-2], f"{shown * LOGS:.0f} of {LOGS}"

    ours(pumps(), pumps().draw(20, 0))  # the first imports
    header = (
        "Simulator",
        "Rows",
        "True gain",
        "Peer's",
        "Estimated",
        "Width",
        "Seconds",
        "Peer's",
        "Ratio",
        "Shown",
    )
    print_table(header, (row(*x) for x in [("Pumps", pumps(), 4_000), ("Loans", loans(), 12_000)]))


def _econml(process: Process, frame: pl.DataFrame) -> tuple[float, float, float, float]:
    """The true gain and the seconds of its doubly robust policy tree, and of its forest."""
    seen: list[Columns] = []
    process.value(lambda state: seen.append(state) or process.behaviour(state))
    with tempfile.TemporaryDirectory() as scratch:
        fresh, path = np.column_stack([seen[0][name] for name in process.columns]), Path(scratch) / "log.npz"
        labelled = [name in process.labels for name in process.columns]
        columns = {"action": actions_of(process, frame), "reward": frame["reward"].to_numpy()}
        np.savez(path, state=coded(process, frame), fresh=fresh, labelled=labelled, **columns)
        script = Path(__file__).with_name("fitting_econml.py")
        subprocess.run([os.environ.get("ECONML_PYTHON", sys.executable), script, path], check=True)
        saved = dict(np.load(path))
    tree, forest = (true_gain(process, lambda _, name=name: saved[name]) for name in ("tree", "forest"))
    return tree, forest, *saved["seconds"].tolist()


def one_step() -> None:
    def row(name: str, process: Process, rows: int) -> tuple[object, ...]:
        seen = []
        for seed in range(1000, 1000 + LOGS):
            fitted, seconds = ours(process, frame := process.draw(rows, seed))
            tree, forest, *times = _econml(process, frame)
            boosted = true_gain(process, t_learner(process, frame))
            seen.append((process.gain(fitted.policy), boosted, tree, forest, seconds, *times))
        return name, f"{rows:,}", *np.mean(seen, axis=0).tolist()

    ours(offers(), offers().draw(200, 0))
    gains = "True gain", "T-learner's", "Tree's", "Forest's"
    cases = [
        (name, x, rows)
        for name, x in (("Offers", offers()), ("Treatments", treatments()))
        for rows in (10_000, 50_000)
    ]
    print_table(("Simulator", "Rows", *gains, "Seconds", "Tree's", "Forest's"), (row(*x) for x in cases))


def million() -> None:
    def row(name: str, process: Process, episodes: int) -> tuple[object, ...]:
        (frame := process.draw(episodes, 0)).write_csv(path := Path(scratch) / "log.csv")
        flags = "--state", *process.columns, "--discount", process.discount, "--quiet"
        run = run_python("-m", "qrover", "fit", path, *flags, "--out", Path(scratch) / name)
        return name, f"{len(frame):,}", run.seconds, run.megabytes / 1000

    with tempfile.TemporaryDirectory() as scratch:
        cases = [("Pumps", pumps(), 40_000), ("Loans", loans(), 123_000), ("Offers", offers(), 1_000_000)]
        print_table(("Simulator", "Rows", "Whole command, s", "Peak, GB"), (row(*x) for x in cases))


def main() -> None:
    run_parts({"steps": steps, "one_step": one_step, "million": million})


if __name__ == "__main__":
    main()
