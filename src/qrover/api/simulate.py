"""`simulate`: compare bandit methods on arms whose means are known."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from qrover.agents.bandits.rules import lai_robbins
from qrover.agents.bandits.settings import SimulationSettings
from qrover.agents.bandits.simulation import BanditExperiment
from qrover.api.results.simulation import Simulation
from qrover.core.errors import InputError
from qrover.core.labels import Label, distinct_labels
from qrover.core.progress import Callback, progress_reporter
from qrover.core.serialization import as_text, made_distinct
from qrover.core.settings import finite_number


def simulate(
    arms: Mapping[Label, float] | Iterable[float] | None = None,
    *,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> Simulation:
    """Run each `method` for `pulls` pulls, `runs` times, on `arms`: their means, in a list or by name.

    Rewards are Bernoulli, or Gaussian with `noise`. `testbed=10` is the textbook's ten-armed testbed
    instead. `settings` are the flags of `qrover bandit --help`, with underscores.
    """
    chosen = _completed(SimulationSettings.of(settings, "simulate"), arms is not None)
    named = {} if arms is None else _named(arms)
    bound = lai_robbins(named.values(), chosen.noise) if named else None
    with progress_reporter(callback, progress) as notify:
        columns, best_mean = BanditExperiment(chosen, np.array(list(named.values()))).run(notify)
    if bound is not None:
        columns["lai_robbins"] = bound * np.log(columns["pull"])
    return Simulation(settings=chosen, arms=named, best_mean=best_mean, lai_robbins=bound, columns=columns)


def _completed(settings: SimulationSettings, has_arms: bool) -> SimulationSettings:
    if has_arms == bool(settings.testbed):
        raise InputError("Give either the arms' means, such as 0.1 0.5 0.9, or a testbed, such as 10.")
    if not settings.method:
        raise InputError("Name at least one method.")
    noise, initial_value = settings.noise, settings.initial_value
    if settings.testbed or settings.gaussian:
        noise = noise or 1.0
    if settings.testbed and initial_value is None:
        initial_value = 0.0  # the mean of the means
    methods = tuple(dict.fromkeys(settings.method))
    return dataclasses.replace(settings, method=methods, noise=noise, initial_value=initial_value)


def _named(arms: Mapping[Label, float] | Iterable[float]) -> dict[str, float]:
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
