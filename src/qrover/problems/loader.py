"""From what the user typed on the command line to a model."""

import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrover.core.errors import InputError, did_you_mean
from qrover.core.serialization import jsonable
from qrover.mdp.description import ModelSource
from qrover.mdp.model import MDP
from qrover.problems.grid import gridworld
from qrover.problems.registry import PROBLEMS, SIMULATORS

MAP_SUFFIXES = (".map", ".grid")


def builtin_name(name: str) -> str | None:
    """The listed name of a built-in, in any letter case and with dashes or underscores."""
    dashed = name.lower().replace("_", "-")
    return dashed if dashed in PROBLEMS else None


def open_model(source: str | os.PathLike[str], /, **parameters: Any) -> MDP:
    """A built-in, a table, a gridworld's map, a Gymnasium id or a `module:function`, with its parameters."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if builtin := builtin_name(name):
        return PROBLEMS[builtin].build(**parameters)
    if name.lower() in SIMULATORS and not path.is_file():
        raise InputError(f"{name} has too many states for a model. Use train: qrover train {name}")
    if not path.exists() and is_function_name(name):
        return model_from_python(name, python_object(name), parameters)
    if path.suffix == ".py":
        raise InputError(
            f"{name} is a program, not a table. Name the function that makes its model, as in "
            f"{name}:model, or its simulator's class. For a simulator that it registers with Gymnasium, "
            f"run from its folder: qrover train {path.stem}:Env-v0"
        )
    if path.is_file() and _is_map(path):
        mdp = gridworld(str(path), **parameters)
        mdp.name = name
        return mdp
    if not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", name):
        return MDP.from_env(name, **parameters)
    if not path.exists() and not path.suffix and path.name == name:
        raise InputError(f"there is no file or built-in problem {name!r}. {did_you_mean(name, PROBLEMS)}")
    known = list(inspect.signature(MDP.from_table).parameters)[1:]
    for unknown in parameters.keys() - known:
        raise InputError(f"a table has no parameter {unknown!r}. {did_you_mean(unknown, known, 20)}")
    return MDP.from_table(name, **parameters)


def is_function_name(name: str) -> bool:
    """Whether a name has the form `module:function` or `file.py:function`."""
    module, _, function = name.rpartition(":")
    return function.isidentifier() and (
        module.endswith(".py") or all(map(str.isidentifier, module.split(".")))
    )


def python_object(name: str) -> object:
    """What `module:function` names. This runs the module's code."""
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"there is no file {place}.")
    if (folder := str(Path(place).parent.resolve())) not in sys.path:  # for the modules beside it
        sys.path.append(folder)
    try:
        # A file is run by its path, as it may have the name of another module, such as queue.py.
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except ModuleNotFoundError as error:
        raise InputError(f"{name} cannot be imported: {error}. Is it in this folder?") from error
    if attribute not in names:
        own = [key for key, x in names.items() if isinstance(x, MDP) or inspect.isfunction(x)]
        raise InputError(f"{place} has no {attribute!r}. {did_you_mean(attribute, own) if own else ''}")
    return names[attribute]


def model_from_python(name: str, found: object, parameters: Mapping[str, Any]) -> MDP:
    """`found` is what `name` stands for: a model, or a function that makes one."""
    function = found if callable(found) else lambda: found
    try:
        inspect.signature(function).bind(**parameters)
    except TypeError as error:
        known = ", ".join(inspect.signature(function).parameters) or "none"
        raise InputError(
            f"{name} cannot be called: {error}. It must return an MDP. Its parameters, which --set gives, "
            f"are: {known}."
        ) from None
    if not isinstance(mdp := function(**parameters), MDP):
        raise InputError(
            f"{name} must give an MDP, not a {type(mdp).__name__}. For train, name a simulator by its "
            "class, as in plant.py:Plant."
        )
    mdp.name, mdp.source = name, ModelSource("function", name, jsonable(parameters), jsonable(parameters))
    return mdp


def _is_map(path: Path) -> bool:
    """A table has words and separators; a map has neither."""
    if path.suffix.lower() not in (".txt", ""):
        return path.suffix.lower() in MAP_SUFFIXES
    with path.open("rb") as file:
        head = file.read(4096)
    return bool(head.strip()) and not re.search(rb"[A-Za-z]{3}|[,;]", head.replace(b"\0", b""))
