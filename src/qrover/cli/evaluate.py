"""`qrover evaluate`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.api.evaluate import EvaluationSettings, evaluate
from qrover.api.load import load
from qrover.api.problem import resolve
from qrover.cli import logs
from qrover.cli.flags import TABLE_KEYWORDS, add_settings, given_settings
from qrover.cli.output import print_json, print_table, printable
from qrover.cli.simulators import add_simulator_flags, recorded_problem, simulating
from qrover.cli.solve import JSON_STATES, SHOWN_STATES
from qrover.core.errors import InputError
from qrover.core.serialization import as_text, json_label
from qrover.core.settings import Settings, setting, with_default
from qrover.envs.score import Band, Score
from qrover.logs.log import Log
from qrover.mdp.model import MDP
from qrover.offline.settings import OffPolicySettings
from qrover.planning.settings import SolveSettings
from qrover.report.command import opened_with
from qrover.storage.reading import read_record
from qrover.storage.record import Record

if TYPE_CHECKING:
    from qrover.planning.evaluation import PolicyValues

EXAMPLES = [
    "qrover evaluate runs/lander LunarLander-v3 --episodes 100",
    "qrover evaluate runs/lander --watch",
    "qrover evaluate runs/lander --vary gravity=-11.5:-5 sensor_noise=0:0.1",
    "qrover evaluate runs/machine machine.csv --discount 0.95",
    "qrover evaluate runs/history next-year.csv",
]


@dataclass(frozen=True, kw_only=True)
class Criterion(Settings):
    horizon: int | None = with_default(SolveSettings, "horizon", None)
    average: bool = setting(False, "the long-run average for each step, in place of a total")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument(
        "problem", nargs="?", help="a simulator, a built-in, a model or a log (default: the run's)"
    )
    add_simulator_flags(parser)
    add_settings(
        parser, "settings (a model is evaluated exactly, unless --episodes is given)", EvaluationSettings
    )
    add_settings(parser, "on a model (default: the run's discount, horizon or average)", Criterion)
    parser.add_argument("--start", metavar="TEXT", help="the state that a model's table starts in")
    add_settings(parser, "on a log", OffPolicySettings)
    logs.add_log_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    if record.policy is None:
        raise InputError(f"{arguments.folder} holds no policy. Give the folder of a solve, fit or train run.")
    if _ran_on_log(record, arguments):
        return
    problem = arguments.problem or recorded_problem(record, arguments.folder)
    with simulating(problem, arguments) as keywords:
        keywords["env_kwargs"] |= {name: keywords.pop(name) for name in TABLE_KEYWORDS & keywords.keys()}
        source = record.invocation.model
        if not arguments.problem or (source and source.kind == "table" and Path(problem).is_file()):
            recorded = record.settings.get("env_kwargs", opened_with(record))
            keywords["env_kwargs"] = recorded | keywords["env_kwargs"]
        if arguments.start is not None:
            keywords["env_kwargs"]["start"] = arguments.start
        keywords["problem"], keywords["env_kwargs"] = resolve(problem, keywords["env_kwargs"])
        if isinstance(keywords["problem"], MDP) and not (keywords["vary"] or keywords.get("watch")):
            keywords |= _recorded_criterion(record, keywords)
        value = evaluate(_policy(record, arguments.folder), **keywords)
    if isinstance(value, Score):
        _print_score(value, problem, arguments.json)
    else:
        _print_values(value, problem, arguments.json)


def _policy(record: Record, folder: str) -> Any:
    """Under a horizon it may change with the step, which only the whole solution tells."""
    return load(folder) if record.settings.get("horizon") else record.policy


def _recorded_criterion(record: Record, typed: dict[str, Any]) -> dict[str, Any]:
    """A model is valued as the run valued it, unless flags say otherwise."""
    names = ["discount", *Criterion.names()]
    if typed.keys() & {*names, "episodes"}:
        return {}
    return {name: record.settings[name] for name in names if record.settings.get(name) is not None}


def _print_score(score: Score, problem: str, as_json: bool) -> None:
    if as_json:
        print_json({"problem": problem, **score.as_dict()})
        return
    verb = "costs" if score.cost else "scores"
    print(printable(f"On {score.count:,} episodes of {problem}, the policy {verb} {score}."))
    if score.across:
        print_table(
            ["varied", "values", "episodes", "score", "low", "high", ""], map(_band_row, score.across)
        )


def _print_values(exact: "PolicyValues", problem: str, as_json: bool) -> None:
    count, most = len(exact.states), JSON_STATES if as_json else SHOWN_STATES
    rows = list(zip(exact.states[:most], exact.values[:most].tolist(), strict=True))
    if as_json:
        values = [{"state": json_label(state), "value": x} for state, x in rows] if count <= most else None
        print_json(
            {"problem": problem, "mean": exact.mean, "error_bound": exact.error_bound, "values": values}
        )
        return
    print_table(["state", "value"], [(as_text(state), x) for state, x in rows])
    if count > most:
        print(f"... and {count - most:,} more states.\n")
    start = "" if exact.mean is None else f" From the start, the value is {exact.mean:.6g}."
    print(printable(f"These are the policy's values on {problem}, to within {exact.error_bound:.2g}.{start}"))


def _ran_on_log(record: Record, arguments: argparse.Namespace) -> bool:
    """A log is read as that of a fit run was, unless flags say otherwise."""
    typed, settings = logs.split(given_settings(arguments))
    fitted = record.kind == "fit"
    reading = (logs.split(record.settings)[0] if fitted else {}) | typed
    name = arguments.problem or record.problem
    chance = record.settings.get("env_kwargs", opened_with(record)).get("probability", "probability")
    if not (typed.keys() - TABLE_KEYWORDS or (fitted and (typed or not arguments.problem))):
        kind = logs.table_kind(name, reading, chance)
        if kind == "model" or not (kind or typed):
            return False
    log = Log.read(arguments.problem or (record.fit and list(record.fit.paths)) or name, **reading)
    settings = {"discount": record.settings.get("discount")} | settings
    score = evaluate(_policy(record, arguments.folder), log, progress=not arguments.quiet, **settings)
    if arguments.json:
        print_json({"problem": name, **score.as_dict()})
    else:
        logs.print_score(score, name, log.cost)
    return True


def _band_row(band: Band) -> tuple[object, ...]:
    figures = (float(f"{x:.3g}") for x in (band.score.mean, band.score.low, band.score.high))
    return band.name, band.values, band.score.count, *figures, "breaks" if band.breaks else ""
