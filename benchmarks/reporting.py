"""What a report adds to a command, and whether an exported network acts like its policy."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import qrover as qr
from benchmarks.harness import print_table, run_parts, run_python

HISTORY = Path(__file__).parents[1] / "examples" / "history.csv"


def open_field(side):
    rows = [["."] * side for _ in range(side)]
    rows[0][0], rows[side // 2][side // 2] = "S", "1"
    return qr.problems.gridworld("\n".join(map(" ".join, rows)))


def fitted():
    columns = {"action": "decision", "cost": "cost", "episode": "machine", "time": "month"}
    return qr.fit(qr.Log.read(HISTORY, state=["age", "wear"], **columns), 0.95)


CASES = {
    "solve: the Mars rover": lambda: qr.solve(qr.problems.mars_rover(), 0.5),
    "solve: a gridworld, with its replay": lambda: qr.value_iteration(qr.problems.gridworld(), 0.9),
    "solve: a grid of a million states": lambda: qr.solve(open_field(1_000), 0.5),
    "fit: the example log": fitted,
    "bandit: five methods": lambda: qr.bandits.simulate([0.1, 0.3, 0.4], runs=100),
    "train: 100 million steps, with a replay": lambda: qr.train(
        "gridworld", method="q_learning", discount=0.9, steps=100_000_000
    ),
    "train: Lunar Lander, with its film": lambda: qr.train("LunarLander-v3"),
}


def measure(case):
    """In a process of its own, so that imports count. With a film the page is made twice, as in a save."""
    from qrover.api.results.base import report_bytes

    result = CASES[case]()
    record, started = result.to_record(), time.perf_counter()
    page = report_bytes(record)
    if filmed := result.record_with_video():
        page = report_bytes(filmed)
    print(json.dumps([time.perf_counter() - started, round(len(page) / 1000)]))


def pages():
    code = "from benchmarks.reporting import measure; import sys; measure(sys.argv[1])"
    print_table(["Run", "Added, s", "Page, kB"], ([x, *run_python("-c", code, x).json()] for x in CASES))


def parity(name, method, folder):
    import gymnasium as gym
    import onnxruntime

    run, env, states = qr.train(name, method=method, max_steps=60_000, episodes=2), gym.make(name), []
    state, _ = env.reset(seed=0)
    while len(states) < 10_000:
        states.append(state)
        state, _, *endings, _ = env.step(run.policy(state))
        state = env.reset()[0] if any(endings) else state
    session = onnxruntime.InferenceSession(qr.export(run, Path(folder, f"{name}-{method}.onnx")))
    found, expected = session.run(["action"], {"observation": np.array(states)})[0], run.policy.batch(states)
    same = np.isclose(found, expected, rtol=0, atol=1e-5).reshape(len(states), -1).all(1)
    return name, method, f"{same.sum():,} of {len(states):,}"


def onnx():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cases = [
        ("LunarLander-v3", "dqn"),
        ("CartPole-v1", "ppo"),
        ("Pendulum-v1", "ppo"),
        ("MountainCar-v0", "linear_q"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Simulator", "Method", "Same action"], (parity(*case, folder) for case in cases))


def main():
    run_parts({"pages": pages, "onnx": onnx})


if __name__ == "__main__":
    main()
