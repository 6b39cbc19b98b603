"""A user's `step(state, action, noise)`: calling it on arrays, and checking what it gives.

Arrays have three axes, for the state, the action and the noise. An axis that makes no difference keeps the
length 1, so a next state that the action does not change is worked out once for all actions.
"""

import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError, QroverError
from qrover.core.labels import Label, distinct_labels, short_repr
from qrover.mdp.amounts import NO_EVENT, RATES_OR_DURATIONS, accrue
from qrover.mdp.assemble import SUM_TOLERANCE
from qrover.mdp.dynamics import DURATION, Transitions
from qrover.mdp.noise import Noise, noise_function, varies
from qrover.mdp.parts import Argument, Product, as_argument, map_arrays

_ARRAY_HINT = " It is given arrays: write np.where for if, np.maximum for max, & for and, | for or."


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of `step`."""

    state: Argument
    action: Argument
    noise: Noise  # its chances add up to 1
    allowed: Flags  # by state and action
    total_rate: Floats | None = None  # of all events, in continuous time

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.allowed.shape, self.noise.chance.shape[2]

    def at(self, argument: Argument, place: tuple[int, ...]) -> Any:
        return map_arrays(lambda array: np.broadcast_to(array, self.shape).item(place), argument)

    def describe(self, place: tuple[int, ...], with_noise: bool = True) -> str:
        named = {"state": self.state, "action": self.action} | (
            {"noise": self.noise.values} if with_noise else {}
        )
        return ", ".join(f"{name} {short_repr(self.at(x, place))}" for name, x in named.items())


class Successors(NamedTuple):
    """What `step` gave. The number of a next state is `offset + varying`, and only that has a noise axis.

    On a grid that axis is longer than the noise's own: it repeats for each corner of the cell.
    """

    offset: Indices
    varying: Indices
    chance: Floats
    reward: Floats
    amounts: Arrays  # the measures, and any duration


class TransitionFunction:
    def __init__(
        self,
        step: Callable[..., object],
        states: Mapping[str, Iterable[Label] | int],
        actions: Mapping[str, Iterable[Label] | int] | Iterable[Label] | int,
        noise: object,
        allowed: Callable[..., object] | None,
        cost: bool,
        rate: bool,
    ) -> None:
        for name, function in (("step", step), ("allowed", allowed or step)):
            if not callable(function):
                raise InputError(f"{name} must be a function, not {short_repr(function)}.")
        self.step, self.allowed, self.cost, self.rate = step, allowed, cost, rate
        self._last: Noise | None = None
        self.states = Product(states, "state")
        self.noise, self.noise_varies = noise_function(noise, rate), varies(noise)
        if isinstance(actions, Mapping):
            product = Product(actions, "action")
            distinct_labels(product.count, "actions")
            self.actions, self._action = product.labels(), product.at(np.arange(product.count))
        else:
            self.actions = distinct_labels(actions, "actions")
            self._action = as_argument(list(self.actions))

    def batch(self, states: Indices, actions: Indices | None = None, acting: Flags | None = None) -> Batch:
        """For one action in each state, or else for every action in those that are `acting`."""
        chosen = np.arange(len(self.actions))[None, :] if actions is None else actions[:, None]
        state = _read_only(self.states.at(states[:, None, None]))
        action = _read_only(map_arrays(lambda values: values[chosen[..., None]], self._action))
        shape = len(states), chosen.shape[1]
        allowed = np.ones(shape, bool) if acting is None else acting[:, None].repeat(shape[1], axis=1)
        if self.allowed and actions is None:
            allowed &= flags_from(self.allowed, "allowed", (*shape, 1), state, action)[..., 0]
        # Where all states are terminal, any noise of the right type will do.
        values, chance = (
            call(self.noise, "noise", state, action, allowed)
            if allowed.any() or self._last is None
            else self._last
        )
        self._last = Noise(map_arrays(lambda x: x[:1, :1], values), chance[:1, :1])
        return self._normalised(Batch(state, action, Noise(_read_only(values), chance), allowed))

    def _normalised(self, batch: Batch) -> Batch:
        chance, word = batch.noise.chance, "rate" if self.rate else "chance"
        _check_shape(chance, batch.shape, f"noise gave {word}s")
        if place := _first(~((chance >= 0) & (chance < np.inf)), batch, possible=False):
            raise InputError(
                f"the {word} for {batch.describe(place)} is {batch.at(chance, place):g}. It must be a finite "
                "number, 0 or more."
            )
        total = chance.sum(axis=2, keepdims=True)
        wrong = total == 0 if self.rate else abs(total - 1) > SUM_TOLERANCE
        if place := _first(wrong, batch, possible=False):
            pair = batch.describe(place, with_noise=False)
            raise InputError(
                NO_EVENT.format(pair)
                if self.rate
                else f"the chances of the noise for {pair} add up to {batch.at(total, place):.10g}, not 1. "
                "Is a value missing? If they are rates, say rate=True."
            )
        noise = Noise(batch.noise.values, np.nan_to_num(chance / total))
        return Batch(batch.state, batch.action, noise, batch.allowed, total if self.rate else None)

    def successors(self, batch: Batch) -> Successors:
        given = call(self.step, "step", batch.state, batch.action, batch.noise.values)
        if not isinstance(given, tuple | list) or not (
            len(given) == 2 or (len(given) == 3 and isinstance(given[2], Mapping))
        ):
            raise InputError(
                "step must return (next_state, reward), and may add a dict of measures. The next state is "
                f"one tuple: ({', '.join(self.states.names)})."
            )
        reward = _numbers(given[1], "cost" if self.cost else "reward", batch)
        amounts = {str(name): _numbers(x, repr(name), batch) for name, x in dict(*given[2:]).items()}
        if batch.total_rate is not None:
            if DURATION in amounts:
                raise InputError(RATES_OR_DURATIONS)
            amounts[DURATION] = 1 / batch.total_rate
        elif DURATION in amounts and (place := _first(amounts[DURATION] < 0, batch)):
            raise InputError(f"step gave a negative duration for {batch.describe(place)}.")
        return Successors(*self._locate(given[0], batch), *accrue(reward, amounts, self.cost))

    def _locate(self, next_state: object, batch: Batch) -> tuple[Indices, Indices, Floats]:
        terms: list[Indices] = [np.zeros((1, 1, 1), np.int64)]
        grids = []
        parts = zip(self.states.parts, self.states.strides, self._parts_of(next_state), strict=True)
        for part, stride, given in parts:
            values = _array(given, f"next {part.name}", batch)
            codes, weight, missing = part.locate(values)
            if missing is not None and (place := _first(missing, batch)):
                value = batch.at(values, place)
                raise InputError(
                    f"step gave the next {part.name} {short_repr(value)} for {batch.describe(place)}. "
                    f"{part.why_not(value)}"
                )
            terms.append(codes * stride if stride > 1 else codes)
            grids += [] if weight is None else [(weight, stride)]
        terms.sort(key=np.size)
        offset = sum((x for x in terms if x.shape[2] == 1), terms[0] * 0)
        noisy = [x for x in terms if x.shape[2] > 1] or [np.zeros((1, 1, batch.shape[2]), np.int64)]
        index, chance = sum(noisy[1:], noisy[0]), batch.noise.chance
        for weight, stride in grids:
            weight = np.tile(weight, chance.shape[2] // weight.shape[2])
            index = np.concatenate([index, index + stride], axis=2)
            chance = np.concatenate([chance * (1 - weight), chance * weight], axis=2)
        return offset, index, chance

    def _parts_of(self, next_state: Any) -> list[object]:
        names = self.states.names
        if isinstance(next_state, Mapping) and next_state.keys() == set(names):
            return [next_state[name] for name in names]
        if isinstance(next_state, tuple | list) and len(next_state) == len(names):
            return list(next_state)
        if len(names) == 1 and not isinstance(next_state, Mapping | tuple | list):
            return [next_state]
        raise InputError(
            f"the next state that step returns must have the state's {len(names)} parts, in this order: "
            f"({', '.join(names)})."
        )

    def is_element_wise(self, batch: Batch) -> bool:
        """Whether one action and one value of the noise, given alone, pay what they do among the others."""
        if (place := _first(np.ones(batch.shape, bool), batch)) is None:
            return True

        def alone(argument: Argument) -> Argument:
            return map_arrays(
                lambda x: np.broadcast_to(x, batch.shape)[tuple(slice(i, i + 1) for i in place)], argument
            )

        noise, rate = Noise(alone(batch.noise.values), np.ones((1, 1, 1))), batch.total_rate
        one = Batch(
            alone(batch.state),
            alone(batch.action),
            noise,
            np.ones((1, 1), bool),
            None if rate is None else alone(rate),
        )
        return bool(
            np.isclose(self.successors(one).reward.item(), batch.at(self.successors(batch).reward, place))
        )

    def sample(self, states: Indices, actions: Indices, rng: np.random.Generator) -> Transitions:
        """One step from each state. Merged outcomes keep only their mean reward, so this calls `step`."""
        with np.errstate(all="ignore"):
            batch = self.batch(states, actions)
            drawn = _draw(batch.noise.chance, len(states), rng)
            values = map_arrays(lambda array: np.take_along_axis(array, drawn, 2), batch.noise.values)
            certain = Noise(values, np.ones((1, 1, 1)))
            found = self.successors(
                Batch(batch.state, batch.action, certain, batch.allowed, batch.total_rate)
            )
        next_state = found.offset + np.take_along_axis(
            found.varying, _draw(found.chance, len(states), rng), 2
        )

        def flat(array: Array) -> Array:
            return np.broadcast_to(array[:, 0, 0], states.shape)

        amounts = {name: flat(x) for name, x in found.amounts.items()}
        return Transitions(flat(next_state), flat(found.reward), np.zeros(len(states), bool), amounts)


def _draw(chance: Floats, count: int, rng: np.random.Generator) -> Indices:
    """A position on the noise axis for each state."""
    cumulative = chance.cumsum(axis=2)
    uniform = rng.random((count, 1, 1)) * cumulative[..., -1:]
    if len(cumulative) == 1:
        return cumulative[0, 0].searchsorted(uniform, "right")
    return (cumulative <= uniform).sum(axis=2, keepdims=True)


def _first(flags: Flags, batch: Batch, possible: bool = True) -> tuple[int, ...] | None:
    """The first flagged place whose action is allowed and, if `possible`, whose noise has some chance."""
    if not flags.any():
        return None
    flags = flags & batch.allowed[..., None]
    flags = flags & (batch.noise.chance > 0) if possible else flags
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape))) if flags.any() else None


def finite_where_used(values: Floats, what: str, batch: Batch) -> Floats:
    """The values, with 0 for those that are not finite and cannot occur."""
    if place := _first(wrong := ~np.isfinite(values), batch):
        raise InputError(
            f"step gave the {what} {batch.at(values, place)} for {batch.describe(place)}. Give a finite "
            "number, or forbid the action with allowed=."
        )
    return np.where(wrong, 0.0, values)


def call(function: Callable[..., Any], name: str, *arguments: Argument) -> Any:
    try:
        return function(*arguments)
    except QroverError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if not {"qrover", "site-packages"} & {*Path(x.filename).parts[-6:]}]
        where = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        hint = _ARRAY_HINT * any(word in str(error) for word in ("truth value", "scalar", "unhashable"))
        raise InputError(f"{name} failed{where}: {type(error).__name__}: {error}{hint}") from error


def flags_from(function: Callable[..., object], name: str, shape: tuple[int, ...], *args: Argument) -> Flags:
    flags = np.array(call(function, name, *args), ndmin=3)
    if flags.dtype != bool:
        raise InputError(f"{name} must give true or false, as a comparison does, not {flags.dtype} values.")
    _check_shape(flags, shape, f"{name} gave flags")
    return np.broadcast_to(flags, shape)


def _array(given: object, what: str, batch: Batch) -> Array:
    try:
        array = np.array(given, ndmin=3, copy=None)
    except ValueError:
        raise InputError(f"step gave several arrays for the {what}. Give one.") from None
    _check_shape(array, batch.shape, f"step gave the {what}", batch)
    return array


def _numbers(given: object, what: str, batch: Batch) -> Floats:
    if (array := _array(given, what, batch)).dtype.kind not in "biuf":
        raise InputError(f"step gave {short_repr(array.flat[0])} for the {what}, which must be a number.")
    return array


def _check_shape(array: Array, shape: tuple[int, ...], what: str, batch: Batch | None = None) -> None:
    if array.ndim != 3 or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        where = f", from {batch.describe((0, 0, 0))} on" if batch else ""
        raise InputError(
            f"{what} in the shape {array.shape}{where}. That must broadcast to {shape}: states, actions and "
            "values of the noise. Work element by element, and keep the axes."
        )


def _read_only(argument: Argument) -> Argument:
    """Views, so that a function which edits its arguments fails and spoils nothing."""
    return map_arrays(lambda array: np.broadcast_to(array, array.shape), argument)
