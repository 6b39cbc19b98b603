"""The parser, the flags that are made from settings classes, and those that commands share."""

import argparse
import ast
import contextlib
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from qrover.core.errors import InputError
from qrover.core.progress import shown_by_default
from qrover.core.settings import Settings, SettingSpec, flag, setting_specs

if TYPE_CHECKING:
    from qrover.storage.folder import RunFolder


class Parser(argparse.ArgumentParser):
    """A parser that raises its errors, and lists its flags in `arguments.flags`, for errors to suggest."""

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        _append_default(self, "flags", action.option_strings)
        return action

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def _append_default(parser: argparse.ArgumentParser, name: str, items: Iterable[str]) -> None:
    parser.set_defaults(**{name: [*(parser.get_default(name) or ()), *items]})


def add_keywords(
    parser: argparse.ArgumentParser, title: str, options: Mapping[str, Mapping[str, Any]], note: str = ""
) -> None:
    """A group of flags for keywords of the library, each with its options for `add_argument`.

    A flag that is not typed is left out of `given_settings`, so that the library's default holds.
    """
    group = parser.add_argument_group(title, textwrap.fill(note, 76, break_on_hyphens=False) or None)
    for name, own in options.items():
        action = group.add_argument(flag(name), default=argparse.SUPPRESS, **own)
        _append_default(parser, "flags", action.option_strings)
    _append_default(parser, "setting_names", options)


def add_settings(
    parser: argparse.ArgumentParser, title: str, *classes: type, **more: Mapping[str, Any]
) -> None:
    """A flag for each setting, and then `more` keywords. A flag that an earlier group has is only named."""
    taken = parser.get_default("setting_names") or ()
    options: dict[str, Mapping[str, Any]] = {}
    shared = []
    for field in (field for settings in classes for field in setting_specs(settings)):
        if field.name in taken or field.name in options:
            shared.append(" ".join([flag(field.name), *_default(field)]))
        else:
            options[field.name] = _options(field)
    note = f"Also, with these defaults: {', '.join(shared)}" if shared else ""
    add_keywords(parser, title, options | more, note)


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


def split_settings(
    arguments: argparse.Namespace, settings: type[Settings]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given keywords of one settings class, and the others.

    The first are checked now, so that a wrong flag is refused before a large table is read.
    """
    others = given_settings(arguments)
    own = {name: others.pop(name) for name in settings.names() if name in others}
    settings(**own)
    return own, others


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


@contextlib.contextmanager
def claimed_out(arguments: argparse.Namespace) -> Iterator["RunFolder | None"]:
    """The folder of --out, if there is one. Enter it before the work, so that a refusal wastes none."""
    if not arguments.out:
        yield None
        return
    from qrover.report.vega import bundling_meanwhile
    from qrover.storage.folder import RunFolder

    with RunFolder.claim(arguments.out, arguments.overwrite) as folder, bundling_meanwhile():
        yield folder


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    from qrover.logs.settings import LogSettings

    terminal = {
        "action": "append",
        "metavar": "TEXT",
        "help": 'a state that ends an episode; repeat it for several, or say "dead-ends" or "none"',
    }
    add_settings(parser, "reading a log (repeat a flag for several columns)", LogSettings, terminal=terminal)


def add_simulator_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        type=keyword,
        default=[],
        metavar="NAME=VALUE",
        help="keyword arguments of the simulator, built-in or table",
    )
    parser.add_argument(
        "--vary",
        nargs="+",
        action="extend",
        type=_vary_argument,
        default=[],
        metavar="NAME=LOW:HIGH",
        help="domain randomisation: draw a keyword argument, sensor_noise or action_delay afresh for each "
        "episode; or NAME=A,B,C",
    )


def _vary_argument(text: str) -> tuple[str, Any]:
    name, given = keyword(text)
    choices = [literal(each.strip()) for each in text.partition("=")[2].strip("[]").split(",")]
    return name, choices if len(choices) > 1 else given


@contextlib.contextmanager
def running_users_code(arguments: argparse.Namespace) -> Iterator[None]:
    """Keep what it prints out of the results, and show the progress of any model that it builds."""
    token = shown_by_default.set(not arguments.quiet)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        shown_by_default.reset(token)


@contextlib.contextmanager
def simulator_keywords(problem: str | None, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The flags as keywords, for as long as the user's simulator runs."""
    if ":" in (problem or "") + getattr(
        arguments, "eval_env", ""
    ):  # `module:Env-v0` may be in the current folder, as with `python -m`
        sys.path.append(str(Path.cwd()))
    with running_users_code(arguments):
        yield {
            "problem": problem,
            "env_kwargs": dict(arguments.env_kwargs),
            "vary": dict(arguments.vary),
            "progress": not arguments.quiet,
            **given_settings(arguments),
        }
