"""Hyperparameter search by Optuna's TPE sampler (Bergstra et al., 2011), with two kinds of pruning.

Trials run in rounds, and every decision rests only on runs that must be complete by then. So the result
does not depend on the workers or their timing, and resuming is just searching again with runs in hand.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrover.core.errors import InputError, StopTraining, require
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress
from qrover.core.settings import SettingSpec
from qrover.envs.randomisation import ValueRange
from qrover.tuning.configurations import Configuration, SweepPlan
from qrover.tuning.results import SweepResults

if TYPE_CHECKING:
    from optuna import Study, Trial

LOG_SCALE_FROM = 10  # the ratio of a range's ends
SEEDS_GROW_BY = 3  # from one rung of successive halving to the next
THRESHOLDS_AT = (1 / 3, 1 / 2, 3 / 4, 3 / 2, 3)  # shares of a typical run's steps
FEWEST_TO_COMPARE = 4


class PruningThreshold(NamedTuple):
    """A run goes on past `steps` only if it has reached `score`, which is a reward."""

    steps: float
    score: float


# Makes sure that these configurations have been run on these seeds.
RunSeeds = Callable[[Sequence[Configuration], Sequence[int], Sequence[PruningThreshold]], object]


def pruning_callback(thresholds: Sequence[PruningThreshold], measure: str, cost: bool) -> Callback:
    """A callback for training, which stops it at the first threshold that its best evaluation misses."""
    ahead, best = list(thresholds), -math.inf

    def prune(event: Progress) -> None:
        nonlocal best
        if (score := event.figures.get(measure)) is not None:
            best = max(best, signed(score, cost))
        while ahead and event.task == "training" and event.done >= ahead[0].steps:
            threshold = ahead.pop(0)
            if -math.inf < best < threshold.score:
                raise StopTraining

    return prune


class SearchDimension:
    """One searched setting, with its range or its choices."""

    def __init__(self, spec: SettingSpec, given: object) -> None:
        self.name, self.integer = spec.name, spec.type is int
        self.values = ValueRange.of(spec.name, given, None)
        if not self.values.choices and spec.type not in (int, float):
            raise InputError(f"{spec.name} takes a list of choices, not a range.")
        self.extremes: Sequence[object] = self.values.choices or (self.values.low, self.values.high)

    def suggest(self, trial: "Trial") -> object:
        low, high, choices = self.values.low, self.values.high, self.values.choices
        if choices:  # by position, as Optuna cannot store a choice that is a list
            return choices[trial.suggest_categorical(self.name, range(len(choices)))]
        log = low > 0 and round(high / low, 9) >= LOG_SCALE_FROM
        if self.integer:
            return trial.suggest_int(self.name, int(low), int(high), log=log)
        value = trial.suggest_float(self.name, low, high, log=log)
        # Three digits can be read, typed and put in a folder's name.
        decimals = 2 - math.floor(math.log10((value if log else high - low) or 1))
        return min(max(round(value, decimals), low), high)


class HyperparameterSearch:
    """Making one checks the ends of every range, and every choice."""

    def __init__(self, plan: SweepPlan, results: SweepResults) -> None:
        self.plan, self.results, self.settings = plan, results, plan.settings
        self.dimensions = [SearchDimension(plan.specs[name], x) for name, x in sorted(plan.search.items())]
        lowest = {each.name: each.extremes[0] for each in self.dimensions}
        for method, dimension in itertools.product(plan.methods, self.dimensions):
            for value in dimension.extremes:
                plan.check(plan.configuration(method, lowest | {dimension.name: value}))
        self._optuna = require("optuna", "search", "A search")
        self._rungs: dict[int, list[float]] = {}  # by number of seeds, the objectives of all that got so far

    def run(self, run_seeds: RunSeeds) -> None:
        optuna, size = self._optuna, self.settings.round_size
        with self._quietly():
            sampler = optuna.samplers.TPESampler(seed=self.settings.seed, n_startup_trials=max(size, 4))
            study = optuna.create_study(direction="maximize", sampler=sampler)
        for first in range(0, self.settings.trials, size):
            with self._quietly():
                trials = [study.ask() for _ in range(min(size, self.settings.trials - first))]
                suggested = [self._suggest(trial) for trial in trials]
            untried = [each for each in dict.fromkeys(suggested) if each not in self.results.outcomes]
            self._successive_halving(untried, run_seeds)
            objectives = self.results.objectives(suggested)
            with self._quietly():
                for trial, configuration, objective in zip(trials, suggested, objectives, strict=True):
                    self._tell(study, trial, configuration, objective)

    def _suggest(self, trial: "Trial") -> Configuration:
        method = trial.suggest_categorical("method", self.plan.methods)
        return self.plan.configuration(method, {each.name: each.suggest(trial) for each in self.dimensions})

    def _successive_halving(self, survivors: list[Configuration], run_seeds: RunSeeds) -> None:
        """Successive halving (Jamieson and Talwalkar, 2016), with seeds as the resource.

        Each configuration gets one seed, then three, then nine. It goes on only while it reaches the median
        of all that have had as many, in this round or an earlier one.
        """
        seeds, results = self.plan.seeds, self.results
        count, thresholds = (1, self._median_thresholds()) if self.settings.prune else (len(seeds), [])
        while survivors:
            run_seeds(survivors, seeds[:count], thresholds)
            pruned = {each for each in survivors if results.runs_of(each)[0].stopped == "pruned"}
            if count < len(seeds):
                objectives, rung = results.objectives(survivors), self._rungs.setdefault(count, [])
                rung.extend(objectives)
                median = sorted(rung)[len(rung) // 2]
                pruned |= {each for each, x in zip(survivors, objectives, strict=True) if x < median}
            results.pruned |= pruned
            survivors = [each for each in survivors if each not in pruned and count < len(seeds)]
            count, thresholds = count * SEEDS_GROW_BY, []

    def _median_thresholds(self) -> list[PruningThreshold]:
        """The median stopping rule (after Golovin et al., 2017), for the first run of each configuration.

        At a few steps, it asks for the median of the best scores that earlier first runs had by then.
        """
        first_runs = [self.results.runs_of(each)[0] for each in self.results.outcomes]
        evaluated = [run for run in first_runs if run.curve.steps.size]
        lengths = [run.steps or 0 for run in evaluated if run.stopped != "pruned"]
        if len(evaluated) < FEWEST_TO_COMPARE or not lengths:
            return []
        steps = np.median(lengths) * np.array(THRESHOLDS_AT)
        best = [run.curve.best_so_far().at(steps) for run in evaluated]
        medians = np.sort(np.nan_to_num(best, nan=-math.inf), axis=0)[(len(best) - 1) // 2]
        return list(map(PruningThreshold, steps.tolist(), medians.tolist()))

    def _tell(self, study: "Study", trial: "Trial", configuration: Configuration, objective: float) -> None:
        """TPE ranks a pruned trial by how far it got. It ignores failures, so they are told as pruned."""
        if math.isfinite(objective) and configuration not in self.results.pruned:
            study.tell(trial, objective)
            return
        if math.isfinite(objective):
            runs = self.results.runs_of(configuration)
            trial.report(objective, step=0 if runs[0].stopped == "pruned" else len(runs))
        study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        logging = self._optuna.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
