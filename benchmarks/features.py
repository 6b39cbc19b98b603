"""Linear policies with default settings: `python -m benchmarks.features [tetris mountain-car cart-pole]`."""

import statistics
import time
from collections.abc import Iterable

import qrover as qr
from benchmarks.harness import print_table, run_parts

TETRIS_SEEDS, SEEDS = range(5), range(10)
GAMES = 1_000


def tetris_row(seed: int) -> list[object]:
    wall, cpu = time.perf_counter(), time.process_time()
    run = qr.train("tetris", seed=seed, episodes=GAMES)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return [seed, run.score, f"{run.steps:,}", wall, cpu]


def tetris(seeds: Iterable[int] = TETRIS_SEEDS) -> None:
    header = ["seed", f"lines, over {GAMES:,} fresh games", "pieces in training", "wall (s)", "CPU (s)"]
    print_table(header, map(tetris_row, seeds))


def threshold_row(problem: str, method: str) -> list[object]:
    """A seed counts only if its score on fresh episodes is at the threshold too."""
    runs, seconds = [], []
    for seed in SEEDS:
        started = time.process_time()
        runs.append(qr.train(problem, method=method, seed=seed))
        seconds.append(time.process_time() - started)
    scores, steps = [run.score.mean for run in runs], [run.steps for run in runs]
    solved = sum(run.stopped == "target" and run.score.mean >= run.target for run in runs)
    return [
        problem,
        method,
        f"{runs[0].target:g}",
        f"{solved} of {len(runs)}",
        f"{min(scores):.1f} to {max(scores):.1f}",
        f"{statistics.median(steps):,.0f} ({max(steps):,})",
        statistics.median(seconds),
    ]


def threshold(problem: str, method: str) -> None:
    header = ["problem", "method", "threshold", "solved", "scores", "median steps (most)", "median CPU (s)"]
    print_table(header, [threshold_row(problem, method)])


def main() -> None:
    run_parts(
        {
            "tetris": tetris,
            "mountain-car": lambda: threshold("MountainCar-v0", "linear_q"),
            "cart-pole": lambda: threshold("CartPole-v1", "cross_entropy"),
        }
    )


if __name__ == "__main__":
    main()
