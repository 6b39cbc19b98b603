"""Fitting logs: python -m benchmarks.fitting [sepsis measured peer large]

`sepsis` and `large` need QROVER_TEST_DATA. `peer` needs d3rlpy, in the interpreter that D3RLPY_PYTHON names.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import qrover as qr
from benchmarks.fitting_logs import World, sepsis
from benchmarks.harness import print_table, run_parts, run_python
from qrover.envs.simulator import Simulator
from qrover.policies.network import Network
from qrover.policies.neural import QNetworkPolicy

PEER_CAP = 20.0  # seconds
EPISODES = 30  # that score a policy


def fit_many_logs(world: World, episodes: int, logs: int, **settings: object) -> dict[str, np.ndarray]:
    """The true gain of each log's policy, beside what `fit` said of it."""
    rows = []
    for seed in range(logs):
        fitted = qr.fit(qr.Log.read(world.draw(episodes, seed)), world.discount, **settings)
        true, gain = world.value(world.probabilities(fitted.policy)) - world.baseline, fitted.gain
        rows.append(
            (true, gain.mean, gain.high - gain.low, gain.low - 1e-9 <= true <= gain.high + 1e-9, gain.low > 0)
        )
    return dict(zip(("true", "estimate", "width", "holds", "shown"), np.array(rows).T, strict=True))


def sepsis_values() -> None:
    def row(method: str, episodes: int, logs: int) -> tuple[object, ...]:
        seen = fit_many_logs(sepsis(), episodes, logs, method=method)
        value, gains = (
            sepsis().baseline + seen["true"].mean(),
            (seen[x].mean() for x in ("true", "estimate", "width")),
        )
        counts = (f"{seen[x].sum():.0f}" for x in ("holds", "shown"))
        return method, f"{episodes:,}", logs, f"{value:.4f}", *(f"{x:.4f}" for x in gains), *counts

    header = (
        "Method",
        "Episodes",
        "Logs",
        "True value",
        "True gain",
        "Estimated",
        "Width",
        "Holds",
        "Gain shown",
    )
    sizes = [
        ("cautious", 2_000, 30),
        ("cautious", 20_000, 15),
        ("cautious", 200_000, 5),
        ("model", 20_000, 5),
    ]
    print_table(header, (row(*size) for size in sizes))


def middling(name: str, seed: int = 0) -> qr.Log:
    """A rule of thumb, with many random actions."""
    if name == "CartPole-v1":
        return qr.Log.record(lambda x: int(x[2] + x[3] / 2 > 0), name, 300, epsilon=0.7, seed=seed)
    from gymnasium.envs.box2d.lunar_lander import heuristic

    discrete = SimpleNamespace(unwrapped=SimpleNamespace(continuous=False))
    return qr.Log.record(lambda x: int(heuristic(discrete, x)), name, 200, epsilon=0.3, seed=seed)


def measured(logs: int = 6) -> None:
    def row(name: str) -> tuple[object, ...]:
        seen = []
        for seed in range(1, logs + 1):
            fitted = qr.fit(log := middling(name, seed), 0.99)
            played, gain = qr.Log.record(fitted.policy, name, EPISODES, seed=1000), fitted.gain
            true = played.returns(0.99).mean() - log.returns(0.99).mean()
            scores = log.returns().mean(), played.returns().mean()
            seen.append((*scores, true, gain.mean, gain.high - gain.low, gain.low <= true <= gain.high))
        table = np.array(seen)
        return (
            name,
            *table[:, :2].mean(0),
            table[:, 1].min(),
            *table[:, 2:5].mean(0),
            f"{table[:, 5].sum():.0f} of {logs}",
        )

    header = (
        "Simulator",
        "Logged score",
        "Fitted",
        "Worst",
        "Gain in the simulator",
        "Estimated",
        "Width",
        "Holds",
    )
    print_table(header, map(row, ("CartPole-v1", "LunarLander-v3")))


