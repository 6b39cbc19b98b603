"""`qrover evaluate`."""

import argparse

from qrover.api.evaluate import Playing, evaluate
from qrover.cli import logs
from qrover.cli.flags import add_settings, given_settings
from qrover.cli.output import print_json, print_table, printable
from qrover.cli.simulators import add_simulator_flags, allow_local_module, recorded_problem
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.envs.score import Band
from qrover.logs.log import Log
from qrover.offline.settings import Appraising
from qrover.record import Record
from qrover.runs.reading import read_record

EXAMPLES = [
    "qrover evaluate runs/lander LunarLander-v3 --episodes 100",
    "qrover evaluate runs/lander --vary gravity=-11.5:-5 sensor_noise=0:0.1",
    "qrover evaluate runs/machine machine.csv --discount 0.95",
    "qrover evaluate runs/history next-year.csv",
]
MOST_ROWS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument(
        "problem", nargs="?", help="a simulator, a built-in, a model or a log (default: the run's)"
    )
    add_simulator_flags(parser)
    add_settings(parser, "settings (a model is evaluated exactly, unless --episodes is given)", Playing)
    add_settings(parser, "on a log", Appraising)
    logs.add_log_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    if record.policy is None:
        raise InputError(f"{arguments.folder} holds no policy. Give the folder of a solve, fit or train run.")
    if _ran_on_log(record, arguments):
        return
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


def _ran_on_log(record: Record, arguments: argparse.Namespace) -> bool:
    """A log is read as that of a fit run was, unless flags say otherwise."""
    typed, settings = logs.split(given_settings(arguments))
    fitted = record.kind == "fit"
    reading = (logs.split(record.settings)[0] if fitted else {}) | typed
    name = arguments.problem or record.problem
    if not (typed or (fitted and not arguments.problem) or logs.holds_log(name, reading)):
        return False
    log = Log.read(name, **reading)
    settings = {"discount": record.settings.get("discount")} | settings
    score = evaluate(record.policy, log, progress=not arguments.quiet, **settings)
    if arguments.json:
        print_json({"problem": name, **score.as_dict()})
    else:
        logs.print_score(score, name, log.cost)
    return True


def _band_row(band: Band) -> tuple[object, ...]:
    figures = (float(f"{x:.3g}") for x in (band.score.mean, band.score.low, band.score.high))
    return band.name, band.values, band.score.count, *figures, "breaks" if band.breaks else ""
