"""Domain randomisation: a simulator whose keywords, sensors and timing change from episode to episode."""

import collections
import contextlib
import inspect
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from qrover.core.errors import InputError
from qrover.core.seeds import random_stream
from qrover.envs.checks import random_trajectory
from qrover.envs.inspection import Env, Info
from qrover.envs.masks import mask_reader, masking_of
from qrover.envs.vector_env import checked_start
from qrover.policies.spaces import Action, Observation

DISTURBANCES = {"sensor_noise": 0.0, "action_delay": 0}


class ValueRange(NamedTuple):
    """The values of one keyword: uniform from `low` to `high`, or else one of the `choices`."""

    low: float = 0.0
    high: float = 0.0
    choices: Sequence[Any] = ()

    @classmethod
    def of(cls, name: str, given: object, default: object) -> "ValueRange":
        """From `"low:high"`, a list of choices or one value. `default` shows if it is whole."""
        if not (isinstance(given, str) and ":" in given):
            choices = list(given) if isinstance(given, list | range) else [given]
            if not choices:
                raise InputError(f"vary has no values for {name}.")
            return cls(choices=choices)
        low, high = _bounds(name, given)
        if type(default) is int and low.is_integer() and high.is_integer():
            return cls(choices=range(int(low), int(high) + 1))
        return cls(low, high)

    def at(self, quantile: float) -> Any:
        """The value at a quantile, from 0 to 1."""
        if self.choices:
            return self.choices[min(int(quantile * len(self.choices)), len(self.choices) - 1)]
        return (1 - quantile) * self.low + quantile * self.high


def _bounds(name: str, text: str) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        low, high = map(float, text.split(":"))
        if -1e18 < low <= high < 1e18:
            return low, high
    raise InputError(f"The range of {name} must be two numbers, low then high, as in 0:20, not {text!r:.40}.")


class Randomisation:
    def __init__(self, vary: Mapping[str, object], default: Mapping[str, object]) -> None:
        default = {**default, **DISTURBANCES}
        self.ranges = {
            name: ValueRange.of(name, given, default.get(name)) for name, given in sorted(vary.items())
        }
        self.keywords = [name for name in self.ranges if name not in DISTURBANCES]
        for name in self.ranges.keys() & DISTURBANCES:
            values = self.ranges[name]
            kind = numbers.Integral if name == "action_delay" else numbers.Real
            ends = values.choices if isinstance(values.choices, list) else (values.at(0), values.at(1))
            if not all(isinstance(x, kind) and 0 <= float(x) <= 1e6 for x in ends):
                raise InputError(
                    f"{name} takes {type(default[name]).__name__} values from 0, not {vary[name]}."
                )

    def quantiles(self, rng: np.random.Generator) -> dict[str, float]:
        return dict(zip(self.ranges, rng.random(len(self.ranges)).tolist(), strict=True))

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        return {name: self.ranges[name].at(quantile) for name, quantile in self.quantiles(rng).items()}


class RandomisedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Each episode draws its values, and runs in a new simulator if keywords are among them."""

    def __init__(self, env: Env, randomisation: Randomisation, make: Callable[..., Env] | None) -> None:
        super().__init__(env)
        self.randomisation, self.make = randomisation, make
        self._rng, self._masking = np.random.default_rng(), masking_of(env)
        if "sensor_noise" in randomisation.ranges and not _has_measurements(env.observation_space):
            raise InputError("sensor_noise needs observations with decimal numbers in them.")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        # An episode's seed fixes its draw, so an evaluation can tell afterwards what each episode had.
        self._rng = self._rng if seed is None else random_stream(seed, "variation")
        drawn = DISTURBANCES | self.randomisation.draw(self._rng)
        self._noise, delay = drawn.pop("sensor_noise"), drawn.pop("action_delay")
        self._pending: collections.deque[Action] = collections.deque(maxlen=int(delay) + 1)
        if drawn and self.make:
            old, self.env = self.env, self.make(**drawn)
            old.close()
            if _sizes(old) != _sizes(self.env):
                raise InputError(f"{drawn} changes the observations or actions, so it cannot be varied.")
            seed = int(self._rng.integers(2**31)) if seed is None else seed
        self._mask_in = mask_reader(self.env)
        self._observation, self._info = checked_start(self.env.reset(seed=seed, options=options))
        return self._with_noise(self._observation, self.observation_space), self._info

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, Info]:
        """The first action holds until the delay has passed. One that is no longer allowed is dropped."""
        self._pending.append(action)
        due = self._pending[0]
        if due is not action:
            mask = self._masking.flags(self._mask_in(self._info), self._observation)
            due = due if mask is None or self._masking.allows(mask, due) else action
        self._observation, reward, terminated, truncated, self._info = self.env.step(due)
        return (
            self._with_noise(self._observation, self.observation_space),
            reward,
            terminated,
            truncated,
            self._info,
        )

    def _with_noise(
        self, value: Observation, space: spaces.Space[Any], keys: tuple[str | int, ...] = ()
    ) -> Observation:
        if not self._noise or (self._masking.observed and keys == self._masking.observed.keys):
            return value
        if isinstance(space, spaces.Dict):
            return {key: self._with_noise(value[key], part, (*keys, key)) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._with_noise(value[i], part, (*keys, i)) for i, part in enumerate(space))
        if not _has_measurements(space):
            return value
        return (value + self._rng.normal(0, self._noise, space.shape)).astype(space.dtype)


def _has_measurements(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_has_measurements, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def _sizes(env: Env) -> tuple[int, ...]:
    return spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space)


def default_keywords(*makers: Callable[..., object]) -> dict[str, object]:
    parameters = itertools.chain(*(inspect.signature(maker).parameters.values() for maker in makers))
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def switch_for(name: str, values: ValueRange, make: Callable[..., Env], off: Sequence[str]) -> str | None:
    """The keyword among those that are `off` without which varying `name` changes nothing, if any."""

    def matters(**switch: bool) -> bool:
        low, high = (random_trajectory(make(**{name: values.at(quantile)}, **switch)) for quantile in (0, 1))
        return not data_equivalence(low, high, exact=True)

    return None if matters() else next((switch for switch in off if matters(**{switch: True})), None)
