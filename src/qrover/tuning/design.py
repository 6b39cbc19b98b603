"""From a sweep's keywords to the configurations that it runs, all checked before any run starts."""

import functools
import itertools
import math
import numbers
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qrover.agents.methods import METHODS, choose_method
from qrover.agents.tabular.settings import TABLE_METHODS
from qrover.api.train import split_settings
from qrover.core.errors import InputError, did_you_mean
from qrover.core.serialization import jsonable
from qrover.core.settings import SettingSpec, setting_specs
from qrover.envs.settings import ranges_as_text
from qrover.envs.simulator import Simulator
from qrover.training.settings import TrainSettings
from qrover.tuning.settings import MOST_RUNS, SEEDS, Sweeping

LONGEST_NAME = 80
# They say which runs there are, and not what any one run does, so a resumed sweep may change them.
CHOOSING = ("method", "grid", "search", "seeds", "seed", "fresh_seeds", "trials", "round_size", "confidence")


@dataclass(frozen=True)
class Configuration:
    """A method with one value for each swept setting that it has. `keywords` adds the fixed ones."""

    name: str
    swept: dict[str, Any] = field(compare=False)
    keywords: dict[str, Any] = field(compare=False)

    def folder(self, seed: int) -> str:
        """A name that no other configuration has, on a file system that ignores case too."""
        exact = self.name.replace(" ", "-")
        safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact)[:LONGEST_NAME]
        return safe + (f"-{zlib.crc32(exact.encode()):08x}" if safe != exact else "") + f"-seed{seed}"


