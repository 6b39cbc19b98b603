"""From what the user typed on the command line to a model."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from qrover.core.errors import InputError, did_you_mean
from qrover.mdp.model import MDP
from qrover.problems.grid import gridworld
from qrover.problems.registry import PROBLEMS, SIMULATORS

MAP_SUFFIXES = (".map", ".grid")


def builtin_name(name: str) -> str | None:
    """The listed name of a built-in, in any letter case and with dashes or underscores."""
    dashed = name.lower().replace("_", "-")
    return dashed if dashed in PROBLEMS else None


def open_model(source: str | os.PathLike[str], /, **parameters: Any) -> MDP:
    """A built-in, a table, a gridworld's map or a Gymnasium id, each with its own parameters."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if builtin := builtin_name(name):
        return PROBLEMS[builtin].build(**parameters)
    if name.lower() in SIMULATORS and not path.is_file():
        raise InputError(f"{name} has too many states for a model. Use train: qrover train {name}")
    if path.suffix == ".py":
        raise InputError(
            f"{name} is a program, not a table. For a simulator that it registers with Gymnasium, "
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


def _is_map(path: Path) -> bool:
    """A table has words and separators; a map has neither."""
    if path.suffix.lower() not in (".txt", ""):
        return path.suffix.lower() in MAP_SUFFIXES
    with path.open("rb") as file:
        head = file.read(4096)
    return bool(head.strip()) and not re.search(rb"[A-Za-z]{3}|[,;]", head.replace(b"\0", b""))
