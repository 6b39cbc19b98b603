"""`qrover evaluate`."""

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from qrover.api.evaluate_run import evaluate_run
from qrover.cli.flags import add_log_flags, add_settings, add_simulator_flags, simulator_keywords
from qrover.cli.output import JSON_STATES, SHOWN_STATES, print_json, print_table, print_text
from qrover.core.serialization import as_text, json_label
from qrover.core.settings import Settings, setting, with_default
from qrover.envs.score import Band, Score, metric_text
from qrover.envs.settings import EvaluationSettings
from qrover.offline.settings import OffPolicySettings
from qrover.planning.settings import SolveSettings

if TYPE_CHECKING:
    from qrover.api.results.solution import PolicyValues
    from qrover.offline.evaluation import LogScore

EXAMPLES = [
    "qrover evaluate runs/lander LunarLander-v3 --episodes 100",
    "qrover evaluate runs/lander --watch",
    "qrover evaluate runs/lander --vary gravity=-11.5:-5 sensor_noise=0:0.1",
    "qrover evaluate runs/machine machine.csv --discount 0.95",
    "qrover evaluate runs/history next-year.csv",
]


@dataclass(frozen=True, kw_only=True)
class CriterionSettings(Settings):
    """What may stand beside a discount, or in its place, when a model is evaluated."""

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
    add_settings(parser, "on a model (default: the run's discount, horizon or average)", CriterionSettings)
    parser.add_argument("--start", metavar="TEXT", help="the state that a model's table starts in")
    add_settings(parser, "on a log (off-policy evaluation)", OffPolicySettings)
    add_log_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    with simulator_keywords(arguments.problem, arguments) as keywords:
        if arguments.start is not None:
            keywords["env_kwargs"]["start"] = arguments.start
        problem, value, log = evaluate_run(arguments.folder, **keywords)
    if log is not None:
        _print_log_score(cast("LogScore", value), problem, log.cost, arguments.json)
    elif isinstance(value, Score):
        _print_score(value, problem, arguments.json)
    else:
        _print_values(cast("PolicyValues", value), problem, arguments.json)


def _print_score(score: Score, problem: str, as_json: bool) -> None:
    if as_json:
        print_json({"problem": problem, **score.as_dict()})
        return
    verb = "costs" if score.cost else "scores"
    print_text(f"On {score.count:,} episodes of {problem}, the policy {verb} {score}.")
    if len(score.returns) > 1 and (score.measures or not score.unvaried):
        totals = {"cost" if score.cost else "return": score} | score.measures
        rows = [(name, *_spread(total)) for name, total in totals.items()]
        print_table(["", "mean", *(f"{100 * x:g}%" for x in score.quantiles)], rows)
    if score.metrics:
        print_table(["info", "mean"], [(name, metric_text(x)) for name, x in score.metrics.items()])
    if score.across:
        print_table(
            ["varied", "values", "episodes", "score", "low", "high", ""], map(_band_row, score.across)
        )


def _spread(score: Score) -> list[float]:
    return [float(f"{x:.4g}") for x in (score.mean, *score.quantiles.values())]


def _band_row(band: Band) -> tuple[object, ...]:
    figures = (float(f"{x:.3g}") for x in (band.score.mean, band.score.low, band.score.high))
    return band.name, band.values, band.score.count, *figures, "breaks" if band.breaks else ""


def _print_values(exact: "PolicyValues", problem: str, as_json: bool) -> None:
    count, most = len(exact.states), JSON_STATES if as_json else SHOWN_STATES
    rows = list(zip(exact.states[:most], exact.values[:most].tolist(), strict=True))
    if as_json:
        values = [{"state": json_label(state), "value": x} for state, x in rows] if count <= most else None
        figures = {"mean": exact.mean, "error_bound": exact.error_bound, "values": values}
        print_json({"problem": problem} | figures | ({"measures": exact.measures} if exact.measures else {}))
        return
    print_table(["state", "value"], [(as_text(state), x) for state, x in rows])
    if count > most:
        print(f"... and {count - most:,} more states.\n")
    start = "" if exact.mean is None else f" From the start, the value is {exact.mean:.6g}."
    print_text(f"These are the policy's values on {problem}, to within {exact.error_bound:.2g}.{start}")
    for name, value in exact.measures.items():
        values_of = exact.measure_values[name]
        span = f"{values_of.min():.6g} to {values_of.max():.6g}, by state"
        print_text(f"Its {name} is {span if value is None else format(value, '.6g')}.")


def _print_log_score(score: "LogScore", problem: str, cost: bool, as_json: bool) -> None:
    if as_json:
        print_json({"problem": problem, **score.as_dict()})
        return
    rows = ((method, each.mean, each.low, each.high) for method, each in score.estimates.items())
    print_table(["method", "cost" if cost else "value", "low", "high"], rows)
    covered = (
        f"does not cover {100 * score.uncovered:.3g}% of its" if score.uncovered else "covers all of its"
    )
    lines = [
        f"On {problem}, the policy's {'cost' if cost else 'value'} by {score.method} is {score}.",
        f"The log {covered} decisions. The effective sample size is "
        f"{score.effective_rows:,.0f} rows, or {score.effective_sample_size:,.1f} episodes for "
        "importance sampling.",
        *score.notes,
    ]
    print_text("\n".join(lines))
