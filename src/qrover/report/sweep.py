"""The page of a sweep."""

import re

import numpy as np

from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.formatting import number
from qrover.report.page import ComparedScore, Fact, Page, measure_name, record_page
from qrover.storage.record import Record

MOST_DRAWN = 8
MOST_SETTINGS_DRAWN = 4
LONGEST_LABEL = 28


def page(record: Record) -> Page:
    cost = record.result["cost"]
    word = "cost" if cost else "score"
    curves = [
        Series(name, record.history["steps"], x) for name, x in record.history.items() if name != "steps"
    ]
    note = (
        "The mean of short evaluations during training, or of the episodes that were played while exploring."
    )
    note += " Each is the interquartile mean over the seeds." * (len(record.result["ranking"]) > 1)
    blocks = [
        Chart("Learning curves", note, series=curves, x="steps", y=word),
        _interval_chart(record, word) if record.result["ranking"][1:] else None,
        *_effect_charts(record, word),
        _ranking_table(record, word),
        _runs_table(record, word),
    ]
    by_value = record.sweep and record.sweep.measure == "value"
    measure = measure_name(cost, record.settings if by_value else None)
    score = record.result["score"] and ComparedScore(
        measure, Estimate.from_dict(record.result["score"]), cost
    )
    facts = _facts(record, word)
    return record_page(record, f"{record.problem}: sweep", facts=facts, blocks=blocks, score=score)


def _facts(record: Record, word: str) -> list[Fact]:
    result, facts = record.result, []
    if result["score"]:
        score = Estimate.from_dict(result["score"])
        name = f"Winner's {word} on fresh seeds" if result["ranking"][1:] else word.capitalize()
        low, high = number(score.low), number(score.high)
        interval = f"{low} to {high}, " if score.count > 1 and low != high else ""
        facts.append(Fact(name, number(score.mean), f"{interval}from {counted(score.count, 'seed')}"))
    pruned = sum(each["pruned"] for each in result["ranking"])
    seconds = sum(run["seconds"] or 0 for run in result["runs"])
    return [
        *facts,
        Fact("Configurations", f"{len(result['ranking']):,}", f"{pruned:,} pruned" * bool(pruned)),
        Fact("Runs", f"{len(result['runs']):,}", f"{result['failed']:,} failed" * bool(result["failed"])),
        Fact("Training", f"{number(seconds, 3)} s", "summed over the runs"),
    ]


def _interval_chart(record: Record, word: str) -> IntervalChart:
    """Rows are numbered as in the table, since a long name keeps only its values."""
    ranking, score = record.result["ranking"], record.result["score"]
    rows = [
        (f"{rank}. {_short_name(each, ranking)}", Estimate.from_dict(each["score"]))
        for rank, each in enumerate(ranking[:MOST_DRAWN], 1)
        if each["score"] and not each["pruned"]
    ]
    note = "Interquartile means over the seeds, with bootstrap intervals."
    if score and ranking[1:]:
        rows.insert(1, ("1. again, on fresh seeds", Estimate.from_dict(score)))
        note += " The leader's figure has selection bias, so quote that of its fresh seeds."
    return IntervalChart("The leaders", note, rows=rows, x=word)


def _short_name(summary: JsonObject, ranking: list[JsonObject]) -> str:
    one_method = len({each["settings"]["method"] for each in ranking}) == 1
    name = (one_method and summary["name"].partition(" ")[2]) or summary["name"]
    return name if len(name) <= LONGEST_LABEL else re.sub(r" ?\w+=", " / ", name).removeprefix(" / ")


def _effect_charts(record: Record, word: str) -> list[Chart]:
    """Each run against each swept number or, where there is none, against its seed."""
    settings = {each["name"]: each["settings"] for each in record.result["ranking"]}
    runs = [
        settings[run["configuration"]] | {"seed": run["seed"], "score": run["score"]}
        for run in record.result["runs"]
        if not run["error"]
    ]
    swept = [name for key in ("grid", "search") for name in record.settings.get(key, {})]
    numeric = [name for name in swept if any(_is_number(run.get(name)) for run in runs)]
    return [_effect_chart(runs, name, word) for name in numeric[:MOST_SETTINGS_DRAWN] or ["seed"]]


def _effect_chart(runs: list[JsonObject], name: str, word: str) -> Chart:
    runs = sorted((run for run in runs if _is_number(run.get(name))), key=lambda run: run[name])
    series = []
    for method in sorted({run["method"] for run in runs}):
        points = np.array([(run[name], run["score"]) for run in runs if run["method"] == method], float)
        series.append(Series(method, points[:, 0], points[:, 1], style="dots"))
    log = name != "seed" and bool(runs) and 0 < 10 * runs[0][name] <= runs[-1][name]
    return Chart(
        f"{word.capitalize()} by {name}", "A dot for each run.", series=series, x=name, y=word, log_x=log
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _ranking_table(record: Record, word: str) -> TableBlock:
    ranking = record.result["ranking"]
    scores = [each["score"] or {"count": 0} for each in ranking]
    named = {word: "mean", "low": "low", "high": "high", "runs": "count"}
    columns = [
        Column.of_numbers("rank", range(1, len(ranking) + 1)),
        Column("configuration", [each["name"] + " (pruned)" * each["pruned"] for each in ranking]),
        *(_number_column(title, scores, key) for title, key in named.items()),
        *(_number_column(name, ranking, name) for name in ("failed", "steps", "seconds")),
    ]
    note = "Steps and seconds are medians. In the order, a failed run counts as the worst run of the sweep."
    return TableBlock("Every configuration", note, columns=columns)


def _runs_table(record: Record, word: str) -> TableBlock:
    runs = sorted(record.result["runs"], key=lambda run: not run["error"])
    columns = [
        Column("configuration", [run["configuration"] + " (fresh seed)" * run["fresh"] for run in runs]),
        _number_column("seed", runs, "seed"),
        _number_column(word, runs, "score"),
        _number_column("steps", runs, "steps"),
        Column("stopped", [run["error"] or run["stopped"] for run in runs]),
        Column("report", [run["folder"] or "" for run in runs], link="report.html"),
    ]
    return TableBlock(
        "Every run", "The links lead to each run's own report, inside the sweep's folder.", columns=columns
    )


def _number_column(title: str, rows: list[JsonObject], key: str) -> Column:
    values = np.array([row.get(key) for row in rows], float)
    return Column.of_numbers(title, np.where(np.isfinite(values), values, np.nan), 4)
