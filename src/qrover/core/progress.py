"""Progress events, and the bar that shows them on standard error."""

import contextlib
import contextvars
import inspect
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qrover.core.errors import InputError


@dataclass(frozen=True)
class Progress:
    """Where a long job stands. `current` is the work in hand, such as a sweep or a policy.

    In training, `row` is the whole row that the history has just gained, and is empty between rows.
    """

    task: str
    done: float
    total: float | None = None
    figures: Mapping[str, float] = field(default_factory=dict)
    current: Any = None  # its class depends on the task
    row: Mapping[str, float] = field(default_factory=dict)


Callback = Callable[[Progress], object]

SECONDS_BETWEEN_LINES = 2.0

# The command sets this while a user's function builds a model, since it cannot pass a keyword there.
shown_by_default = contextvars.ContextVar("shown_by_default", default=False)


def check_callback(callback: object) -> None:
    if callback is None:
        return
    if isinstance(callback, list | tuple):
        raise InputError(
            f"callback takes one function, not a {type(callback).__name__}. "
            "For several, write callback=lambda event: [each(event) for each in functions]."
        )
    fix = "Give a function of one argument, the Progress event, such as callback=print."
    if not callable(callback):
        raise InputError(f"callback cannot be a {type(callback).__name__}. {fix}")
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        raise InputError(f"callback takes the arguments {inspect.signature(callback)}. {fix}") from None
    except ValueError:  # some built-in functions have no signature
        pass


@contextlib.contextmanager
def progress_reporter(callback: Callback | None, progress: bool | None) -> Iterator[Callback]:
    """One function that passes each event to the user's callback and, if `progress`, to the screen."""
    check_callback(callback)
    with contextlib.ExitStack() as stack:
        listeners = [callback] if callback else []
        if shown_by_default.get() if progress is None else progress:
            listeners.append(stack.enter_context(_bar()) if sys.stderr.isatty() else _lines())

        def notify(event: Progress) -> None:
            for listener in listeners:
                listener(event)

        yield notify


def _describe(event: Progress) -> str:
    count = f"{event.done:,.0f}" + (f"/{event.total:,.0f}" if event.total else "")
    return "  ".join([count, *(f"{name} {x:.4g}" for name, x in event.figures.items() if x == x)])


def _lines() -> Callback:
    """For logs and pipes, where a bar cannot be redrawn."""
    due = time.monotonic() + SECONDS_BETWEEN_LINES / 2

    def show(event: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + SECONDS_BETWEEN_LINES
            print(f"{event.task}: {_describe(event)}", file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def _bar() -> Iterator[Callback]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[text]}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, expand=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task("starting", total=None, text="")
        yield lambda event: bar.update(
            task, description=event.task, completed=event.done, total=event.total, text=_describe(event)
        )


def step_counter(notify: Callback, task: str) -> Callable[[], object]:
    """A function that reports one more step of a task of unknown length."""
    steps = itertools.count(1)
    return lambda: notify(Progress(task, next(steps)))
