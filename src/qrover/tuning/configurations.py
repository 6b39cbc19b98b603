"""From a sweep's keywords to its configurations of hyperparameters, all checked before any run starts."""

import functools
import itertools
import math
import numbers
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from qrover.agents.methods import (
    METHODS,
    OPTIONS,
    PROBLEM_KEYWORDS,
    choose_method,
    is_compiled,
    with_schedule,
)
from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject, jsonable
from qrover.core.settings import Settings, SettingSpec, setting, setting_specs, unknown_setting, with_default
from qrover.envs.settings import MOST_WORKERS, WorkerSettings, ranges_as_text
from qrover.envs.simulator import Simulator
from qrover.training.settings import TrainSettings

DEFAULT_SEEDS = 5
MOST_RUNS = 50_000
LONGEST_FOLDER_NAME = 80
# These say which runs there are, and not what any one run does, so a resumed sweep may change them.
MAY_CHANGE = (
    "method",
    "grid",
    "search",
    "seeds",
    "seed",
    "fresh_seeds",
    "trials",
    "round_size",
    "confidence",
)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    seed: int = setting(0, "the first seed; it also fixes a search", at_least=0, below=2**32)
    fresh_seeds: int | None = setting(
        None, "new seeds that score the winner (default: as many as seeds)", at_least=0, at_most=MOST_RUNS
    )
    trials: int = setting(24, "configurations that a search tries", at_least=1, at_most=MOST_RUNS)
    round_size: int = setting(8, "trials that a search runs side by side before it learns", at_least=1)
    prune: bool = setting(True, "in a search, give up early on what does worse than the median")
    confidence: float = setting(0.95, "of the intervals", above=0, below=1)


@dataclass(frozen=True, kw_only=True)
class SweepWorkerSettings(Settings):
    """These change only the time that a sweep takes, and are never recorded."""

    workers: int | None = setting(
        None,
        "runs at a time, each in its own process; 0 stays in this one (default: one for each core)",
        at_least=0,
        at_most=MOST_WORKERS,
    )
    ray: str | None = with_default(WorkerSettings, "ray", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray is not None and self.workers == 0:
            raise InputError("With workers=0 the runs stay in this process, so leave out that or ray.")


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """A method with one value for each swept setting that it has. Its name alone identifies it."""

    name: str
    method: str = field(compare=False)
    swept: JsonObject = field(default_factory=dict, compare=False)
    keywords: dict[str, Any] = field(default_factory=dict, compare=False)  # of `train`, the fixed ones too

    def folder(self, seed: int) -> str:
        """A name that no other configuration has, even on a file system that ignores case."""
        exact = self.name.replace(" ", "-")
        safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact)[:LONGEST_FOLDER_NAME]
        return safe + (f"-{zlib.crc32(exact.encode()):08x}" if safe != exact else "") + f"-seed{seed}"


def normalised_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A sweep's keywords as they are recorded. Several values for a setting that takes one join the grid."""
    given = {name: x for name, x in keywords.items() if x is not None and not (isinstance(x, dict) and not x)}
    given = with_schedule(given)
    for name in given.keys() & {"grid", "search"}:
        if not isinstance(given[name], Mapping):
            raise InputError(f'{name} maps settings to values, as in {name}={{"n_step": [1, 3]}}.')
    specs, grid = _specs_of(METHODS), dict(given.pop("grid", {}))
    for name in [name for name in given if name in specs and name not in (*grid, "seed")]:
        if _is_several(given[name]) and not specs[name].many:
            grid[name] = given.pop(name)
    if "method" in given or "method" in grid:
        given["method"] = _as_list("method", given["method"] if "method" in given else grid.pop("method"))
    if _is_several(given.get("seeds")):
        given["seeds"] = _as_list("seeds", given["seeds"])
    given |= {name: ranges_as_text(given[name]) for name in given.keys() & {"vary", "search"}}
    return given | ({"grid": {name: _as_list(name, x) for name, x in grid.items()}} if grid else {})


