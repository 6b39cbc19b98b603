"""What a name stands for, where either a model or a simulator would do."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrover.core.errors import InputError
from qrover.problems.opening import builtin_name, open_model
from qrover.problems.registry import SIMULATORS


def resolve(problem: Any, env_kwargs: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any] | None]:
    """A built-in's name or a file becomes an MDP, which uses up the keywords. Anything else is kept."""
    if not isinstance(env_kwargs, Mapping | None):
        raise InputError('env_kwargs maps names to values, as in env_kwargs={"gravity": -5}.')
    if isinstance(problem, str) and problem.lower() in SIMULATORS:
        return SIMULATORS[problem.lower()].build, env_kwargs
    pair = problem if isinstance(problem, tuple) and len(problem) == 2 else (problem, None)
    if _written_in_jax(pair[0]):  # gymnax.make gives it with its parameters
        from qrover.envs.compiled import CompiledEnv, Functions

        return functools.partial(CompiledEnv, Functions.of(*pair), pair[1]), env_kwargs
    if isinstance(problem, os.PathLike) or (isinstance(problem, str) and _names_a_model(problem)):
        return open_model(problem, **(env_kwargs or {})), None
    return problem, env_kwargs


def name_of(problem: Any) -> str | None:
    """What opens the same problem again, unless it was made in Python."""
    return os.fspath(problem) if isinstance(problem, str | os.PathLike) else None


def _written_in_jax(env: Any) -> bool:
    """A wrapper need not pass `step_env` on."""
    return hasattr(env, "step_env") or (hasattr(env, "default_params") and hasattr(env, "step"))


def _names_a_model(name: str) -> bool:
    """A missing file counts, so that the error is about a file."""
    path = Path(name).expanduser()
    return bool(builtin_name(name)) or path.is_file() or (path.suffix[1:].isalpha() and ":" not in name)
