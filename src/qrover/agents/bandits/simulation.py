"""Many runs of bandits whose arms are known, to compare the methods' regret."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from qrover.agents.bandits.rules import (
    ARM,
    THOMPSON,
    BanditRule,
    rule_of,
    sample_arm,
    set_index_probabilities,
    thompson_sample,
    update_arm,
)
from qrover.agents.bandits.settings import CURVES, BanditMethod, SimulationSettings
from qrover.core.arrays import Array, Arrays, Floats, Indices
from qrover.core.concurrency import core_count
from qrover.core.estimate import Estimate
from qrover.core.jit import borrowed, kernel
from qrover.core.progress import Callback, Progress
from qrover.core.seeds import random_stream

POINTS = 200  # of each curve
WORK_PER_CALL = 500_000  # pulls × arms
MOST_BLOCKS = 1_000
RUNS_AT_ONCE = 1_000


class BanditRuns(NamedTuple):
    """Runs that are under way, with a row for each."""

    arms: Array
    means: Floats  # the true ones
    gaps: Floats  # from each mean to the best
    regret: Floats  # between one point of the curves and the next
    best_pulls: Floats  # likewise


class BanditExperiment:
    """Runs are split into blocks, each with its own random stream, so threads never change the result.

    `means` is empty for a testbed, whose means are drawn for each run.
    """

    def __init__(self, settings: SimulationSettings, means: Floats) -> None:
        self.settings, self.means, self.arm_count = settings, means, settings.testbed or len(means)
        self.points = np.unique(np.ceil(np.linspace(0, settings.pulls, POINTS + 1)[1:])).astype(np.int64)
        size = max(WORK_PER_CALL // (settings.pulls * self.arm_count), math.ceil(settings.runs / MOST_BLOCKS))
        self.blocks = [
            range(first, min(first + size, settings.runs)) for first in range(0, settings.runs, size)
        ]
        self._pulls_done: dict[tuple[str, int], int] = {}  # by method and first run
        self._stop = threading.Event()

    def run(self, notify: Callback) -> tuple[Arrays, float]:
        """The columns of the history, and the mean of the runs' best means."""
        settings, columns = self.settings, {"pull": self.points}
        total = settings.pulls * settings.runs * len(settings.method)
        with ThreadPoolExecutor(core_count()) as pool:
            try:
                jobs = {
                    method: [pool.submit(self._run_block, method, runs) for runs in self.blocks]
                    for method in settings.method
                }
                waiting = {job for each in jobs.values() for job in each}
                while waiting:
                    waiting = wait(waiting, 0.1).not_done
                    notify(Progress("simulating", sum(list(self._pulls_done.values())), total))
            finally:
                self._stop.set()
        for method, blocks in jobs.items():
            parts = zip(*(job.result() for job in blocks), strict=True)
            sums, squares, best = (np.sum(part, axis=0) for part in parts)
            columns |= self._columns(method, sums, squares)
        return columns, float(best) / settings.runs

    def _run_block(self, method: BanditMethod, runs: range) -> tuple[Floats, Floats, float]:
        """Over some runs: the sums of the curves, of their squares, and of the best means."""
        settings, (sums, squares), best = self.settings, np.zeros((2, len(CURVES), len(self.points))), 0.0
        rng = random_stream(settings.seed, method, runs.start)
        tasks = random_stream(settings.seed, "tasks", runs.start)  # the same for every method
        at_once = min(RUNS_AT_ONCE, max(1, WORK_PER_CALL // self.arm_count))
        for first in runs[::at_once]:
            shape = min(at_once, runs.stop - first), self.arm_count
            means = tasks.standard_normal(shape) if settings.testbed else np.tile(self.means, (shape[0], 1))
            curves = self._curves(method, means, rng, first)
            sums, squares = sums + curves.sum(axis=1), squares + (curves**2).sum(axis=1)
            best += math.fsum(means.max(axis=1))
        return sums, squares, float(best)

    def _curves(
        self, method: BanditMethod, means: Floats, rng: np.random.Generator, first_run: int
    ) -> Floats:
        """Each of the CURVES of each run."""
        best, (regret, best_pulls) = (
            means.max(axis=1, keepdims=True),
            np.zeros((2, len(means), len(self.points))),
        )
        runs = BanditRuns(
            arms=np.zeros(means.shape, ARM),
            means=means,
            gaps=best - means,
            regret=regret,
            best_pulls=best_pulls,
        )
        rule, pulls = rule_of(method, self.settings), self.settings.pulls
        stride, lengths = max(1, WORK_PER_CALL // means.size), np.diff(self.points, prepend=0)
        for first in range(0, pulls, stride):
            if self._stop.is_set():
                break
            last = min(first + stride, pulls)
            _pull(runs, rule, rng, first, last, self.points)
            self._pulls_done[method, first_run] = last * len(means)
        return np.stack([regret.cumsum(axis=1), best_pulls / lengths, best - regret / lengths])

    def _columns(self, method: str, sums: Floats, squares: Floats) -> Arrays:
        runs, mean = self.settings.runs, sums / self.settings.runs
        margin = np.full_like(mean, np.inf)
        if runs > 1:
            error = np.sqrt(np.maximum(squares / runs - mean**2, 0) / (runs - 1))
            margin = error * Estimate.around(0, 1, runs, self.settings.confidence).high
        ends = {"": mean, "_low": mean - margin, "_high": mean + margin}
        return {f"{method}_{curve}{end}": x[i] for i, curve in enumerate(CURVES) for end, x in ends.items()}


@kernel
def _pull(
    runs: BanditRuns, rule: BanditRule, rng: np.random.Generator, first: int, last: int, points: Indices
) -> None:
    """Make pulls `first` up to `last` of each run.

    No probability has to be reported here, so Thompson sampling draws from the posteriors, which is quicker
    than integrating them.
    """
    all_arms = borrowed(runs.arms)
    for run in range(len(all_arms)):
        arms, point = all_arms[run], 0
        for pull in range(first, last):
            while pull >= points[point]:
                point += 1
            if rule.method == THOMPSON and pull >= len(arms):
                arm = thompson_sample(arms, rule, rng)
            else:
                set_index_probabilities(arms, rule)
                arm = sample_arm(arms, rng.random())
            mean = runs.means[run, arm]
            if rule.gaussian:
                update_arm(arms, arm, mean + rule.noise * rng.standard_normal())
            else:
                update_arm(arms, arm, 1.0 if rng.random() < mean else 0.0)
            runs.regret[run, point] += runs.gaps[run, arm]
            runs.best_pulls[run, point] += runs.gaps[run, arm] == 0
