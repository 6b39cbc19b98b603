"""What each run came to, and the ranking of configurations by the interquartile mean over their seeds.

Scores are held as rewards. Costs are negated as a run's record comes in, and again as figures go out.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Arrays, Floats
from qrover.core.estimate import Estimate
from qrover.core.objective import signed
from qrover.core.serialization import JsonObject
from qrover.storage.record import Record, recorded_value

if TYPE_CHECKING:  # opening a saved sweep needs none of the methods
    from qrover.tuning.configurations import Configuration

RESAMPLES, FEWEST_RESAMPLES, MOST_DRAWS = 4_000, 200, 4_000_000
MOST_CURVES, CURVE_POINTS = 6, 100
FEWEST_EVALUATIONS = 6  # for a curve


def interquartile_mean(scores: ArrayLike) -> Floats:
    """Along the last axis, the mean without the best and the worst quarter, each rounded down.

    One freak run cannot move it (Agarwal et al., 2021).
    """
    ordered = np.sort(np.asarray(scores, float))
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


@dataclass(frozen=True)
class ScoreOverSeeds(Estimate):
    """The interquartile mean of the scores of `count` runs. They are `identical` if all gave the same."""

    identical: bool = False

    @classmethod
    def bootstrap(cls, scores: Sequence[float], confidence: float = 0.95) -> Self:
        """With an interval from resampling the seeds (Efron, 1979). The same scores give the same one.

        Percentiles of the resamples follow a skew, but are far too narrow for a handful of seeds. So each
        end is the further of the percentile and of Student's limit on the bootstrap's standard error.
        """
        values = np.sort(np.asarray(scores, float))
        count, centre = len(values), float(interquartile_mean(values))
        if count == 1:
            return cls(centre, -math.inf, math.inf, count, confidence)
        if _are_identical(scores):
            return cls(centre, centre, centre, count, confidence, identical=True)
        resamples = min(RESAMPLES, max(FEWEST_RESAMPLES, MOST_DRAWS // count))
        means = interquartile_mean(np.random.default_rng(0).choice(values, (resamples, count)))
        low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
        standard_error = float(means.std()) * math.sqrt(count / (count - 1))
        student = Estimate.around(centre, standard_error, count, confidence)
        return cls(centre, min(low, student.low), max(high, student.high), count, confidence)

    @classmethod
    def from_saved(cls, saved: JsonObject, scores: Sequence[float]) -> Self:
        """A folder keeps a plain estimate, and the `scores` of the runs behind it."""
        return cls.from_dict(saved | {"identical": _are_identical(scores)})

    def as_dict(self) -> JsonObject:
        return {each.name: getattr(self, each.name) for each in fields(Estimate)}

    def text_parts(self) -> tuple[str, str]:
        if not (self.identical or _are_identical([self.low, self.high])):
            return super().text_parts()
        # Where only a few seeds differ, the interquartile mean of every resample leaves them out.
        return f"{self.mean:z,.6g}", f"{'all' if self.identical else 'most'} seeds gave the same"


def _are_identical(scores: Sequence[float]) -> bool:
    """Sums in another order differ by rounding."""
    return len(scores) > 1 and math.isclose(min(scores), max(scores), rel_tol=1e-13)


class LearningCurve(NamedTuple):
    """The scores of a run's evaluations during training."""

    steps: Floats = np.empty(0)
    scores: Floats = np.empty(0)

    def at(self, steps: Floats) -> Floats:
        """The latest score at each of these steps; NaN before the first."""
        return np.append(math.nan, self.scores)[self.steps.searchsorted(steps, "right")]

    def best_so_far(self) -> "LearningCurve":
        return self._replace(scores=np.maximum.accumulate(self.scores))


class RunOutcome(NamedTuple):
    """One run. A failed one has an `error`, and no figures."""

    score: float = math.nan
    steps: int | None = None
    seconds: float | None = None
    stopped: str = "failed"
    error: str | None = None
    curve: LearningCurve = LearningCurve()
    exploring: LearningCurve = LearningCurve()  # the returns of the episodes that trained it

    @classmethod
    def of(cls, record: Record, measure: str) -> "RunOutcome":
        """`measure` is the column of the history that ranks the runs."""
        result, history = record.result, record.history
        value = recorded_value(record) if measure == "value" else None
        score = (value or Estimate.from_dict(result["score"])).mean

        def curve(column: str) -> LearningCurve:
            known = np.isfinite(scores := history.get(column, history["steps"] * math.nan))
            return LearningCurve(history["steps"][known], signed(scores[known], result["cost"]))

        return cls(
            score=signed(score, result["cost"]),
            steps=result["steps"],
            seconds=result["seconds"],
            stopped="pruned" if result["stopped"] == "callback" else result["stopped"],
            curve=curve(measure),
            exploring=curve("return") if measure == "score" else LearningCurve(),
        )


class ConfigurationSummary(NamedTuple):
    """A configuration's figures over its finished runs. `steps` and `seconds` are medians."""

    name: str
    settings: JsonObject  # the method and what was swept, as keywords of `train`
    score: ScoreOverSeeds | None
    failed: int
    pruned: bool
    steps: float | None
    seconds: float | None


