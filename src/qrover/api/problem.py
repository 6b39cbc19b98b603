"""What a name stands for, where either a model or a simulator would do."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path

from qrover.core.errors import InputError
from qrover.problems.loader import (
    builtin_name,
    is_function_name,
    model_from_python,
    open_model,
    python_object,
)
from qrover.problems.registry import SIMULATORS

# A name or a path, an MDP, a Gymnasium env or vector, a function that makes one, or a JAX simulator. That
# last has no base class, and may come in a pair with its parameters.
Problem = object


def resolve(
    problem: Problem, env_kwargs: Mapping[str, object] | None
) -> tuple[Problem, Mapping[str, object] | None]:
    """A built-in's name or a file becomes an MDP, which uses up the keywords. Anything else is kept."""
    if not isinstance(env_kwargs, Mapping | None):
        raise InputError('env_kwargs maps names to values, as in env_kwargs={"gravity": -5}.')
    if isinstance(problem, str) and problem.lower() in SIMULATORS:
        return SIMULATORS[problem.lower()].build, env_kwargs
    pair = problem if isinstance(problem, tuple) and len(problem) == 2 else (problem, None)
    if _written_in_jax(pair[0]):  # gymnax.make gives it with its parameters
        from qrover.envs.jax_env import JaxEnv, JaxFunctions

        return functools.partial(JaxEnv, JaxFunctions.of(*pair), pair[1]), env_kwargs
    if isinstance(problem, str) and ".py:" in problem and not Path(problem).is_file():
        return _from_file(problem, env_kwargs)
    if isinstance(problem, os.PathLike) or (isinstance(problem, str) and _names_a_model(problem)):
        return open_model(problem, **(env_kwargs or {})), None
    return problem, env_kwargs


def name_of(problem: Problem) -> str | None:
    """What opens the same problem again, unless it was made in Python."""
    return os.fspath(problem) if isinstance(problem, str | os.PathLike) else None


def _written_in_jax(env: object) -> bool:
    """A wrapper need not pass `step_env` on."""
    return hasattr(env, "step_env") or (hasattr(env, "default_params") and hasattr(env, "step"))


def _from_file(
    name: str, keywords: Mapping[str, object] | None
) -> tuple[Problem, Mapping[str, object] | None]:
    """`file.py:name` is a simulator's class, or else gives a model."""
    if not is_function_name(name):
        file, _, registered = name.rpartition(":")
        raise InputError(
            f"{registered} is no Python name. For an id that {file} registers with Gymnasium, run from its "
            f"folder and write {Path(file).stem}:{registered}."
        )
    found = python_object(name)
    return (
        (found, keywords)
        if isinstance(found, type)
        else (model_from_python(name, found, keywords or {}), None)
    )


def _names_a_model(name: str) -> bool:
    """A missing file counts, so that the error is about a file."""
    path = Path(name).expanduser()
    if is_function_name(name) and not path.is_file():
        with contextlib.suppress(InputError):
            return not isinstance(python_object(name), type)  # Gymnasium's ids have the same form
    return bool(builtin_name(name)) or path.is_file() or (path.suffix[1:].isalpha() and ":" not in name)


def imports_module(name: str) -> bool:
    """Whether to open a problem of this name would run code, which a saved folder must never cause."""
    return ":" in name and not Path(name).is_file()
