"""Frozen settings. One declaration gives the keyword, its check, the flag, the help and `run.json`."""

import dataclasses
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from qrover.core.errors import InputError, did_you_mean

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_NAMES = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}


def setting(default: Any, help: str, **bounds: float) -> Any:
    """Declare a field. `bounds` are any of `at_least`, `above`, `at_most` and `below`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds})


def with_default(settings: type, name: str, default: Any) -> Any:
    """Declare a field as another class does, but for its default."""
    (field,) = (field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default, metadata=field.metadata)


class SettingSpec(typing.NamedTuple):
    """A setting as its class declares it."""

    name: str
    default: Any
    help: str
    bounds: Mapping[str, float]
    type: type  # of the value, or of each item of a tuple
    choices: tuple[str, ...]
    many: bool
    optional: bool

    def check(self, value: Any) -> Any:
        """The value as a plain Python one of the declared type."""
        if value is None and self.optional:
            return None
        if self.many:
            return tuple(map(self._check_one, value if isinstance(value, list | tuple) else [value]))
        return self._check_one(value)

    def _check_one(self, value: Any) -> Any:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name} cannot be {value!r}. {did_you_mean(value, self.choices)}")
        if not _is_a(self.type, value):
            raise InputError(f"{self.name} must be {_NAMES[self.type]}, not {value!r}.")
        if not all(_BOUNDS[bound](value, limit) for bound, limit in self.bounds.items()):
            limits = " and ".join(f"{bound.replace('_', ' ')} {x:,}" for bound, x in self.bounds.items())
            raise InputError(f"{self.name} must be {limits}, not {value!r}.")
        return self.type(value)


def _is_a(kind: type, value: Any) -> bool:
    if kind not in (int, float):
        return isinstance(value, kind)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return False
    return kind is float or value == math.floor(value)


def _declared(settings: type) -> tuple[SettingSpec, ...]:
    """The fields of a settings class. Each is a bool, int, float, str, Literal or tuple, perhaps `| None`."""
    hints = typing.get_type_hints(settings)
    return tuple(_declare(field, hints[field.name]) for field in dataclasses.fields(settings))


setting_specs: Callable[[type], tuple[SettingSpec, ...]] = functools.cache(_declared)


def _declare(field: dataclasses.Field[Any], hint: Any) -> SettingSpec:
    optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
    hint = typing.get_args(hint)[0] if optional else hint
    many = typing.get_origin(hint) is tuple
    hint = typing.get_args(hint)[0] if many else hint
    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    kind = str if choices else hint
    return SettingSpec(
        field.name, field.default, **field.metadata, type=kind, choices=choices, many=many, optional=optional
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of all settings: every field is checked when an instance is made."""

    def __post_init__(self) -> None:
        for field in setting_specs(type(self)):
            object.__setattr__(self, field.name, field.check(getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in setting_specs(cls)]

    @classmethod
    def of(cls, keywords: Mapping[str, Any], owner: str) -> Self:
        """Settings from a user's keywords. `owner` names the method in the error for an unknown one."""
        for name in keywords:
            if name not in cls.names():
                raise InputError(f"{owner} has no setting {name!r}. {did_you_mean(name, cls.names(), 40)}")
        return cls(**keywords)

    def changed(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        return [
            field.name for field in setting_specs(type(self)) if getattr(self, field.name) != field.default
        ]

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