def tidied(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As they are recorded. Several values for a setting that takes one become part of the grid."""
    given = {name: x for name, x in keywords.items() if x is not None and not (isinstance(x, dict) and not x)}
    for name in given.keys() & {"grid", "search"}:
        if not isinstance(given[name], Mapping):
            raise InputError(f'{name} maps settings to values, as in {name}={{"n_step": [1, 3]}}.')
    fields, grid = _fields(METHODS), dict(given.pop("grid", {}))
    for name in [name for name in given if name in fields and name not in (*grid, "seed")]:
        if _is_several(given[name]) and not fields[name].many:
            grid[name] = given.pop(name)
    if "method" in given or "method" in grid:
        given["method"] = _listed("method", given.get("method") or grid.pop("method"))
    if _is_several(given.get("seeds")):
        given["seeds"] = _listed("seeds", given["seeds"])
    given |= {name: ranges_as_text(given[name]) for name in given.keys() & {"vary", "search"}}
    return given | ({"grid": {name: _listed(name, x) for name, x in grid.items()}} if grid else {})


class Design:
    """`keywords` are `tidied`. `fixed` holds those that every run shares."""

    def __init__(self, keywords: Mapping[str, Any], simulator: Simulator) -> None:
        self.simulator, self.fixed = simulator, dict(keywords)
        self.settings = Sweeping(**{x: self.fixed.pop(x) for x in Sweeping.names() if x in self.fixed})
        self.grid, self.search = self.fixed.pop("grid", {}), self.fixed.pop("search", {})
        self.seeds = _seeds(self.fixed.pop("seeds", SEEDS), self.settings.seed)
        asked = self.fixed.pop("method", [None])
        self._check_names(keywords)
        own = {*self.fixed, *self.grid, *self.search} - {*TrainSettings.names(), "env_kwargs", "vary"}
        self.methods = list(dict.fromkeys(choose_method(each, simulator, own) for each in asked))
        self.fields = _fields(self.methods)
        for name in own - self.fields.keys() - {"features"}:
            raise InputError(f"{name} is no setting of {' or '.join(self.methods)}. Leave it out.")
        count = self.settings.trials if self.search else math.prod(map(len, [asked, *self.grid.values()]))
        if count * len(self.seeds) > MOST_RUNS:
            raise InputError(
                f"That is {count * len(self.seeds):,} runs; a sweep takes {MOST_RUNS:,} at most."
            )

    @functools.cached_property
    def measure(self) -> str:
        """On a model at one discount, runs are judged by their exact "value", if each is sure to have one."""
        mdp, tables = self.simulator.mdp, set(self.methods) <= TABLE_METHODS.keys()
        capped = "max_episode_steps" in {*self.fixed, *self.grid, *self.search}
        if mdp is None or not tables or capped or self.fixed.get("discount", 1) == 1:
            return "score"
        from qrover.agents.tabular.truth import always_solved

        return "value" if always_solved(mdp.dynamics) else "score"

    @property
    def fresh_seeds(self) -> range:
        """They follow the others, so none has had a part in choosing the winner."""
        first, count = max(self.seeds) + 1, self.settings.fresh_seeds
        return range(first, first + (len(self.seeds) if count is None else count))

    def configurations(self) -> list[Configuration]:
        """Those of the grid. A method is run once for values that differ only in settings that it lacks."""
        points = [dict(zip(self.grid, x, strict=True)) for x in itertools.product(*self.grid.values())]
        return list(
            dict.fromkeys(self.configuration(each, point) for each in self.methods for point in points)
        )

    def configuration(self, method: str, point: Mapping[str, Any]) -> Configuration:
        fields = _fields([method])
        swept = {name: jsonable(fields[name].check(x)) for name, x in sorted(point.items()) if name in fields}
        fixed = {name: x for name, x in self.fixed.items() if name in fields or name not in self.fields}
        words = [
            f"{k}={','.join(map(str, x)) if isinstance(x, list) else x}".lower() for k, x in swept.items()
        ]
        chosen = {name: x for name, x in swept.items() if x is not None}
        return Configuration(" ".join([method, *words]), swept, {"method": method, **fixed, **chosen})

    def check(self, configuration: Configuration) -> None:
        """Raise what `train` would say of these settings, without loading the learner."""
        method = configuration.keywords["method"]
        _, own = split_settings(configuration.keywords, "sweep")
        METHODS[method].settings_for(self.simulator, own, method)

    def _check_names(self, keywords: Mapping[str, Any]) -> None:
        if self.grid and self.search:
            raise InputError("Give a grid or a search, not both. A search takes lists of choices too.")
        if not self.search and (idle := keywords.keys() & {"trials", "round_size", "prune"}):
            raise InputError(f"{idle.pop()} belongs to a search. Give one, as in --search tau=0.001:0.1.")
        known = _fields(METHODS)
        for name in self.fixed.keys() - {*known, "env_kwargs", "vary", "features"}:
            hint = did_you_mean(name, [*known, *CHOOSING], 0) or "A simulator's own go in env_kwargs."
            raise InputError(f"sweep has no setting {name!r}. {hint}")
        for name in [*self.grid, *self.search]:
            if name in self.fixed:
                raise InputError(f"{name} is both fixed and swept. Give it once.")
            if name == "seed" or name not in known:
                hint = "Give seeds." if name == "seed" else did_you_mean(name, known, 0)
                raise InputError(f"{name!r} cannot be swept. {hint or 'Sweep the settings of train.'}")


def _fields(methods: Iterable[str]) -> dict[str, SettingSpec]:
    classes: list[type] = [TrainSettings, *(METHODS[name].settings for name in methods)]
    return {each.name: each for settings in classes for each in setting_specs(settings)}


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, range) and len(values) > MOST_RUNS:
        raise InputError(f"{name} has {len(values):,} values; a sweep takes {MOST_RUNS:,} runs at most.")
    listed = jsonable(list(values)) if _is_several(values) else [values]
    if not listed:
        raise InputError(f"There are no values for {name}. Give at least one.")
    return listed


def _seeds(seeds: Any, first: int) -> list[int]:
    listed = seeds if isinstance(seeds, list) else [seeds]
    whole = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) and int(x) >= 0 for x in listed)
    if not whole or (listed is not seeds and not 1 <= seeds <= MOST_RUNS):
        raise InputError(f"seeds must be a count from 1 to {MOST_RUNS:,}, or a list of seeds, not {seeds!r}.")
    if len(set(listed)) < len(listed):
        raise InputError("A seed is listed twice, which would count one run as two. Give each once.")
    return listed if listed is seeds else list(range(first, first + seeds))
