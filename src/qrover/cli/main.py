"""The entry point: picks the command, and turns errors into a line and an exit status.

A command is a module of this package with `EXAMPLES`, `add_arguments(parser)` and `run(arguments)`.
"""

import _thread
import argparse
import importlib
import io
import re
import sys
import threading
import warnings
from collections.abc import Container, Sequence
from typing import NoReturn

from qrover import __version__
from qrover.cli.output import printable
from qrover.cli.spelling import as_flags
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, QroverError, did_you_mean

COMMANDS = {
    "solve": "solve a known model exactly",
    "problems": "list the built-in problems",
    "fit": "find a better policy in a log of past decisions",
    "train": "train an agent in a simulator",
    "bandit": "compare bandit methods in simulated runs",
    "evaluate": "score a saved policy",
    "report": "rebuild a run's report, or compare several runs",
    "export": "write a policy as CSV, Excel, Parquet or ONNX",
    "sweep": "train on many seeds and settings, and compare them",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe or a file has few characters
        sys.stdout.reconfigure(errors="backslashreplace")
    noted: set[str] = set()
    warnings.formatwarning = lambda message, *_, **__: _note(str(message), noted)
    sys.unraisablehook = _repeat_lost_interrupt
    flags: Container[str] = ()
    try:
        with uninterrupted():  # NumPy loads here, and would blame its installation
            arguments = parse(sys.argv[1:] if argv is None else argv)
        flags = arguments.flags
        arguments.run(arguments)
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "Stopped.", 130)
    except InputError as error:
        return _fail(f"error: {as_flags(str(error), flags)}", 2)
    except BrokenPipeError:
        return 1
    except (QroverError, OSError, MemoryError) as error:
        return _fail(f"error: {as_flags(str(error), flags) or 'out of memory.'}", 1)
    except Exception as error:  # a library that is stopped while it loads reports that as its own failure
        if not isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise
        return _fail("Stopped.", 130)
    return 0


def _note(message: str, noted: set[str]) -> str:
    """Gymnasium colours its warnings, and repeats them for each copy of a simulator."""
    if message in noted:
        return ""
    noted.add(message)
    text = re.sub(r"\x1b\[\d+m(WARN: )?", "", message)
    return f"note: {printable(text)}\n"


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser, or in the hook that JAX runs at each collection."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)


def _fail(message: str, status: int) -> int:
    print(printable(message), file=sys.stderr)
    return status


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top = Parser(prog="qrover", description="Turn a model, a log or a simulator into a policy.")
    top.add_argument("--version", action="version", version=f"qrover {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser: argparse.ArgumentParser = top
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if name in argv[:1]:  # only the command in use is imported
            parser = _fill(command, name)
    arguments, unknown = top.parse_known_args(argv or ["--help"])
    if unknown:
        flags = [flag for flag in parser._option_string_actions if flag.startswith("--")]
        raise InputError(f"{unknown[0]} is not understood. {did_you_mean(unknown[0], flags)}")
    return arguments


def _fill(parser: argparse.ArgumentParser, name: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"qrover.cli.{name}")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.allow_abbrev = False
    parser.epilog = "examples:\n" + "\n".join(f"  {example}" for example in module.EXAMPLES)
    module.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=module.run, flags=frozenset(parser._option_string_actions))
    return parser