class SweepPlan:
    """Which runs a sweep's `normalised_keywords` ask for. `fixed` holds the keywords that all runs share."""

    def __init__(self, keywords: Mapping[str, Any], simulator: Simulator, init: object = None) -> None:
        self.simulator, self.fixed = simulator, dict(keywords)
        own = {name: self.fixed.pop(name) for name in SweepSettings.names() if name in keywords}
        self.settings = SweepSettings(**own)
        self.grid: dict[str, list[object]] = self.fixed.pop("grid", {})
        self.search: dict[str, object] = self.fixed.pop("search", {})
        self.seeds = _seeds(self.fixed.pop("seeds", DEFAULT_SEEDS), self.settings.seed)
        asked = self.fixed.pop("method", [None])
        self._check_names()
        hyperparameters = self._given() - {*TrainSettings.names(), *PROBLEM_KEYWORDS}
        self.methods = list(
            dict.fromkeys(choose_method(each, simulator, hyperparameters, init) for each in asked)
        )
        self.specs = _specs_of(self.methods)
        for name in hyperparameters - self.specs.keys() - OPTIONS.keys():
            raise InputError(f"{name} is no setting of {' or '.join(self.methods)}. Leave it out.")
        count = self.settings.trials if self.search else math.prod(map(len, [asked, *self.grid.values()]))
        if (runs := count * len(self.seeds)) > MOST_RUNS:
            raise InputError(f"That is {runs:,} runs; a sweep takes {MOST_RUNS:,} at most.")

    @functools.cached_property
    def measure(self) -> str:
        """The column of the history that ranks the runs.

        On a model at one discount, that is the discounted "value".
        """
        if self.simulator.mdp is None or self._given() & {"max_episode_steps", "eval_env", "eval_env_kwargs"}:
            return "score"
        return "score" if self.fixed.get("discount", 1) == 1 else "value"

    @property
    def fresh_seeds(self) -> range:
        """They follow the others, so none has had a part in choosing the winner."""
        first, count = max(self.seeds) + 1, self.settings.fresh_seeds
        return range(first, first + (len(self.seeds) if count is None else count))

    def grid_configurations(self) -> list[Configuration]:
        """A method is run once for points that differ only in settings that it lacks."""
        points = [dict(zip(self.grid, x, strict=True)) for x in itertools.product(*self.grid.values())]
        configurations = (self.configuration(method, point) for method in self.methods for point in points)
        return list(dict.fromkeys(configurations))

    def configuration(self, method: str, point: Mapping[str, object]) -> Configuration:
        specs = _specs_of([method])
        swept = {name: jsonable(specs[name].check(x)) for name, x in sorted(point.items()) if name in specs}
        fixed = {name: x for name, x in self.fixed.items() if name in specs or name not in self.specs}
        return Configuration(
            name=" ".join([method, *(_assignment(name, x) for name, x in swept.items())]),
            method=method,
            swept=swept,
            keywords={"method": method} | fixed | {name: x for name, x in swept.items() if x is not None},
        )

    def check(self, configuration: Configuration) -> None:
        """Raise what `train` would say of these settings, without loading the learner."""
        method, keywords = METHODS[configuration.method], configuration.keywords
        TrainSettings(**{name: keywords[name] for name in TrainSettings.names() if name in keywords})
        own = {name: keywords[name] for name in method.settings.names() if name in keywords}
        method.settings_for(self.simulator, own, configuration.method)

    def seeds_per_program(self, configuration: Configuration) -> int:
        """How many seeds learn together in one JAX program. Others go one by one, to keep all cores busy."""
        fixed_length = "steps" in configuration.keywords and "time_limit" not in configuration.keywords
        if not (
            fixed_length
            and configuration.method == "dqn"
            and is_compiled(configuration.method, self.simulator, configuration.keywords)
        ):
            return 1
        from qrover.agents.deep.jax_learner import seeds_per_program

        return seeds_per_program()

    def _given(self) -> set[str]:
        return {*self.fixed, *self.grid, *self.search}

    def _check_names(self) -> None:
        if self.grid and self.search:
            raise InputError("Give a grid or a search, not both. A search takes lists of choices too.")
        if not self.search:
            reason = "belongs to a search. Give one, as in --search tau=0.001:0.1."
            self.settings.refuse_idle(dict.fromkeys(("trials", "round_size", "prune"), reason))
        if "agent" in self._given():
            raise InputError("A sweep takes no agent of your own. Call train with a new one for each seed.")
        sweepable = _specs_of(METHODS).keys() - {"seed"}
        others = [*PROBLEM_KEYWORDS, *OPTIONS, *MAY_CHANGE, "prune", *SweepWorkerSettings.names()]
        for name in self.fixed.keys() - {*sweepable, *others}:
            raise unknown_setting(name, [*sweepable, *others], "sweep", "A simulator's own go in env_kwargs.")
        for name in [*self.grid, *self.search]:
            if name in self.fixed:
                raise InputError(f"{name} is both fixed and swept. Give it once.")
            fix = "Give seeds." if name == "seed" else "Sweep the settings of train."
            if name in others:
                raise InputError(f"{name!r} cannot be swept. {fix}")
            if name not in sweepable:
                raise unknown_setting(str(name), sweepable, "sweep", fix)


def _specs_of(methods: Iterable[str]) -> dict[str, SettingSpec]:
    """Every setting that `train` has with any of these methods."""
    classes: list[type] = [TrainSettings, *(METHODS[name].settings for name in methods)]
    return {spec.name: spec for settings in classes for spec in setting_specs(settings)}


def _assignment(name: str, value: object) -> str:
    return f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}".lower()


def _is_several(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _as_list(name: str, values: object) -> list[object]:
    if isinstance(values, range) and len(values) > MOST_RUNS:
        raise InputError(f"{name} has {len(values):,} values; a sweep takes {MOST_RUNS:,} runs at most.")
    listed = jsonable(list(values)) if _is_several(values) else [values]
    if not listed:
        raise InputError(f"There are no values for {name}. Give at least one.")
    return listed


def _seeds(seeds: object, first: int) -> list[int]:
    """From a list of seeds, or a count."""
    if isinstance(seeds, list) and all(map(_is_whole, seeds)):
        if len(set(seeds)) < len(seeds):
            raise InputError("A seed is listed twice, which would count one run as two. Give each once.")
        return seeds
    if _is_whole(seeds) and 1 <= seeds <= MOST_RUNS:
        return list(range(first, first + seeds))
    raise InputError(f"seeds must be a count from 1 to {MOST_RUNS:,}, or a list of seeds, not {seeds!r}.")


def _is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
