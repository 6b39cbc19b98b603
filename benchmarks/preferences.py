"""Learning from a scripted judge who is wrong one time in ten: python -m benchmarks.preferences [PART ...]

`imitation` needs that library, in the interpreter that IMITATION_PYTHON names.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import qrover as qr
from benchmarks.harness import print_table, run_parts, run_python
from benchmarks.training import LANDER

ERROR_RATE, SEEDS = 0.1, range(4000, 4010)
TRUE_RETURN = {
    LANDER: (600, 200),
    "CartPole-v1": (150, 475),
    "Pendulum-v1": (150, -200),
}  # comparisons, score


def scripted_judge(worth, seed):
    rng = np.random.default_rng(seed)

    def judge(first, second):
        values = worth(first), worth(second)
        return None if values[0] == values[1] else int(values[1] > values[0]) ^ (rng.random() < ERROR_RATE)

    return judge


def by_true_return(name, comparisons, seed, **settings):
    judge = scripted_judge(lambda clip: clip.rewards.sum(), seed)
    return qr.train(name, preferences=judge, comparisons=comparisons, seed=seed, **settings)


def true_return(name):
    comparisons, target = TRUE_RETURN[name]
    runs = [by_true_return(name, comparisons, seed) for seed in SEEDS]
    scores = ", ".join(f"{run.score.mean:.0f}" for run in runs)
    agreement = statistics.mean(run.preferences.agreement.mean for run in runs)
    row = (
        name,
        scores,
        sum(run.score.mean >= target for run in runs),
        max(run.seconds for run in runs),
        agreement,
    )
    print_table(["Simulator", "Scores", f"Seeds at {target}", "Slowest, s", "Agreement"], [row])


# Each has a simulator, what a step is worth to the judge, and which steps count as the behaviour.
BEHAVIOURS = {
    "hover": (LANDER, lambda x: np.exp(-3 * abs(x[:, 1] - 0.8)), lambda x: abs(x[:, 1] - 0.8) < 0.15),
    "spin": ("Pendulum-v1", lambda x: -abs(x[:, 2] - 6), lambda x: x[:, 2] > 3),
    "park": ("CartPole-v1", lambda x: np.exp(-abs(x[:, 0] - 1)), lambda x: abs(x[:, 0] - 1) < 0.3),
}


def behaviour(title):
    """The share of a whole time limit that is spent in the behaviour. An early end counts against it."""
    import gymnasium as gym

    name, worth, counts = BEHAVIOURS[title]

    def share(policy):
        log = qr.Log.record(policy, name, 20, seed=1)
        return counts(log.points[log.next_state]).sum() / (20 * gym.spec(name).max_episode_steps)

    def taught(seed):
        judge = scripted_judge(lambda clip: worth(clip.observations).sum(), seed)
        return qr.train(name, preferences=judge, comparisons=300, seed=seed, episodes=2)

    shares = ", ".join(f"{share(taught(seed)):.0%}" for seed in SEEDS[:3])
    usual = f"{share(qr.train(name, steps=40_000, episodes=2)):.0%}"
    print_table(
        ["Behaviour", "Simulator", "Share of the time", "By the simulator's reward"],
        [(title, name, shares, usual)],
    )


def imitation(comparisons=300):
    """Both from launch. The peer's own tutorial uses this simulator."""

    def row(seed):
        peer = (
            os.environ.get("IMITATION_PYTHON", sys.executable),
            Path(__file__).with_name("preferences_peer.py"),
        )
        started = time.perf_counter()
        done = subprocess.run(
            [*peer, str(comparisons), str(seed)], stdout=subprocess.PIPE, text=True, check=True
        )
        theirs, seconds = json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started
        job = f"print(by_true_return('Pendulum-v1', {comparisons // 2}, {seed}).score.mean)"
        ours = run_python("-c", f"from benchmarks.preferences import by_true_return; {job}")
        return seed, f"{ours.json():.0f}", ours.seconds, f"{theirs:.0f}", seconds, seconds / ours.seconds

    print_table(
        ["Seed", "qrover's score", "Seconds", "imitation's score", "Seconds", "Ratio"], map(row, SEEDS[:2])
    )


if __name__ == "__main__":
    parts = {name: functools.partial(true_return, name) for name in TRUE_RETURN}
    run_parts(
        parts
        | {title: functools.partial(behaviour, title) for title in BEHAVIOURS}
        | {"imitation": imitation}
    )
