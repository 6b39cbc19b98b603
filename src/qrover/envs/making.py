"""Making a Gymnasium environment from its id, with errors that name the fix."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from qrover.core.errors import InputError, QroverError, did_you_mean, missing_extra
from qrover.envs.lanes import simulator_error


def make(name: str, keywords: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """`name` is `Env-v0`, or `module:Env-v0` to import the module that registers it; or `gymnax:Env-v0`."""
    if name.startswith("gymnax:"):
        from qrover.envs.compiled import CompiledEnv, gymnax_functions

        return CompiledEnv(gymnax_functions(name.removeprefix("gymnax:")), **keywords)
    try:
        with warnings.catch_warnings():
            # Box2D's import crashes the interpreter if its deprecation warnings are turned into errors.
            warnings.simplefilter("ignore", DeprecationWarning)
            # The boundary checks every step itself.
            return gym.make(name, **{"disable_env_checker": True, **keywords})
    except Exception as error:
        raise _explain(name, keywords, error) from error


def _explain(name: str, keywords: Mapping[str, Any], error: Exception) -> QroverError:
    module, _, short = name.rpartition(":")
    reason = str(error).partition(" was raised from the environment creator")[0]
    if isinstance(error, gym.error.DependencyNotInstalled):
        return missing_extra("box2d", name) if "box2d" in reason.lower() else InputError(f"{name}: {reason}")
    if isinstance(error, ImportError):
        return InputError(
            f"{name}: {error.__cause__ or error}. Install it, or run from the folder that holds it."
        )
    if isinstance(error, gym.error.DeprecatedEnv):
        return InputError(reason)
    if short not in gym.registry and (isinstance(error, gym.error.Error) or ":" in module):
        hint = did_you_mean(short, gym.registry, most=0) or "For one of your own, write module:Env-v0."
        return InputError(f"No simulator is registered as {short!r}. {hint}")
    if isinstance(error, TypeError) and "gymnasium.Env" in reason:  # an env of gym or of PettingZoo
        return InputError(f"{name} cannot be used. {reason}")
    if keywords and isinstance(error, TypeError | ValueError | AssertionError | KeyError):
        return InputError(f"{name} cannot be made with {dict(keywords)}: {reason}")
    return simulator_error(name, error)