def peer() -> None:
    def row(name: str) -> tuple[object, ...]:
        log, folder = middling(name), Path(scratch) / name
        folder.mkdir()
        frame = log.to_frame()
        frame.write_parquet(folder / "log.parquet")
        flags = {x: frame[x].to_numpy().astype("f") for x in ("reward", "terminated", "truncated")}
        np.savez(folder / "log.npz", state=log.points[log.state].astype("f"), action=log.action, **flags)
        code = (
            "import sys, os, time, qrover as qr;"
            f"fitted = qr.fit(qr.Log.read(sys.argv[1], state={list(log.features.names)}), 0.99);"
            "print(time.time() - float(os.environ['BENCHMARK_START'])); fitted.save(sys.argv[2], "
            "overwrite=True)"
        )
        words, cache = ("-c", code, folder / "log.parquet", folder / "run"), {"XDG_CACHE_HOME": str(folder)}
        first, later = (run_python(*words, env=cache).json() for _ in range(2))
        before, score = (
            log.returns().mean(),
            qr.evaluate(qr.load(folder / "run"), name, episodes=EPISODES).mean,
        )
        goal = before + 0.95 * (score - before)
        return (
            name,
            before,
            score,
            first,
            later,
            *(_cql(name, folder, recipe, goal) for recipe in ("default", "tuned")),
        )

    with tempfile.TemporaryDirectory() as scratch:
        header = (
            "Simulator",
            "Logged score",
            "Fitted",
            "qrover, first, s",
            "later, s",
            "CQL's defaults",
            "CQL tuned",
        )
        print_table(header, map(row, ("CartPole-v1", "LunarLander-v3")))


def _cql(name: str, folder: Path, recipe: str, goal: float) -> str:
    script, saved, best = Path(__file__).with_name("fitting_peer.py"), folder / "cql.npz", -np.inf
    command = [os.environ.get("D3RLPY_PYTHON", sys.executable), script, folder / "log.npz", recipe, saved]
    environment = os.environ | {"BENCHMARK_START": repr(time.time())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        for line in (line for line in process.stdout if line.startswith("checkpoint")):
            seconds, _ = json.loads(line.removeprefix("checkpoint"))
            best = max(best, qr.evaluate(_as_policy(name, saved), name, episodes=EPISODES).mean)
            if best >= goal or seconds > PEER_CAP:
                return f"{seconds:.3g} s" if best >= goal else f"not in {seconds:.0f} s (best {best:.0f})"
            print(file=process.stdin, flush=True)
    sys.exit("d3rlpy did not run. Set D3RLPY_PYTHON to an interpreter that has it.")


def _as_policy(name: str, saved: Path) -> QNetworkPolicy:
    layers = [x.T for x in np.load(saved).values()]
    with Simulator(name) as simulator:
        network = Network(len(layers[0]), tuple(map(len, layers[1:-1:2])), len(layers[-1]))
        weights = dict(zip(network.shapes, layers, strict=True))
        return QNetworkPolicy(simulator.observations, simulator.actions, network, weights)


def large() -> None:
    bare = "import sys, time, polars as pl; t = time.time(); pl.read_csv(sys.argv[1]); print(time.time() - t)"
    ours = (
        "import sys, time, qrover as qr; qr.fit; t = time.time(); log = qr.Log.read(sys.argv[1]);"
        "read = time.time() - t; qr.fit(log, 1.0); print([read, time.time() - t])"
    )

    def rows() -> Iterator[tuple[object, ...]]:
        frame, path = sepsis().draw(1_085_000, 0), Path(scratch) / "log.csv"
        for name, arranged in (
            ("Sorted", frame.sort("episode", "time")),
            ("Shuffled", frame.sample(fraction=1.0, shuffle=True, seed=0)),
        ):
            arranged.write_csv(path)
            polars = min(run_python("-c", bare, path).json() for _ in range(2))
            run = min((run_python("-c", ours, path) for _ in range(2)), key=lambda run: run.seconds)
            yield name, f"{len(frame):,}", polars, *run.json(), run.json()[1] / polars, run.megabytes / 1000

    with tempfile.TemporaryDirectory() as scratch:
        print_table(("Rows", "Count", "Polars, s", "Log.read, s", "With fit, s", "Ratio", "Peak, GB"), rows())


def main() -> None:
    run_parts({"sepsis": sepsis_values, "measured": measured, "peer": peer, "large": large})


if __name__ == "__main__":
    main()