class SweepResults:
    """The outcomes so far, by configuration and seed. Those of the `seeds` choose the winner."""

    def __init__(self, seeds: Sequence[int], *, cost: bool = False, confidence: float = 0.95) -> None:
        self.seeds, self.cost, self.confidence = seeds, cost, confidence
        self.outcomes: dict[Configuration, dict[int, RunOutcome]] = {}
        self.pruned: set[Configuration] = set()

    def runs_of(self, configuration: "Configuration", seeds: Sequence[int] | None = None) -> list[RunOutcome]:
        """In the order of the seeds, whenever each finished. By default, those that choose the winner."""
        known = self.outcomes.get(configuration, {})
        return [known[seed] for seed in (self.seeds if seeds is None else seeds) if seed in known]

    def objectives(self, configurations: Sequence["Configuration"]) -> list[float]:
        """What the sweep maximises: the interquartile mean, with a failed run as the worst of all runs.

        If failed runs were left out, failing would hide a configuration's bad seeds.
        """
        finished = [run.score for each in self.outcomes for run in self.runs_of(each) if not run.error]
        worst = min(finished, default=-math.inf)

        def objective(runs: list[RunOutcome]) -> float:
            if all(run.error for run in runs):
                return -math.inf
            return float(interquartile_mean([worst if run.error else run.score for run in runs]))

        return [objective(self.runs_of(each)) for each in configurations]

    def ranked(self) -> list["Configuration"]:
        """Best first, of those that had the most seeds. Ties go to fewer failures, and then fewer steps."""
        objectives = dict(zip(self.outcomes, self.objectives(list(self.outcomes)), strict=True))

        def rank(each: "Configuration") -> tuple[float, ...]:
            runs = self.runs_of(each)
            failed, steps = sum(bool(run.error) for run in runs), sum(run.steps or 0 for run in runs)
            return failed == len(runs), each in self.pruned, -len(runs), -objectives[each], failed, steps

        return sorted(self.outcomes, key=rank)

    def best_seed(self, configuration: "Configuration") -> int | None:
        """Of all its finished runs, those on fresh seeds too."""
        runs = self.outcomes[configuration]
        finished = [seed for seed in sorted(runs) if not runs[seed].error]
        return max(finished, key=lambda seed: runs[seed].score, default=None)

    def summary(
        self, configuration: "Configuration", seeds: Sequence[int] | None = None
    ) -> ConfigurationSummary:
        runs = self.runs_of(configuration, seeds)
        finished = [run for run in runs if not run.error]
        scores = [signed(run.score, self.cost) for run in finished]
        return ConfigurationSummary(
            name=configuration.name,
            settings={"method": configuration.method, **configuration.swept},
            score=ScoreOverSeeds.bootstrap(scores, self.confidence) if finished else None,
            failed=len(runs) - len(finished),
            pruned=configuration in self.pruned,
            steps=statistics.median(run.steps or 0 for run in finished) if finished else None,
            seconds=statistics.median(run.seconds or 0 for run in finished) if finished else None,
        )

    def rows(self) -> list[JsonObject]:
        """One for each run."""
        choosing = set(self.seeds)
        return [
            {
                "configuration": configuration.name,
                "seed": seed,
                "fresh": seed not in choosing,
                "score": signed(run.score, self.cost),
                "steps": run.steps,
                "seconds": run.seconds,
                "stopped": run.stopped,
                "error": run.error,
                "folder": None if run.error else configuration.folder(seed),
            }
            for configuration, runs in self.outcomes.items()
            for seed, run in sorted(runs.items())
        ]

    def learning_curves(self, ranked: Sequence["Configuration"]) -> Arrays:
        """For the leaders, the interquartile mean of the runs' curves. An ended run keeps its last score.

        The runs of a lone configuration have a curve each. Short runs are drawn by their training episodes.
        """
        groups = {each.name: self.runs_of(each) for each in ranked[:MOST_CURVES]}
        if len(ranked) == 1:
            groups = {f"seed {x}": self.runs_of(ranked[0], [x]) for x in self.seeds[: 2 * MOST_CURVES]}
        finished = [run for runs in groups.values() for run in runs if not run.error]
        short = all(run.exploring.steps.size for run in finished) and (
            np.median([run.curve.steps.size for run in finished] or 0) < FEWEST_EVALUATIONS
        )
        curves = {
            name + ", while exploring" * bool(short): [
                curve for run in runs if (curve := run.exploring if short else run.curve).steps.size
            ]
            for name, runs in groups.items()
        }
        ends = {name: max(curve.steps[-1] for curve in runs) for name, runs in curves.items() if runs}
        spaced = [np.linspace(0, end, CURVE_POINTS // len(set(ends.values())) + 1) for end in ends.values()]
        steps = np.unique(np.concatenate([[0], *spaced]).round().astype(int))
        columns: Arrays = {"steps": steps}
        for name, end in ends.items():
            scores = signed(np.array([curve.at(steps) for curve in curves[name]]).T, self.cost)
            known = np.isfinite(scores).all(axis=1) & (steps <= end)
            columns[name] = np.where(known, interquartile_mean(scores), math.nan)
        return columns
