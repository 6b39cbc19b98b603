"""The flags that describe a log, which `fit` and `evaluate` share."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.cli import flags
from qrover.cli.output import print_table, printable
from qrover.core.errors import InputError
from qrover.logs.settings import Layout

if TYPE_CHECKING:
    from qrover.offline.evaluation import LogScore

READING = [*Layout.names(), "terminal"]


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_settings(parser, "reading a log (repeat a flag for several columns)", Layout)
    parser.add_argument(
        "--terminal",
        action="append",
        default=argparse.SUPPRESS,
        metavar="TEXT",
        help='a state of the log that ends an episode; repeat it for several, or say "dead-ends" or "none"',
    )
    parser.set_defaults(setting_names=[*parser.get_default("setting_names"), "terminal"])


def split(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `Log.read`, and the others."""
    reading = {name: value for name, value in settings.items() if name in READING}
    return reading, {name: value for name, value in settings.items() if name not in READING}


def table_kind(name: str, reading: dict[str, Any], probability: str) -> str | None:
    """A file of actions is a "model" if it has probabilities and no episodes, and otherwise a "log"."""
    if not Path(name).is_file():
        return None
    from qrover.tables.sources import read_table

    actions = reading.get("action") or ["action"]
    with contextlib.suppress(InputError):
        table = read_table(
            name, [*actions, probability], **{x: reading.get(x) for x in ("sheet", "encoding")}
        )
        if table.find(actions[0]):
            return "model" if table.find(probability) and not table.find("episode") else "log"
    return None


def print_score(score: "LogScore", name: str, cost: bool) -> None:
    rows = ((method, each.mean, each.low, each.high) for method, each in score.estimates.items())
    print_table(["method", "cost" if cost else "value", "low", "high"], rows)
    covered = (
        f"does not cover {100 * score.uncovered:.3g}% of its" if score.uncovered else "covers all of its"
    )
    lines = [
        f"On {name}, the policy {'costs' if cost else 'earns'} {score}, by {score.method}.",
        f"The log {covered} decisions. The effective sample size is "
        f"{score.effective_rows:,.0f} rows, or {score.effective_sample_size:,.1f} episodes for "
        "importance sampling.",
        *score.notes,
    ]
    print(printable("\n".join(lines)))
