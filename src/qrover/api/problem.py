"""What a name stands for, where either a model or a simulator would do."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrover.problems.opening import builtin_name, open_model
from qrover.problems.registry import SIMULATORS


def resolve(problem: Any, env_kwargs: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any] | None]:
    """A built-in's name or a file becomes an MDP, which uses up the keywords. Anything else is kept."""
    if isinstance(problem, str) and problem.lower() in SIMULATORS:
        return SIMULATORS[problem.lower()].build, env_kwargs
    pair = problem if isinstance(problem, tuple) and len(problem) == 2 else (problem, None)
    if hasattr(pair[0], "step_env"):  # written in JAX; gymnax.make gives it with its parameters
        from qrover.envs.compiled import CompiledEnv

        return functools.partial(CompiledEnv, *pair), env_kwargs
    named = isinstance(problem, str) and (builtin_name(problem) or Path(problem).is_file())
    if named or isinstance(problem, os.PathLike):
        return open_model(problem, **(env_kwargs or {})), None
    return problem, env_kwargs
