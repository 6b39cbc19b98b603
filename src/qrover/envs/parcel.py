"""A problem, packed so that another process or machine can open it."""

import contextlib
import dataclasses
import pickle
import pkgutil
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from qrover.core.errors import InputError

_FIX = "Give a function that makes the simulator, such as lambda: MyEnv(...)."


class Parcel(NamedTuple):
    content: bytes

    @classmethod
    def of(cls, problem: Any, *extras: Any) -> "Parcel":
        """What a script or notebook registered goes along, since a worker does not run the script."""
        if isinstance(problem, gym.Env) and isinstance(problem.unwrapped, EzPickle):
            raise InputError(f"A copy of this simulator would forget what was set since it was made. {_FIX}")
        try:
            return cls(cloudpickle.dumps((_registrations(problem), problem, *extras)))
        except Exception as error:
            raise InputError(f"The simulator cannot be sent to a worker ({error}). {_FIX}") from error

    def open(self) -> list[Any]:
        """A new copy of the problem, and then of each extra."""
        try:
            registrations, *contents = pickle.loads(self.content)
        except ImportError as error:
            raise InputError(f"A worker cannot load the simulator: {error}. Install it there.") from error
        for name, registration in registrations.items():
            if name not in gym.registry:
                with contextlib.suppress(Exception):  # most are of no concern to this problem
                    gym.registry[name] = pickle.loads(registration)
        return contents


def _registrations(problem: Any) -> dict[str, bytes]:
    """That of an id. A function may call `gym.make` on any, so it takes all that Gymnasium does not bring."""
    packed = {}
    for name, spec in gym.registry.items():
        entry = spec.entry_point
        if isinstance(problem, str):
            wanted = problem in (name, name.rpartition("-v")[0])
        else:
            wanted = callable(problem) and not str(getattr(entry, "__module__", entry)).startswith(
                "gymnasium."
            )
        if wanted:
            with contextlib.suppress(Exception):  # if it is needed, the worker names it as missing
                if isinstance(entry, str) and entry.startswith("__main__:"):
                    entry = pkgutil.resolve_name(entry)
                packed[name] = cloudpickle.dumps(dataclasses.replace(spec, entry_point=entry))
    return packed
