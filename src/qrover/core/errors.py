"""Errors that the user can mend, and the wording that messages share.

Each error gives the place, the cause and the fix.
"""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class QroverError(Exception):
    """A failure that the user can mend."""


class InputError(QroverError, ValueError):
    """A model, log, simulator, setting or folder that cannot be used as given."""


class SimulatorError(QroverError, RuntimeError):
    """The user's simulator raised. The original exception is the `__cause__`."""


class NotConverged(QroverError):
    """The tolerance was not met. `partial` holds the result as far as it got."""

    def __init__(self, message: str, partial: object = None) -> None:
        super().__init__(message)
        self.partial: Any = partial  # its class is defined in a higher layer


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training or a sweep. `partial` holds the run as far as it got, not yet scored."""

    def __init__(self, message: str, partial: object = None) -> None:
        super().__init__(message)
        self.partial: Any = partial  # its class is defined in a higher layer


class StopTraining(Exception):
    """Raise this in a callback to end training early. The best policy is still scored and saved."""


def did_you_mean(name: object, known: Iterable[object], most: int = 12) -> str:
    """A sentence that offers the nearest known name, or else lists the first `most`, if that is not 0."""
    names = [str(each) for each in known]
    by_lower_case = {each.casefold(): each for each in names}
    if close := difflib.get_close_matches(str(name).casefold(), by_lower_case, n=1, cutoff=0.7):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from {', '.join(names[:most])}{', ...' if len(names) > most else '.'}" if most else ""


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(value: object) -> str:
    """Text with its control characters spelled out, as they can steer a terminal or reorder a page.

    Line ends stay, and so do the no-break space and the joiners that some scripts need.
    """
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\xa0\u200c\u200d" else repr(c)[1:-1] for c in text)


def missing_extra(extra: str, purpose: str) -> InputError:
    return InputError(
        f'{purpose} needs the {extra} extra. In qrover\'s source folder, run: pip install ".[{extra}]"'
    )


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error
