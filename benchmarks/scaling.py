"""More cores and more workers: `python -m benchmarks.scaling [sweep] [workers] [training]`."""

import os
import tempfile
import time
from typing import Any

import gymnasium as gym
import numpy as np

import qrover as qr
from benchmarks.harness import print_table, run_parts, run_python
from qrover.agents.deep.collector import Collector
from qrover.core.arrays import Array, Flags
from qrover.envs.settings import WorkerSettings
from qrover.envs.simulator import Simulator

SWEEP = "FrozenLake8x8-v1 --method q_learning sarsa --seeds 8 --steps 2e7"
WAIT, WORKERS, ROUNDS = 0.005, 16, 300


def sweep_seconds(arguments: str, cores: int) -> float:
    """The whole command. On one core it runs in one process, which is its fastest there."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with tempfile.TemporaryDirectory() as out:
            options = "--workers", cores * (cores > 1), "--out", out, "--quiet"
            return run_python("-m", "qrover", "sweep", *arguments.split(), *options).seconds
    finally:
        os.sched_setaffinity(0, allowed)


def sweep() -> None:
    qr.train("FrozenLake-v1", method="sarsa", steps=100_000, film=False)  # fills Numba's cache
    one, two = sweep_seconds(SWEEP, 1), sweep_seconds(SWEEP, 2)
    header = ["qrover sweep", "One core, s", "Two cores, s", "Faster by"]
    print_table(header, [[f"`{SWEEP}`", one, two, f"{one / two:.2f}×"]])


class Waiting(gym.Wrapper[Any, Any, Any, Any]):
    steps = 0  # that waited for nothing

    def __init__(self, wait: float = WAIT) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.wait = wait

    def step(self, action: Any) -> Any:
        if self.wait:
            time.sleep(self.wait)
        else:
            Waiting.steps += 1
        return self.env.step(action)


def collection_rate(workers: int) -> float:
    """Steps a second under random actions, once the workers have started."""
    rng = np.random.default_rng(0)

    def act(features: Array, masks: Flags | None) -> tuple[Array, list[int]]:
        chosen = rng.integers(2, size=len(features))
        return chosen, chosen.tolist()

    with Simulator(Waiting) as simulator:
        simulator.start_workers(WorkerSettings(workers=workers))
        collector, steps = Collector(simulator, WORKERS, seed=0), ROUNDS * max(workers, 1)
        collector.collect(act, WORKERS, 0)
        started = time.perf_counter()
        collector.collect(act, steps, WORKERS)
        return steps / (time.perf_counter() - started)


def gymnasium_rate() -> float:
    vector = gym.vector.AsyncVectorEnv([Waiting] * WORKERS, context="spawn", autoreset_mode="SameStep")
    vector.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(ROUNDS, WORKERS))
    started = time.perf_counter()
    for each in actions:
        vector.step(each)
    seconds = time.perf_counter() - started
    vector.close()
    return actions.size / seconds


def workers() -> None:
    alone = collection_rate(0)
    rates = {
        "One process": alone,
        f"`workers={WORKERS}`": collection_rate(WORKERS),
        f"Gymnasium's `AsyncVectorEnv` of {WORKERS}": gymnasium_rate(),
    }
    print_table(
        ["Collecting", "Steps a second", "Faster by"],
        ([k, f"{x:,.0f}", f"{x / alone:.1f}×"] for k, x in rates.items()),
    )


def training() -> None:
    """The run is the same without workers, so its steps are counted there, with no wait."""
    options: dict[str, Any] = {"steps": 10_000, "envs": WORKERS, "episodes": 32, "max_episode_steps": 200}
    started = time.perf_counter()
    run = qr.train(Waiting, workers=WORKERS, film=False, **options)
    seconds = time.perf_counter() - started
    assert qr.train(lambda: Waiting(0.0), film=False, **options).score == run.score
    alone = Waiting.steps * WAIT
    header = [
        "DQN, evaluations and score included",
        "Simulator steps",
        "Their wait, s",
        "With workers, s",
        "Ratio",
    ]
    print_table(header, [["10,000 steps", f"{Waiting.steps:,}", alone, seconds, f"{alone / seconds:.1f}×"]])


def main() -> None:
    run_parts({"sweep": sweep, "workers": workers, "training": training})


if __name__ == "__main__":
    main()
