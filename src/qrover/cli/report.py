"""`qrover report`."""

import argparse
from pathlib import Path

from qrover.cli.output import print_json, printable

EXAMPLES = [
    "qrover report runs/lander",
    "qrover report runs/dqn runs/ppo --out both.html",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="folder", help="a run folder; several are compared")
    parser.add_argument(
        "--out", metavar="FILE", help="the page (default: the folder's report.html, or a new comparison.html)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def run(arguments: argparse.Namespace) -> None:
    from qrover.api.compare import compare, rebuild_report, unused_file

    first, *others = arguments.folders
    if others or arguments.out:
        out = arguments.out or unused_file(Path("comparison.html"))
        file = compare(first, *others).save(out, arguments.overwrite)
    else:
        file = rebuild_report(first)
    if arguments.json:
        print_json({"out": str(file)})
    else:
        print(printable(f"Saved in {file}"))
