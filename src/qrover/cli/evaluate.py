"""`qrover evaluate`."""

import argparse

from qrover.api.evaluate import Playing, evaluate
from qrover.cli.flags import add_settings, given_settings
from qrover.cli.output import print_json, print_table, printable
from qrover.cli.simulators import add_simulator_flags, allow_local_module, recorded_problem
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.envs.score import Band
from qrover.runs.reading import read_record

EXAMPLES = [
    "qrover evaluate runs/lander LunarLander-v3 --episodes 100",
    "qrover evaluate runs/lander --vary gravity=-11.5:-5 sensor_noise=0:0.1",
    "qrover evaluate runs/machine machine.csv --discount 0.95",
]
MOST_ROWS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument(
        "problem", nargs="?", help="a simulator, a built-in or a model's table (default: the run's)"
    )
    add_simulator_flags(parser)
    add_settings(parser, "settings (a model is evaluated exactly, unless --episodes is given)", Playing)


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    if record.policy is None:
        raise InputError(f"{arguments.folder} holds no policy. Give the folder of a solve, fit or train run.")
    problem = arguments.problem or recorded_problem(record, arguments.folder)
    allow_local_module(problem)
    env_kwargs = dict(arguments.env_kwargs)
    if not arguments.problem:
        env_kwargs = record.settings.get("env_kwargs", {}) | env_kwargs
    value = evaluate(
        record.policy,
        problem,
        env_kwargs=env_kwargs,
        vary=dict(arguments.vary),
        progress=not arguments.quiet,
        **given_settings(arguments),
    )
    if arguments.json:
        print_json({"problem": problem, **value.as_dict()})
    elif isinstance(value, Estimate):
        print(printable(f"The policy scores {value} on {value.count:,} episodes of {problem}."))
        if across := getattr(value, "across", ()):
            print_table(["varied", "values", "episodes", "score", "low", "high", ""], map(_band_row, across))
    else:
        table = value.to_frame()
        print_table(table.columns, table.head(MOST_ROWS).iter_rows())
        print(printable(value))


def _band_row(band: Band) -> tuple[object, ...]:
    figures = (float(f"{x:.3g}") for x in (band.score.mean, band.score.low, band.score.high))
    return band.name, band.values, band.score.count, *figures, "breaks" if band.breaks else ""
