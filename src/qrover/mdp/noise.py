"""The random input of a transition function, as a table of values and their chances.

Arrays have three axes, for the state, the action and the noise. One that makes no difference has length 1.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats
from qrover.core.errors import InputError
from qrover.core.labels import named_tuple, short_repr
from qrover.mdp.assemble import real_array
from qrover.mdp.parts import Argument, as_argument, check_names, map_arrays

TAIL = 1e-12  # the chance that is left out at each end of a discrete distribution
MOST_VALUES = 1_000_000
# A continuous distribution is taken at the quantiles of these normal scores. That is the trapezoid rule,
# which keeps the mean and the variance far better than equally likely values would.
NORMAL_SCORES = np.linspace(-4.8, 4.8, 65)


class Noise(NamedTuple):
    values: Argument
    chance: Floats  # or the rate


NoiseFunction = Callable[
    [Argument, Argument, Flags], Noise
]  # of the state, the action, and which pairs occur


def noise_function(noise: Any, rates: bool) -> NoiseFunction:
    """From what `from_dynamics` takes. A function may have one parameter or two."""
    tabulate = _tabulate_rates if rates else _tabulate
    if not varies(noise):
        fixed = tabulate(noise)
        return lambda state, action, allowed: fixed
    required = [x for x in inspect.signature(noise).parameters.values() if x.default is x.empty]

    def function(state: Argument, action: Argument, allowed: Flags) -> Noise:
        arguments = (state, action) if len(required) == 2 else (state,)
        try:
            given = noise(*arguments)
        except (TypeError, ValueError):  # an `if`, or a lookup, needs one state at a time
            asked = allowed if len(required) == 2 else np.asarray(allowed.any(axis=1, keepdims=True))
            return _one_by_one(lambda *one: tabulate(noise(*one)), arguments, asked[..., None])
        return tabulate(given)

    return function


def varies(noise: object) -> bool:
    return callable(noise) and not _is_distribution(noise)


def _is_distribution(noise: object) -> bool:
    return hasattr(noise, "ppf") or hasattr(noise, "icdf")


def _tabulate_rates(noise: Any) -> Noise:
    if not isinstance(noise, Mapping) or any(map(_is_noise, noise.values())):
        raise InputError(
            'with rate=True, noise must map each event to its rate, as in {"arrival": 3, "service": 4}.'
        )
    return _tabulate(noise)


def _is_noise(value: object) -> bool:
    return isinstance(value, Mapping | list | range) or _is_distribution(value)


def _tabulate(noise: Any) -> Noise:
    if _is_distribution(noise):
        return _discretise(noise)
    if noise is None:
        noise = {0: 1.0}
    elif isinstance(noise, Iterable) and not isinstance(noise, Mapping | str):
        values = list(noise)
        chance = np.full((1, 1, len(values)), 1 / max(len(values), 1))
        return Noise(_on_last_axis(as_argument(values)), chance) if values else _tabulate({})
    if not isinstance(noise, Mapping) or not noise:
        raise InputError(
            "noise must map values to chances, or be a list of equally likely values, a SciPy distribution "
            f"or a function that gives one of these, not {short_repr(noise)}."
        )
    if all(map(_is_noise, noise.values())):
        return _independent(check_names(noise, "noise"), [_tabulate(x) for x in noise.values()])
    chances = [real_array(chance, f"the chance of the noise {short_repr(x)}") for x, chance in noise.items()]
    chance = np.concatenate(np.broadcast_arrays(*map(_three_axes, chances)), axis=2)
    return Noise(_on_last_axis(as_argument(list(noise))), chance)


def _three_axes(array: Array) -> Array:
    return np.array(array, ndmin=3, copy=None)


def _on_last_axis(values: Argument) -> Argument:
    return map_arrays(_three_axes, values)


def _discretise(distribution: Any) -> Noise:
    from scipy.special import ndtr

    if callable(distribution) and hasattr(distribution, "freeze"):
        raise InputError(
            f"noise needs the parameters of its distribution, as in stats.{distribution.name}(3)."
        )
    quantile = getattr(distribution, "ppf", None) or distribution.icdf
    # Where the parameters are not valid the chances are NaN, which is reported with the state.
    if hasattr(distribution, "pmf") and np.any(distribution.pmf(quantile(0.5)) != 0):
        lowest, highest = (np.nan_to_num(_three_axes(quantile(x))) for x in (TAIL, 1 - TAIL))
        values = lowest + np.arange(_checked_count(float((highest - lowest).max()) + 1))
        whole = (lowest == lowest.round()).all()
        return Noise(values.astype(np.int64) if whole else values, distribution.pmf(values))
    density = _three_axes(np.exp(-(NORMAL_SCORES**2) / 2))
    values = quantile(_three_axes(ndtr(NORMAL_SCORES)))
    chance = density / density.sum()
    return Noise(values, chance if np.isfinite(values).all() else chance + 0 * values)


def _checked_count(count: float) -> int:
    if count > MOST_VALUES:
        raise InputError(
            f"the noise has {count:,.0f} values, and the limit is {MOST_VALUES:,}. Give it as a mapping from "
            "fewer values to their chances."
        )
    return int(count)


def _independent(names: tuple[str, ...], parts: list[Noise]) -> Noise:
    sizes = [part.chance.shape[2] for part in parts]
    _checked_count(math.prod(sizes))
    picks = np.indices(sizes).reshape(len(sizes), -1)
    values, chance = [], np.ones((1, 1, 1))
    for part, pick in zip(parts, picks, strict=True):
        values.append(map_arrays(lambda array, pick=pick: array[..., pick], part.values))  # type: ignore[misc]
        chance = chance * part.chance[..., pick]
    return Noise(named_tuple("Noise", names)._make(values), chance)


def _one_by_one(noise: Callable[..., Noise], arguments: tuple[Argument, ...], asked: Flags) -> Noise:
    """Ask about each state alone, and pad the answers to one length with values that have no chance."""
    shape = asked.shape
    whole = map_arrays(lambda array: np.broadcast_to(array, shape), arguments)
    answers = {
        at: noise(*map_arrays(lambda array, at=at: array.item(at), whole))  # type: ignore[misc]
        for at in map(tuple, np.argwhere(asked).tolist())
    }
    stand_in = next(iter(answers.values()), _tabulate(None))
    found = [answers.get(at, stand_in) for at in np.ndindex(shape)]
    sizes = np.array([each.chance.shape[2] for each in found])[:, None]
    places = np.arange(sizes.max())
    picks = (sizes.cumsum(axis=0) - sizes + np.minimum(places, sizes - 1)).reshape(*shape[:2], -1)

    def padded(items: list[Argument]) -> Argument:
        if isinstance(items[0], tuple):
            return getattr(items[0], "_make", tuple)(padded(list(x)) for x in zip(*items, strict=True))
        return np.concatenate(items, axis=None)[picks]

    chance = padded([each.chance for each in found]) * (places < sizes).reshape(picks.shape)
    return Noise(padded([each.values for each in found]), chance)
