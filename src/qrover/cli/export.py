"""`qrover export`."""

import argparse

from qrover.cli.output import print_json, printable

EXAMPLES = [
    "qrover export runs/machine policy.xlsx",
    "qrover export runs/machine q.parquet --q-values",
    "qrover export runs/lander lander.onnx",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument(
        "file", help=".csv, .xlsx or .parquet for a table; .onnx for a network or linear policy"
    )
    parser.add_argument("--q-values", action="store_true", help="a row for every action, not only the best")
    parser.add_argument(
        "--mask",
        action=argparse.BooleanOptionalAction,
        help="give the ONNX model an input of allowed actions (default: if the simulator gave masks)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def run(arguments: argparse.Namespace) -> None:
    from qrover.exports.export import export

    file = export(
        arguments.folder,
        arguments.file,
        q_values=arguments.q_values,
        mask=arguments.mask,
        overwrite=arguments.overwrite,
    )
    if arguments.json:
        print_json({"out": str(file)})
    else:
        print(printable(f"Saved in {file}"))
