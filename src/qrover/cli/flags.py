"""Flags made from settings classes, and the ones that commands share."""

import argparse
import ast
import contextlib
import textwrap
from typing import TYPE_CHECKING, Any

from qrover.core.settings import SettingSpec, setting_specs

if TYPE_CHECKING:
    from qrover.storage.folder import RunFolder

TABLE_KEYWORDS = frozenset(
    {"state", "action", "next_state", "probability", "reward", "cost", "terminated", "terminal"}
    | {"sheet", "encoding", "decimal"}
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser, title: str, *classes: type) -> None:
    """One flag for each setting. A flag that is not typed is left out, so the library's default holds."""
    group = parser.add_argument_group(title)
    taken, shared = parser.get_default("setting_names") or [], []
    for field in (field for settings in classes for field in setting_specs(settings)):
        if field.name in taken:
            shared.append(" ".join([flag(field.name), *_default(field)]))
        else:
            taken.append(field.name)
            group.add_argument(flag(field.name), default=argparse.SUPPRESS, **_options(field))
    if shared:
        group.description = textwrap.fill(
            f"Also, with these defaults: {', '.join(shared)}", 76, break_on_hyphens=False
        )
    parser.set_defaults(setting_names=taken)


def _default(field: SettingSpec) -> list[str]:
    return [] if field.default is None else list(map(str, field.default if field.many else [field.default]))


def _options(field: SettingSpec) -> dict[str, Any]:
    default = " ".join(_default(field))
    help = field.help.replace("%", "%%") + (f" (default: {default})" if default else "")
    if field.type is bool:
        return {"action": argparse.BooleanOptionalAction, "help": help}
    metavar = "|".join(field.choices) or {int: "N", float: "X", str: "TEXT"}[field.type]
    options = {"type": str if field.type is str else literal, "metavar": metavar, "help": help}
    return options | ({"nargs": "+", "action": "extend"} if field.many else {})


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that the user typed, as keywords."""
    return {name: getattr(arguments, name) for name in arguments.setting_names if hasattr(arguments, name)}


def literal(text: str) -> Any:
    """A number, flag, list or None where the text spells one; otherwise the text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text.lower(), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def keyword(text: str) -> tuple[str, Any]:
    """A `NAME=VALUE` argument."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name.strip(), literal(value.strip())


def add_out(parser: argparse.ArgumentParser, help: str = "save a run folder here") -> None:
    parser.add_argument("--out", metavar="FOLDER", help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is already in --out")


def claimed_out(arguments: argparse.Namespace) -> "contextlib.AbstractContextManager[RunFolder | None]":
    """The folder of --out, if there is one. Enter it before the work, so that a refusal wastes none."""
    if not arguments.out:
        return contextlib.nullcontext()
    from qrover.storage.folder import RunFolder

    return RunFolder.claim(arguments.out, arguments.overwrite)
