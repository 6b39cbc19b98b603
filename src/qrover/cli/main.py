"""The entry point: picks the command, and turns errors into a line and an exit status.

A command has a function that adds its arguments to a parser, one that runs it, and examples for its help.
"""

import _thread
import argparse
import ast
import io
import re
import shlex
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qrover import __version__
from qrover.cli.flags import Parser
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, QroverError, did_you_mean, printable
from qrover.core.settings import flag, synonym_hint
from qrover.tables import TABLE_KEYWORDS

COMMANDS = {
    "solve": "solve a known model (an MDP) exactly, by dynamic programming",
    "problems": "list the built-in problems",
    "fit": "find a better policy in a log of past decisions (offline RL)",
    "train": "train an agent in a simulator, by reinforcement learning",
    "bandit": "compare multi-armed bandit methods in simulated runs",
    "evaluate": "score a saved policy (policy evaluation; off-policy, on a log)",
    "distill": "turn a saved policy into a rule that a person can read (a decision tree)",
    "report": "rebuild a run's report, or compare several runs",
    "export": "write a policy as Python, SQL, CSV, Excel, Parquet or ONNX",
    "sweep": "train on many seeds and settings (hyperparameters), and compare them",
}


# The library's errors name keywords, as in `terminal=['sold']`. These patterns find them.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_VALUE = rf"True|False|{_QUOTED}|\[(?:{_QUOTED}|[^\]'\"])*\]|\d+(?:\.\d+)?"
_VERBATIM = rf"(?<!\w){_QUOTED}|--[\w-]+ \w+="  # the user's own text, and the argument of a flag
_ASIDE = rf" \((?P<aside>\w+)=(?:{_VALUE})?\)"  # as in "--overwrite (overwrite=True)"
_KEYWORD = rf"(?<!\S)(?P<name>[a-z_]+)=(?P<value>{_VALUE})?(?=[,.;:]?(?:\s|$))"


class Command(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    examples: Sequence[str]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks many characters
        sys.stdout.reconfigure(errors="backslashreplace")
    noted: set[str] = set()
    warnings.formatwarning = lambda message, *_, **__: _note(str(message), noted)
    sys.unraisablehook = _repeat_lost_interrupt
    flags: Collection[str] = ()
    try:
        with uninterrupted():  # NumPy loads here, and reports an interrupt as a broken installation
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


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top = Parser(prog="qrover", description="Turn a model, a log or a simulator into a policy.")
    top.add_argument("--version", action="version", version=f"qrover {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            _add_command(parser, _import_command(name))
    arguments, unknown = top.parse_known_args(argv or ["--help"])
    if unknown:
        raise _unknown_argument(unknown[0], arguments.flags)
    return arguments


def _import_command(name: str) -> Command:
    """Only the command in use is imported, which keeps the program quick to start."""
    match name:
        case "solve":
            from qrover.cli import solve

            return Command(solve.add_arguments, solve.run, solve.EXAMPLES)
        case "fit":
            from qrover.cli import fit

            return Command(fit.add_arguments, fit.run, fit.EXAMPLES)
        case "train":
            from qrover.cli import train

            return Command(train.add_arguments, train.run, train.EXAMPLES)
        case "evaluate":
            from qrover.cli import evaluate

            return Command(evaluate.add_arguments, evaluate.run, evaluate.EXAMPLES)
        case "distill":
            from qrover.cli import distill

            return Command(distill.add_arguments, distill.run, distill.EXAMPLES)
        case "sweep":
            from qrover.cli import sweep

            return Command(sweep.add_arguments, sweep.run, sweep.EXAMPLES)
    from qrover.cli import tools

    return {
        "bandit": Command(tools.add_bandit_arguments, tools.run_bandit, tools.BANDIT_EXAMPLES),
        "problems": Command(tools.add_problems_arguments, tools.run_problems, tools.PROBLEMS_EXAMPLES),
        "report": Command(tools.add_report_arguments, tools.run_report, tools.REPORT_EXAMPLES),
        "export": Command(tools.add_export_arguments, tools.run_export, tools.EXPORT_EXAMPLES),
    }[name]


def _add_command(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.allow_abbrev = False
    parser.epilog = "examples:\n" + "\n".join(f"  {example}" for example in command.examples)
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.set_defaults(run=command.run)


def _unknown_argument(argument: str, flags: Collection[str]) -> InputError:
    """Offer our flag for another library's word, or else a near spelling."""
    long_flags = [each for each in flags if each.startswith("--")]
    word = argument.partition("=")[0]
    synonym = word.startswith("-") and synonym_hint(_keyword(word), list(map(_keyword, long_flags)), flag)
    return InputError(f"{argument} is not understood. {synonym or did_you_mean(word, long_flags)}")


def _keyword(word: str) -> str:
    return word.lstrip("-").replace("-", "_")


def as_flags(message: str, flags: Collection[str]) -> str:
    """An error for the command line: `terminal=['sold']` becomes `--terminal sold`, if there is that flag."""

    def rewritten(match: re.Match[str]) -> str:
        if match["aside"] and flag(match["aside"]) in message:
            return ""
        return (match["name"] and _as_flag(match["name"], match["value"], flags)) or match[0]

    return re.sub(f"{_VERBATIM}|{_ASIDE}|{_KEYWORD}", rewritten, message)


def _as_flag(name: str, text: str | None, flags: Collection[str]) -> str | None:
    """A keyword, with the Python `text` of its value if it has one, as this command takes it."""
    try:
        value = ast.literal_eval(text or "None")
    except (ValueError, SyntaxError):
        return None
    if flag(name) not in flags:
        passed_on = name in TABLE_KEYWORDS and "--env-kwargs" in flags
        return f"--env-kwargs {name}={shlex.quote(text) if text else ''}" if passed_on else None
    if value is None or isinstance(value, bool):
        return flag(f"no_{name}" if value is False else name)
    words = [str(each) for each in (value if isinstance(value, list) else [value])]
    return " ".join(f"{flag(name)} {repr(x) if x in '.,' else shlex.quote(x)}" for x in words)


def _note(message: str, noted: set[str]) -> str:
    """A warning as one plain line, once. Gymnasium colours them, and repeats them for each simulator."""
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
