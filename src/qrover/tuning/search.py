"""A search of the settings by Optuna's TPE sampler, which gives up early on poor configurations.

Trials run in rounds, and every decision rests only on runs that must be complete by then. So the result
does not depend on the workers or their timing, and resuming is just searching again with runs in hand.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrover.core.errors import InputError, require
from qrover.core.settings import SettingSpec
from qrover.envs.randomisation import ValueRange
from qrover.tuning.design import Configuration, Design
from qrover.tuning.job import Hurdles
from qrover.tuning.ledger import Ledger, held

LOG_SCALE_FROM = 10  # the ratio of a range's ends
SEEDS_GROW_BY = 3
HURDLES_AT = (1 / 3, 1 / 2, 3 / 4, 3 / 2, 3)  # shares of a typical run's steps
FEWEST_TO_COMPARE = 4

# Makes sure that these configurations have been run on these seeds.
Runner = Callable[[Sequence[Configuration], Sequence[int], Hurdles], object]


class Axis(NamedTuple):
    """One searched setting."""

    name: str
    spread: ValueRange
    whole: bool = False

    @classmethod
    def of(cls, field: SettingSpec, given: Any) -> "Axis":
        spread = ValueRange.of(field.name, given, None)
        if not spread.choices and field.type not in (int, float):
            raise InputError(f"{field.name} takes a list of choices, not a range.")
        return cls(field.name, spread, field.type is int)

    @property
    def extremes(self) -> Sequence[Any]:
        return self.spread.choices or self.spread[:2]

    def suggest(self, trial: Any) -> Any:
        low, high, choices = self.spread
        if choices:  # by position, as Optuna stores no list
            return choices[trial.suggest_categorical(self.name, range(len(choices)))]
        log = low > 0 and round(high / low, 9) >= LOG_SCALE_FROM
        if self.whole:
            return trial.suggest_int(self.name, int(low), int(high), log=log)
        value = trial.suggest_float(self.name, low, high, log=log)
        # Three digits can be read, typed and put in a folder's name.
        decimals = 2 - math.floor(math.log10((value if log else high - low) or 1))
        return min(max(round(value, decimals), low), high)


class Search:
    def __init__(self, design: Design, ledger: Ledger) -> None:
        self.design, self.ledger, self.settings = design, ledger, design.settings
        self.axes = [Axis.of(design.fields[name], given) for name, given in sorted(design.search.items())]
        usual = {axis.name: axis.extremes[0] for axis in self.axes}
        for method, axis in itertools.product(design.methods, self.axes):
            for value in axis.extremes:
                design.check(design.configuration(method, usual | {axis.name: value}))
        self._optuna = require("optuna", "search", "A search")
        self._merits: dict[int, list[float]] = {}  # of every configuration that has had so many seeds

    def run(self, runner: Runner) -> None:
        optuna, size = self._optuna, self.settings.round_size
        with self._quietly():
            sampler = optuna.samplers.TPESampler(seed=self.settings.seed, n_startup_trials=max(size, 4))
            study = optuna.create_study(direction="maximize", sampler=sampler)
        for first in range(0, self.settings.trials, size):
            with self._quietly():
                trials = [study.ask() for _ in range(min(size, self.settings.trials - first))]
                suggested = [self._suggest(trial) for trial in trials]
            self._race(
                [each for each in dict.fromkeys(suggested) if each not in self.ledger.outcomes], runner
            )
            with self._quietly():
                for told in zip(trials, suggested, self.ledger.merits(suggested), strict=True):
                    self._tell(study, *told)

    def _suggest(self, trial: Any) -> Configuration:
        method = trial.suggest_categorical("method", self.design.methods)
        return self.design.configuration(method, {axis.name: axis.suggest(trial) for axis in self.axes})

    def _race(self, racing: list[Configuration], runner: Runner) -> None:
        """One seed each, then three, then nine: only those that reach the median so far go on."""
        seeds, prune = self.design.seeds, self.settings.prune
        count, hurdles = (1, self._hurdles()) if prune else (len(seeds), ())
        while racing:
            runner(racing, seeds[:count], hurdles)
            behind = {each for each in racing if self.ledger.of(each)[0].stopped == "pruned"}
            if count < len(seeds):
                merits = self.ledger.merits(racing)
                self._merits.setdefault(count, []).extend(merits)
                bar = sorted(self._merits[count])[len(self._merits[count]) // 2]
                behind |= {each for each, merit in zip(racing, merits, strict=True) if merit < bar}
            self.ledger.pruned |= behind
            racing = [each for each in racing if each not in behind and count < len(seeds)]
            count, hurdles = count * SEEDS_GROW_BY, ()

    def _hurdles(self) -> Hurdles:
        """The median of the best score that earlier trials had reached, at a few points of a first run."""
        firsts = [run for each in self.ledger.outcomes if (run := self.ledger.of(each)[0]).curve.size]
        lengths = [run.steps or 0 for run in firsts if run.stopped != "pruned"]
        if len(firsts) < FEWEST_TO_COMPARE or not lengths:
            return ()
        steps = np.median(lengths) * np.array(HURDLES_AT)
        best = [held(x.curve[0], np.maximum.accumulate(self.ledger.sign * x.curve[1]), steps) for x in firsts]
        medians = np.sort(np.nan_to_num(best, nan=-math.inf), axis=0)[(len(best) - 1) // 2]
        return list(zip(steps.tolist(), medians.tolist(), strict=True))

    def _tell(self, study: Any, trial: Any, configuration: Configuration, merit: float) -> None:
        """TPE ranks a pruned trial by how far it got. It ignores failures, so they are told as pruned."""
        runs = self.ledger.of(configuration)
        if math.isfinite(merit) and configuration not in self.ledger.pruned:
            study.tell(trial, merit)
            return
        if math.isfinite(merit):
            trial.report(merit, 0 if runs[0].stopped == "pruned" else len(runs))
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
