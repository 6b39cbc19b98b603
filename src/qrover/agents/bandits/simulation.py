"""Many runs of bandits whose arms are known, to compare methods."""

import dataclasses
import math
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from qrover.agents.bandits.rules import ARM, THOMPSON, Rule, beta_of, pick, rank, record, rule_of
from qrover.agents.bandits.settings import Method, Simulating
from qrover.agents.bandits.theory import lai_robbins
from qrover.api.results.simulation import CURVES, Simulation
from qrover.core.arrays import Array, Arrays, Floats, Indices
from qrover.core.concurrency import core_count
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.jit import kernel
from qrover.core.labels import distinct_labels
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.core.seeds import random_stream
from qrover.core.serialization import as_text, made_distinct
from qrover.core.settings import finite_number

POINTS = 200  # of each curve
WORK_A_CALL = 500_000  # pulls × arms
MOST_BLOCKS = 1_000
RUNS_AT_ONCE = 1_000


def simulate(
    arms: Mapping[Any, float] | Iterable[float] | None = None,
    *,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Simulation:
    """Run each `method` for `pulls` pulls, `runs` times, on `arms`: their means, in a list or by name.

    Rewards are Bernoulli, or Gaussian with `noise`. `testbed=10` is the textbook's ten-armed testbed
    instead. `settings` are the flags of `qrover bandit --help`, with underscores.
    """
    chosen = _completed(Simulating.of(settings, "simulate"), arms is not None)
    named = {} if arms is None else _named(arms)
    bound = lai_robbins(named.values(), chosen.noise) if named else None
    experiment = _Experiment(chosen, np.array(list(named.values())))
    with progress_reporter(callback, progress) as notify:
        columns = experiment.run(notify)
    if bound is not None:
        columns["lai_robbins"] = bound * np.log(columns["pull"])
    return Simulation(chosen, named, experiment.best_mean, bound, columns)


def _completed(settings: Simulating, has_arms: bool) -> Simulating:
    if has_arms == bool(settings.testbed):
        raise InputError("Give either the arms' means, such as 0.1 0.5 0.9, or a testbed, such as 10.")
    if not settings.method:
        raise InputError("Name at least one method.")
    changes: dict[str, Any] = {"method": tuple(dict.fromkeys(settings.method))}
    if settings.testbed or settings.gaussian:
        changes["noise"] = settings.noise or 1.0
    if settings.testbed and settings.initial_value is None:
        changes["initial_value"] = 0.0  # the mean of the means
    return dataclasses.replace(settings, **changes)


def _named(arms: Mapping[Any, float] | Iterable[float]) -> dict[str, float]:
    if isinstance(arms, str) or not isinstance(arms, Iterable):
        raise InputError(
            f"arms are their means, in a list or by name, not {arms!r}. For a testbed, give testbed=."
        )
    means = dict(arms if isinstance(arms, Mapping) else enumerate(arms))
    names = made_distinct([as_text(name) for name in distinct_labels(means, "arms")])
    return {
        name: finite_number(x, f"the mean of arm {name}")
        for name, x in zip(names, means.values(), strict=True)
    }


class _Experiment:
    """Runs are dealt into blocks, each with its own random stream, so threads never change the result."""

    def __init__(self, settings: Simulating, means: Floats) -> None:
        self.settings, self.means, self.width = settings, means, settings.testbed or len(means)
        self.points = np.unique(np.ceil(np.linspace(0, settings.pulls, POINTS + 1)[1:])).astype(np.int64)
        size = max(WORK_A_CALL // (settings.pulls * self.width), math.ceil(settings.runs / MOST_BLOCKS))
        self.blocks = [
            range(first, min(first + size, settings.runs)) for first in range(0, settings.runs, size)
        ]
        self.best_mean = 0.0
        self._done: dict[tuple[str, int], int] = {}  # pulls, by job
        self._stop = threading.Event()

    def run(self, notify: Callback) -> Arrays:
        settings, columns = self.settings, {"pull": self.points}
        with ThreadPoolExecutor(core_count()) as pool:
            try:
                jobs = {
                    x: [pool.submit(self._block, x, runs) for runs in self.blocks] for x in settings.method
                }
                waiting = {job for each in jobs.values() for job in each}
                while waiting:
                    waiting = wait(waiting, 0.1).not_done
                    total = settings.pulls * settings.runs * len(jobs)
                    notify(Progress("simulating", sum(list(self._done.values())), total))
            finally:
                self._stop.set()
        for method, blocks in jobs.items():
            parts = zip(*(job.result() for job in blocks), strict=True)
            sums, squares, best = (np.sum(part, axis=0) for part in parts)
            self.best_mean = float(best) / settings.runs
            columns |= self._curves(method, sums, squares)
        return columns

    def _block(self, method: Method, runs: range) -> tuple[Floats, Floats, float]:
        """Over some runs: the sums of the curves, of their squares, and of the best means."""
        settings, (sums, squares), best = self.settings, np.zeros((2, len(CURVES), len(self.points))), 0.0
        rng, tasks = (
            random_stream(settings.seed, method, runs.start),
            random_stream(settings.seed, "tasks", runs.start),
        )
        at_once = min(RUNS_AT_ONCE, max(1, WORK_A_CALL // self.width))
        for first in runs[::at_once]:
            shape = min(at_once, runs.stop - first), self.width
            means = tasks.standard_normal(shape) if settings.testbed else np.tile(self.means, (shape[0], 1))
            curves = self._runs(method, means, rng, (method, first))
            sums, squares = sums + curves.sum(axis=1), squares + (curves**2).sum(axis=1)
            best += means.max(axis=1).sum()
        return sums, squares, float(best)

    def _runs(self, method: Method, means: Floats, rng: np.random.Generator, job: tuple[str, int]) -> Floats:
        """Each curve of each run."""
        arms, (lost, hits) = np.zeros(means.shape, ARM), np.zeros((2, len(means), len(self.points)))
        rule, pulls, stride = (
            rule_of(method, self.settings),
            self.settings.pulls,
            max(1, WORK_A_CALL // means.size),
        )
        gaps, lengths = means.max(axis=1, keepdims=True) - means, np.diff(self.points, prepend=0)
        for first in range(0, pulls, stride):
            if self._stop.is_set():
                break
            last = min(first + stride, pulls)
            _pull(arms, rule, means, gaps, rng, first, last, self.points, lost, hits)
            self._done[job] = last * len(means)
        return np.stack(
            [lost.cumsum(axis=1), hits / lengths, means.max(axis=1, keepdims=True) - lost / lengths]
        )

    def _curves(self, method: str, sums: Floats, squares: Floats) -> Arrays:
        runs, mean = self.settings.runs, sums / self.settings.runs
        margin = np.full_like(mean, np.inf)
        if runs > 1:
            error = np.sqrt(np.maximum(squares / runs - mean**2, 0) / (runs - 1))
            margin = error * Estimate.around(0, 1, runs, self.settings.confidence).high
        ends = {"": mean, "_low": mean - margin, "_high": mean + margin}
        return {f"{method}_{curve}{end}": x[i] for i, curve in enumerate(CURVES) for end, x in ends.items()}


@kernel
def _pull(
    arms: Array,
    rule: Rule,
    means: Floats,
    gaps: Floats,
    rng: np.random.Generator,
    first: int,
    last: int,
    points: Indices,
    lost: Floats,
    hits: Floats,
) -> None:
    """Make pulls `first` up to `last` of each run, adding up regret and best pulls between `points`."""
    for run in range(len(arms)):
        own, point = arms[run], 0
        for pull in range(first, last):
            while pull >= points[point]:
                point += 1
            if rule.method == THOMPSON and pull >= len(own):
                arm = _thompson(own, rule, rng)
            else:
                rank(own, rule)
                arm = pick(own, rng.random())
            mean = means[run, arm]
            if rule.gaussian:
                record(own, arm, mean + rule.noise * rng.standard_normal())
            else:
                record(own, arm, 1.0 if rng.random() < mean else 0.0)
            lost[run, point] += gaps[run, arm]
            hits[run, point] += gaps[run, arm] == 0


@kernel
def _thompson(arms: Array, rule: Rule, rng: np.random.Generator) -> int:
    """No chance has to be reported here, and drawing from the beliefs is quicker than integrating them."""
    best, highest = 0, -math.inf
    for index in range(len(arms)):
        arm = arms[index]
        if rule.gaussian:
            draw = arm["mean"] + rule.noise / math.sqrt(arm["pulls"]) * rng.standard_normal()
        else:
            a, b = beta_of(arm)
            draw = rng.standard_gamma(a) / rng.standard_gamma(b)  # the odds of a Beta draw
        if draw > highest:
            best, highest = index, draw
    return best
