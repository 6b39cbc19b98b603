"""What the commands that take a simulator share."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.cli.flags import given_settings, keyword, literal
from qrover.core.errors import InputError
from qrover.core.jax_cache import program_cache

if TYPE_CHECKING:
    from qrover.storage.record import Record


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
        type=_varied,
        default=[],
        metavar="NAME=LOW:HIGH",
        help="draw a keyword argument, sensor_noise or action_delay afresh for each episode; or NAME=A,B,C",
    )


def _varied(text: str) -> tuple[str, Any]:
    name, given = keyword(text)
    choices = [literal(each.strip()) for each in text.partition("=")[2].strip("[]").split(",")]
    return name, choices if len(choices) > 1 else given


@contextlib.contextmanager
def simulating(problem: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The flags as keywords. Meanwhile, what the simulator prints is kept out of the results."""
    if ":" in problem:  # `module:Env-v0` may be in the current folder, as with `python -m`
        sys.path.append(str(Path.cwd()))
    with contextlib.redirect_stdout(sys.stderr):
        yield {
            "problem": problem,
            "env_kwargs": dict(arguments.env_kwargs),
            "vary": dict(arguments.vary),
            "progress": not arguments.quiet,
            **given_settings(arguments),
        }


def keep_compiled_programs() -> None:
    """The process is the command's own, so JAX may also keep the programs of a simulator written in it."""
    for name, value in program_cache().items():
        os.environ.setdefault(name.upper(), str(value))


def recorded_problem(record: "Record", folder: str) -> str:
    """The problem that a run names, if that name alone opens it as it was, and imports nothing."""
    source = record.invocation.model
    if (name := record.invocation.named or (source.name if source else None)) is None:
        raise InputError(
            f"{folder} is of a problem that was made in Python ({record.problem}). "
            "Name one on the command line."
        )
    if ":" in name and not Path(name).is_file():
        raise InputError(
            f"{folder} was trained on {name}, which imports a module. Name it on the command line."
        )
    return name
