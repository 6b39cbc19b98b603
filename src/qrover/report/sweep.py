"""The page of a sweep."""

import re
from typing import Any

import numpy as np

from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.command import call, command, typable
from qrover.report.formatting import number
from qrover.report.page import ComparedScore, Fact, Page
from qrover.storage.record import Record

MOST_DRAWN = 8
MOST_SETTINGS_DRAWN = 4
LONGEST_LABEL = 28
_AXES = ("grid", "search")


def page(record: Record) -> Page:
    word = "cost" if record.result["cost"] else "score"
    curves = [
        Series(name, record.history["steps"], x) for name, x in record.history.items() if name != "steps"
    ]
    note = "Interquartile means of short trials during training. A run that has stopped keeps its last."
    blocks = [
        _intervals(record, word),
        Chart("Learning", note, series=curves, x="steps", y=word),
        *_effects(record, word),
        _ranking(record, word),
        _runs(record, word),
    ]
    title = f"{record.problem}: sweep"
    shown = Page(title, record.answer, _facts(record, word), blocks, _command(record), record.settings)
    if score := record.result["score"]:
        shown.score = ComparedScore(word, Estimate.from_dict(score), record.result["cost"])
    return shown


def _facts(record: Record, word: str) -> list[Fact]:
    result, facts = record.result, []
    if result["score"]:
        score = Estimate.from_dict(result["score"])
        name = f"Winner's {word} on fresh seeds" if result["ranking"][1:] else word.capitalize()
        interval = f"{number(score.low)} to {number(score.high)}, " * (score.count > 1)
        facts.append(Fact(name, number(score.mean), f"{interval}from {counted(score.count, 'seed')}"))
    pruned = sum(each["pruned"] for each in result["ranking"])
    seconds = sum(run["seconds"] or 0 for run in result["runs"])
    return [
        *facts,
        Fact("Configurations", f"{len(result['ranking']):,}", f"{pruned:,} pruned" * bool(pruned)),
        Fact("Runs", f"{len(result['runs']):,}", f"{result['failed']:,} failed" * bool(result["failed"])),
        Fact("Training", f"{number(seconds, 3)} s", "summed over the runs"),
    ]


def _intervals(record: Record, word: str) -> IntervalChart:
    """Rows are numbered as in the table, since a long name keeps only its values."""
    ranking, score = record.result["ranking"], record.result["score"]
    rows = [
        (f"{rank}. {_short(each, ranking)}", Estimate.from_dict(each["score"]))
        for rank, each in enumerate(ranking[:MOST_DRAWN], 1)
        if each["score"] and not each["pruned"]
    ]
    note = "Interquartile means over the seeds, with bootstrap intervals."
    if score and ranking[1:]:
        rows.insert(1, ("1. again, on fresh seeds", Estimate.from_dict(score)))
        note += " Being chosen flatters the leader; its fresh seeds are the figure to quote."
    return IntervalChart("The leaders" if ranking[1:] else f"The {word}", note, rows=rows, x=word)


def _short(standing: dict[str, Any], ranking: list[dict[str, Any]]) -> str:
    one_method = len({each["settings"]["method"] for each in ranking}) == 1
    name = (one_method and standing["name"].partition(" ")[2]) or standing["name"]
    return name if len(name) <= LONGEST_LABEL else re.sub(r" ?\w+=", " / ", name).removeprefix(" / ")


def _effects(record: Record, word: str) -> list[Chart]:
    """Each run against each swept number or, where there is none, against its seed."""
    settings = {each["name"]: each["settings"] for each in record.result["ranking"]}
    runs = [
        settings[run["configuration"]] | {"seed": run["seed"], "reached": run["score"]}
        for run in record.result["runs"]
        if not run["error"]
    ]
    swept = [name for axes in _AXES for name in record.settings.get(axes, {})]
    numeric = [name for name in swept if any(type(run.get(name)) in (int, float) for run in runs)]
    return [_effect(runs, name, word) for name in numeric[:MOST_SETTINGS_DRAWN] or ["seed"]]


def _effect(runs: list[dict[str, Any]], name: str, word: str) -> Chart:
    runs = sorted((run for run in runs if type(run.get(name)) in (int, float)), key=lambda run: run[name])
    series = []
    for method in sorted({run["method"] for run in runs}):
        points = np.array([(run[name], run["reached"]) for run in runs if run["method"] == method], float)
        series.append(Series(method, points[:, 0], points[:, 1], style="dots"))
    log = name != "seed" and bool(runs) and 0 < 10 * runs[0][name] <= runs[-1][name]
    return Chart(
        f"{word.capitalize()} by {name}", "A dot for each run.", series=series, x=name, y=word, log_x=log
    )


def _ranking(record: Record, word: str) -> TableBlock:
    ranking = record.result["ranking"]
    scores = [each["score"] or {"count": 0} for each in ranking]
    named = {word: "mean", "low": "low", "high": "high", "runs": "count"}
    columns = [
        Column.of_numbers("rank", range(1, len(ranking) + 1)),
        Column("configuration", [each["name"] + " (pruned)" * each["pruned"] for each in ranking]),
        *(_numbers(title, scores, key) for title, key in named.items()),
        *(_numbers(name, ranking, name) for name in ("failed", "steps", "seconds")),
    ]
    note = "Steps and seconds are medians. In the order, a failed run counts as the worst run of the sweep."
    return TableBlock("Every configuration", note, columns=columns)


def _runs(record: Record, word: str) -> TableBlock:
    runs = sorted(record.result["runs"], key=lambda run: not run["error"])
    columns = [
        Column("configuration", [run["configuration"] + " (fresh seed)" * run["fresh"] for run in runs]),
        _numbers("seed", runs, "seed"),
        _numbers(word, runs, "score"),
        _numbers("steps", runs, "steps"),
        Column("stopped", [run["error"] or run["stopped"] for run in runs]),
        Column("folder", [run["folder"] or "" for run in runs]),
    ]
    return TableBlock("Every run", "Each folder holds a report of its own.", columns=columns)


def _numbers(title: str, rows: list[dict[str, Any]], key: str) -> Column:
    values = np.array([row.get(key) for row in rows], float)
    return Column.of_numbers(title, np.where(np.isfinite(values), values, np.nan), 4)


def _command(record: Record) -> str:
    settings, named = dict(record.settings), record.invocation.named
    if not (named and typable(settings)):
        return call("sweep", repr(named) if named else "env", settings)
    more = []
    if isinstance(settings.get("seeds"), list):
        settings["seeds"] = ",".join(map(str, settings["seeds"])) + "," * (len(settings["seeds"]) == 1)
    for name in (name for name in _AXES if name in settings):
        more += [f"--{name}", *(f"{key}={_typed(values)}" for key, values in settings.pop(name).items())]
    return command("sweep", [named], settings, more)


def _typed(values: Any) -> str:
    return ",".join(str(x).replace(" ", "") for x in values) if isinstance(values, list) else str(values)
