"""What each run came to, and the ranking that follows."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Floats
from qrover.core.estimate import Estimate
from qrover.storage.record import Record
from qrover.training.history import last_value
from qrover.tuning.design import Configuration
from qrover.tuning.statistics import bootstrap, interquartile_mean

CURVES, CURVE_POINTS = 6, 100
_NO_CURVE = np.empty((2, 0))


class Outcome(NamedTuple):
    """One run. A failed one has an `error`, and no figures."""

    score: float = math.nan
    steps: int | None = None
    seconds: float | None = None
    stopped: str = "failed"
    error: str | None = None
    curve: Floats = _NO_CURVE  # the steps of its trials, and their scores

    @classmethod
    def of(cls, record: Record, measure: str = "score") -> "Outcome":
        """`measure` is the column of the history that runs are judged by."""
        result, history = record.result, record.history
        scores = history.get(measure, history["steps"] * math.nan)
        curve = np.array([history["steps"], scores])[:, np.isfinite(scores)]
        stopped = "pruned" if result["stopped"] == "callback" else result["stopped"]
        value = last_value(history) if measure == "value" else None
        score = Estimate.from_dict(result["score"]).mean if value is None else value
        return cls(score, result["steps"], result["seconds"], stopped, None, curve)


def held(steps: Floats, values: Floats, at: Floats) -> Floats:
    """The latest value at each of these steps; NaN before the first."""
    return np.append(math.nan, values)[steps.searchsorted(at, "right")]


class Standing(NamedTuple):
    """A configuration's figures over its finished runs. `steps` and `seconds` are medians."""

    name: str
    settings: dict[str, Any]  # the method and what was swept, as keywords of `train`
    score: Estimate | None
    failed: int
    pruned: bool
    steps: float | None
    seconds: float | None


class Ledger:
    """`sign` is -1 where scores are costs."""

    def __init__(self, seeds: Sequence[int], sign: float, confidence: float) -> None:
        self.seeds, self.sign, self.confidence = seeds, sign, confidence
        self.outcomes: dict[Configuration, dict[int, Outcome]] = {}
        self.pruned: set[Configuration] = set()

    def of(self, configuration: Configuration, seeds: Sequence[int] | None = None) -> list[Outcome]:
        """In the order of the seeds, whenever each finished. By default, those that choose the winner."""
        known = self.outcomes.get(configuration, {})
        return [known[seed] for seed in (self.seeds if seeds is None else seeds) if seed in known]

    def merits(self, configurations: Sequence[Configuration]) -> list[float]:
        """Higher is better. A failed run counts as the worst of all, or failing would hide the bad seeds."""
        scores = [self.sign * run.score for each in self.outcomes for run in self.of(each) if not run.error]
        worst, merits = min(scores, default=-math.inf), []
        for runs in map(self.of, configurations):
            counted = [worst if run.error else self.sign * run.score for run in runs]
            merits.append(float(interquartile_mean(counted)) if any(not x.error for x in runs) else -math.inf)
        return merits

    def ranked(self) -> list[Configuration]:
        """Best first. Ties go to fewer failures, and then to fewer steps."""
        merits = dict(zip(self.outcomes, self.merits(list(self.outcomes)), strict=True))

        def place(each: Configuration) -> tuple[Any, ...]:
            runs = self.of(each)
            failed, steps = sum(bool(run.error) for run in runs), sum(run.steps or 0 for run in runs)
            return failed == len(runs), each in self.pruned, -len(runs), -merits[each], failed, steps

        return sorted(self.outcomes, key=place)

    def standing(self, configuration: Configuration, seeds: Sequence[int] | None = None) -> Standing:
        runs = self.of(configuration, seeds)
        finished = [run for run in runs if not run.error]
        return Standing(
            configuration.name,
            {"method": configuration.keywords["method"], **configuration.swept},
            bootstrap([run.score for run in finished], self.confidence) if finished else None,
            len(runs) - len(finished),
            configuration in self.pruned,
            statistics.median(run.steps or 0 for run in finished) if finished else None,
            statistics.median(run.seconds or 0 for run in finished) if finished else None,
        )

    def rows(self) -> list[dict[str, Any]]:
        choosing = set(self.seeds)
        return [
            {"configuration": each.name, "seed": seed, "fresh": seed not in choosing}
            | {name: x for name, x in run._asdict().items() if name != "curve"}
            | {"folder": None if run.error else each.folder(seed)}
            for each, runs in self.outcomes.items()
            for seed, run in sorted(runs.items())
        ]

    def curves(self, ranked: Sequence[Configuration]) -> Arrays:
        """For the leaders, the interquartile mean of the trial scores. An ended run keeps its last."""
        curves = {each.name: [x.curve for x in self.of(each) if x.curve.size] for each in ranked[:CURVES]}
        ends = {name: max(curve[0, -1] for curve in runs) for name, runs in curves.items() if runs}
        spaced = [np.linspace(0, end, CURVE_POINTS // len(set(ends.values())) + 1) for end in ends.values()]
        steps = np.unique(np.concatenate([[0], *spaced]).round().astype(int))
        columns: Arrays = {"steps": steps}
        for name, end in ends.items():
            scores = np.array([held(curve[0], curve[1], steps) for curve in curves[name]]).T
            known = np.isfinite(scores).all(axis=1) & (steps <= end)
            columns[name] = np.where(known, interquartile_mean(scores), math.nan)
        return columns
