"""What the commands that take a simulator share."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from qrover.cli.flags import keyword
from qrover.core.errors import InputError

if TYPE_CHECKING:
    from qrover.record import Record


def add_env_kwargs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        type=keyword,
        default=[],
        metavar="NAME=VALUE",
        help="keyword arguments of the simulator, built-in or table",
    )


def allow_local_module(problem: str) -> None:
    """Let `module:Env-v0` find a module in the current folder, as `python -m` would."""
    if ":" in problem:
        sys.path.append(str(Path.cwd()))


def recorded_problem(record: "Record", folder: str) -> str:
    """The problem that a run names, unless opening it would import a module on the folder's word."""
    name = record.details.get("id") or record.problem
    if ":" in name and not Path(name).is_file():
        raise InputError(
            f"{folder} was trained on {name}, which imports a module. Name it on the command line."
        )
    return name
