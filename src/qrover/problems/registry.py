"""The list of built-in problems. A problem is a function whose signature declares its parameters."""

import functools
import inspect
import os
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar

from qrover.core.errors import InputError, did_you_mean
from qrover.core.serialization import JsonObject
from qrover.core.settings import SettingSpec
from qrover.mdp.description import ModelSource
from qrover.mdp.model import MDP

P = ParamSpec("P")
T = TypeVar("T")
MAX_TRANSITIONS = 200_000_000


class BuiltIn(NamedTuple):
    name: str
    summary: str
    parameters: tuple[SettingSpec, ...]
    build: Callable[..., Any]  # gives an MDP or, among the SIMULATORS, a Gymnasium environment


PROBLEMS: dict[str, BuiltIn] = {}
SIMULATORS: dict[str, BuiltIn] = {}


def about(help: str, **bounds: float) -> tuple[str, dict[str, float]]:
    """Describe a parameter, as `Annotated[float, about(...)]`. The bounds are those of a setting."""
    return help, bounds


def chance(help: str) -> tuple[str, dict[str, float]]:
    return about(help, at_least=0, at_most=1)


def check_scale(transitions: int) -> None:
    if transitions > MAX_TRANSITIONS:
        raise InputError(f"that makes {transitions:,} transitions; a built-in may have {MAX_TRANSITIONS:,}.")


def builtin(function: Callable[P, MDP]) -> Callable[P, MDP]:
    """List a problem under its dashed name, check its arguments, and record them in the model."""

    def record(mdp: MDP, name: str, values: JsonObject) -> None:
        mdp.name = name
        given = {x.name: values[x.name] for x in PROBLEMS[name].parameters if values[x.name] != x.default}
        mdp.source = ModelSource("builtin", name, values, given)

    return _register(PROBLEMS, function, record)


def builtin_simulator(function: Callable[P, T]) -> Callable[P, T]:
    """List a problem that is too large for a model, and check its arguments."""
    return _register(SIMULATORS, function, lambda env, name, values: None)


def _register(
    listing: dict[str, BuiltIn], function: Callable[P, T], record: Callable[[T, str, JsonObject], None]
) -> Callable[P, T]:
    name, signature = function.__name__.replace("_", "-"), inspect.signature(function)
    declared = {each.name: _declare(each) for each in signature.parameters.values()}

    @functools.wraps(function)
    def build(*args: P.args, **keywords: P.kwargs) -> T:
        for unknown in keywords.keys() - declared.keys():
            hint = did_you_mean(unknown, declared) if declared else "It has none."
            raise InputError(f"{name} has no parameter {unknown!r}. {hint}")
        given = signature.bind(*args, **keywords).arguments
        given = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in given.items()}
        values = {key: each.check(given.get(key, each.default)) for key, each in declared.items()}
        made = function(**values)  # type: ignore[call-arg]
        record(made, name, values)
        return made

    summary = (function.__doc__ or "").split("\n")[0]
    listing[name] = BuiltIn(name, summary, tuple(declared.values()), build)
    return build


def _declare(parameter: inspect.Parameter) -> SettingSpec:
    assert typing.get_origin(parameter.annotation) is Annotated
    kind, (help, bounds) = typing.get_args(parameter.annotation)
    return SettingSpec(
        name=parameter.name,
        default=parameter.default,
        help=help,
        bounds=bounds,
        type=kind,
        choices=(),
        many=False,
        optional=False,
    )
