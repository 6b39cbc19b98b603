"""`qrover fit`."""

import argparse
from typing import TYPE_CHECKING, Any

from qrover.cli import flags
from qrover.cli.output import JSON_STATES, print_record, print_table, print_text, saved_text
from qrover.core.errors import InputError
from qrover.offline.settings import FitSettings

if TYPE_CHECKING:
    import polars as pl

EXAMPLES = [
    "qrover fit history.csv --state age --state wear --action decision --cost cost \\\n"
    "      --episode machine --time month --discount 0.95 --out runs/history",
    "qrover fit games.csv --terminal dead-ends --discount 1",
    "qrover fit offers.csv --one-step --state income --bins income=5 --action offer --reward bought",
]
SHOWN_ROWS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", nargs="+", help="a table with a row for each past decision of the behaviour policy, or several"
    )
    flags.add_settings(parser, "fitting", FitSettings)
    parser.add_argument(
        "--bins",
        nargs="+",
        action="extend",
        metavar="N|COLUMN=N|COLUMN=EDGE,EDGE",
        help="put the state's numbers in bins",
    )
    flags.add_log_flags(parser)
    flags.add_out(parser)


def run(arguments: argparse.Namespace) -> None:
    settings, reading = flags.split_settings(arguments, FitSettings)
    bins = _bins(arguments.bins)

    from qrover.api.fit import fit_log
    from qrover.api.results.base import result_files
    from qrover.logs.log import Log

    with flags.claimed_out(arguments) as folder:
        log = Log.read(arguments.log, **reading)
        fitted = fit_log(log, settings, bins, progress=not arguments.quiet, summarise=bool(folder))
        if folder:
            folder.put(result_files(fitted))
    if arguments.json:
        advice = fitted.to_frame()
        rows = advice.to_dicts() if len(advice) <= JSON_STATES else None
        print_record(fitted.to_record(), arguments, folder.path if folder else None, advice=rows)
    else:
        (_print_actions if fitted.table is None else _print_changes)(fitted.to_frame())
        print_text(f"{fitted}\n{saved_text(folder.path if folder else None)}")


def _bins(typed: list[str] | None) -> Any:
    if not typed or (len(typed) == 1 and "=" not in typed[0]):
        return typed and flags.literal(typed[0])
    try:
        return dict(map(flags.keyword, typed))
    except argparse.ArgumentTypeError as error:
        raise InputError(f"--bins takes one count, or for each column: {error}.") from None


def _print_actions(advice: "pl.DataFrame") -> None:
    """For trees or a network: the actions that are advised most."""
    names = advice.columns[: advice.columns.index("past_share")]
    shown = advice.sort("advised_share", descending=True, maintain_order=True).head(SHOWN_ROWS)
    rows = [
        [
            *(row[name] for name in names),
            f"{row['past_share']:.1%}",
            f"{row['advised_share']:.1%}",
            _advantage(row),
        ]
        for row in shown.iter_rows(named=True)
    ]
    print_table([*names, "past share", "advised share", "advantage where advised"], rows)


def _print_changes(advice: "pl.DataFrame") -> None:
    """For a table: the states whose changes matter most."""
    changes = advice.filter("changed").sort("gain_share", descending=True, maintain_order=True)
    if not len(changes):
        return
    names = advice.columns[: advice.columns.index("changed")]
    share, rows = names.index("past_share"), []
    for row in changes.head(SHOWN_ROWS).iter_rows(named=True):
        cells = [row[name] for name in names]
        cells[share - 1 : share + 1] = [f"{cells[share - 1]} ({cells[share]:.0%})"]
        rows.append([*("(blank)" if cell is None else cell for cell in cells), _advantage(row)])
    header = [name.removesuffix("_action") for name in names if name != "past_share"]
    print_table([*header, "advantage"], rows)
    if more := len(changes) - len(rows):
        print(f"... and {more:,} smaller changes. A run folder (--out) has every state, in advice.csv.\n")


def _advantage(row: dict[str, Any]) -> str:
    if row.get("advantage") is None:
        return ""
    return f"{row['advantage']:.3g} ({row['advantage_low']:.3g} to {row['advantage_high']:.3g})"
