"""The page of a trained agent."""

from typing import Any, NamedTuple

from qrover.mdp.description import VideoDrawing
from qrover.policies.table import TablePolicy
from qrover.report.charts import Chart, Series
from qrover.report.colours import BLUE, GREEN, GREY, ORANGE
from qrover.report.command import call, command, given, opened_with, typable
from qrover.report.numbers import number
from qrover.report.page import Fact, Page, Score
from qrover.report.policies import ESTIMATES, policy_maps, policy_table
from qrover.report.replays import replays, shown_and_spare
from qrover.storage.record import Record, recorded_score


class Measure(NamedTuple):
    """A column of the history that has a chart to itself."""

    title: str
    note: str
    log: bool = False


MEASURES = {
    "epsilon": Measure("Exploration (ε)", "The chance of a random action while training."),
    "loss": Measure("Loss", "It need not fall: as the policy improves, its targets move.", log=True),
    "regret": Measure("Regret", "What learning has lost so far, against acting at best throughout."),
    "q_error": Measure("Distance from Q*", "The largest error among the actions that were tried.", log=True),
}
_DRAWN_ELSEWHERE = (
    "steps",
    "episodes",
    "trial_episodes",
    "score",
    "return",
    "predicted",
    "realised",
    "value",
    "optimal_value",
    "generation",
)


def page(record: Record) -> Page:
    players, table, maps, curve = replays(record), None, [], _curve(record)
    if isinstance(record.policy, TablePolicy):
        table = policy_table(record.policy, record.drawing, ESTIMATES)
        maps = policy_maps(record.policy, record.drawing)
    maps, spares = shown_and_spare(maps, players)
    failure, score = (
        record.drawing.failure if isinstance(record.drawing, VideoDrawing) else None,
        recorded_score(record),
    )
    return Page(
        f"{record.problem}: {record.result['method']}",
        record.answer + (f"\nThere is no film ({failure})." if failure else ""),
        _facts(record),
        [*players, curve, _forecast(record), *_measures(record), *maps, table],
        _command(record),
        record.settings,
        spares,
        Score(f"mean {curve.y}", score, record.result["cost"]) if score else None,
        curve,
    )


def _facts(record: Record) -> list[Fact]:
    result, score = record.result, recorded_score(record)
    facts = []
    if score:
        facts.append(Fact.of("Cost" if result["cost"] else "Score", score))
    if result["target"] is not None:
        met = "met" if result["stopped"] == "target" else ""
        facts.append(Fact("Target", number(result["target"]), met))
    kept = f"policy kept from step {result['policy_steps']:,}" * (result["policy_steps"] != result["steps"])
    return [
        *facts,
        Fact("Steps", f"{result['steps']:,}", kept),
        Fact(
            "Training time",
            f"{number(result['seconds'], 2)} s",
            f"{result['method']}, seed {record.settings['seed']}",
        ),
    ]


def _series(record: Record, column: str, name: str, **look: Any) -> list[Series]:
    history = record.history
    return [Series(name, history["steps"], history[column], **look)] if column in history else []


def _curve(record: Record) -> Chart:
    series = [
        *_series(record, "return", "while exploring", style="faint", colour=GREY),
        *_series(record, "score", "trials of the policy", style="dotted line", colour=BLUE),
    ]
    target, name = record.result["target"], "cost" if record.result["cost"] else "return"
    note = f"The mean {name} of an episode. Trials are short, so they are noisier than the final score."
    levels = [] if target is None else [("target", target)]
    return Chart("Learning curve", note, series=series, x="steps", y=name, levels=levels)


def _forecast(record: Record) -> Chart:
    series = [
        *_series(record, "predicted", "predicted", style="dashed", colour=ORANGE),
        *_series(record, "realised", "realised in trials", style="dotted line", colour=BLUE),
        *_series(record, "value", "exact, from the model", colour=GREEN),
        *_series(record, "optimal_value", "optimum", style="faint", colour=GREY),
    ]
    name = "discounted cost" if record.result["cost"] else "discounted return"
    note = "What the agent expects from the start of an episode, and what it gets. They should meet."
    return Chart(f"Predicted against realised {name.split()[1]}", note, series=series, x="steps", y=name)


def _measures(record: Record) -> list[Chart]:
    charts = []
    for column in (name for name in record.history if name not in _DRAWN_ELSEWHERE):
        words = column.replace("_", " ")
        title, note, log = MEASURES.get(column, Measure(words.capitalize(), ""))
        log = log and not (record.history[column] < 0).any()
        charts.append(Chart(title, note, series=_series(record, column, words), x="steps", log_y=log))
    return charts


def _command(record: Record) -> str:
    settings, name = given(record), record.invocation.named
    if not name and (source := record.invocation.model) and source.kind == "builtin":
        name, settings = source.name, {"env_kwargs": opened_with(record)} | settings
    if name and typable(settings):
        return command("train", [name], settings)
    return call("train", repr(name) if name else "simulator", settings)
