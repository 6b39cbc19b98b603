"""A problem, packed so that another process or machine can open it."""

import contextlib
import dataclasses
import importlib
import pickle
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from qrover.core.errors import InputError

_FIX = "Give a function that makes the simulator, such as lambda: MyEnv(...)."


class Packed(NamedTuple):
    """The user's modules are imported where they can be found. Elsewhere their code comes by value."""

    by_name: bytes
    by_value: bytes | None

    @classmethod
    def of(cls, content: Any, own: list[ModuleType]) -> "Packed":
        by_name, by_value = cloudpickle.dumps(content), None
        with contextlib.suppress(Exception), _by_value(own):
            by_value = cloudpickle.dumps(content)
        return cls(by_name, None if by_value == by_name else by_value)

    def load(self) -> Any:
        with contextlib.suppress(*[ImportError, AttributeError] if self.by_value else []):
            return pickle.loads(self.by_name)
        return pickle.loads(self.by_value or b"")


class PickledProblem(NamedTuple):
    """What a script or notebook registered goes along, since a worker does not run the script."""

    contents: Packed
    registrations: dict[str, Packed]

    @classmethod
    def of(cls, problem: Any, *extras: Any) -> "PickledProblem":
        if isinstance(problem, gym.Env) and isinstance(problem.unwrapped, EzPickle):
            raise InputError(f"A copy of this simulator would forget what was set since it was made. {_FIX}")
        own = _own_modules()
        try:
            return cls(Packed.of([problem, *extras], own), dict(_registrations(problem, own)))
        except Exception as error:
            raise InputError(f"The simulator cannot be sent to a worker ({error}). {_FIX}") from error

    def open(self) -> list[Any]:
        """A new copy of the problem, and then of each extra."""
        try:
            contents = self.contents.load()
        except ImportError as error:
            raise InputError(f"A worker cannot load the simulator: {error}. Install it there.") from error
        module = contents[0].rpartition(":")[0] if isinstance(contents[0], str) else ""
        if module:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        for name in self.registrations.keys() - gym.registry.keys():
            with contextlib.suppress(Exception):  # if it is needed, `gym.make` names it as missing
                gym.registry.setdefault(name, self.registrations[name].load())
                if module:  # Gymnasium would import it, only to have it register this
                    sys.modules.setdefault(module, ModuleType(module))
        return contents


def _registrations(problem: Any, own: list[ModuleType]) -> Iterator[tuple[str, Packed]]:
    """That of an id. A function may call `gym.make` on any, so it takes all that Gymnasium does not bring."""
    unimportable = {"__main__", *(module.__name__ for module in own)}
    for name, spec in gym.registry.items():
        entry = spec.entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
        if isinstance(problem, str):
            wanted = problem.rpartition(":")[2] in (name, name.rpartition("-v")[0])
        else:
            wanted = callable(problem) and not str(module).startswith("gymnasium.")
        if wanted:
            with contextlib.suppress(Exception):
                if isinstance(entry, str) and module in unimportable:
                    spec = dataclasses.replace(spec, entry_point=pkgutil.resolve_name(entry))
                yield name, Packed.of(spec, own)


def _own_modules() -> list[ModuleType]:
    """Those that are not installed: another machine lacks them, and so may another process."""
    standard = sysconfig.get_path("stdlib")
    files = {name: getattr(x, "__dict__", {}).get("__file__") or "" for name, x in list(sys.modules.items())}
    return [
        sys.modules[name]
        for name, file in files.items()
        if file.endswith(".py") and not file.startswith(standard) and "-packages" not in file
        if name.partition(".")[0] != "qrover" and sys.modules[name].__name__ == name
    ]


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in (module for module in modules if module.__name__ not in already):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
