"""Several runs on one page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.policies.rules import RulePolicy
from qrover.policies.table import TablePolicy
from qrover.report.blocks import MOST_ROWS, Block, Column, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.command import command
from qrover.report.formatting import evenly_spaced, in_words, number
from qrover.report.page import Page
from qrover.report.pages import page_of
from qrover.report.policies import action_column, state_columns
from qrover.storage.record import Record

MOST_CURVES, MOST_POLICIES, MOST_SETTINGS = 24, 8, 12

Ranking = tuple[str, str, bool, str]  # the problem, the measure, whether less is better, and the task


def comparison_page(records: Mapping[str, Record], folders: Sequence[str]) -> Page:
    pages = {name: page_of(record) for name, record in records.items()}
    groups: dict[Ranking, list[tuple[str, Estimate]]] = {}
    for name, page in pages.items():
        if page.score:  # scores are compared only on one problem, by one measure
            key = (
                records[name].problem,
                page.score.name,
                page.score.cost,
                page.score.task or _identity(records[name]),
            )
            groups.setdefault(key, []).append((name, page.score.estimate))
    scores = [
        IntervalChart(f"{measure.capitalize()} on {problem}", _interval_note(rows), rows=rows, x=measure)
        for (problem, measure, *_), rows in groups.items()
        if len(rows) > 1
    ]
    blocks = [
        *scores,
        *_learning_curves(records, pages),
        _runs_table(records, pages),
        _differences_table(records),
    ]
    answer = _verdict(groups, len(records))
    if len(groups) == 1 and len({repr(_task_keywords(record)) for record in records.values()}) > 1:
        answer += "\nThe problem's own keywords differ between the runs, so some may have had an easier task."
    repeat = command("report", folders, {}) if folders else "qr.compare(*runs)"
    return Page(f"{len(records)} runs compared", answer, facts=[], blocks=blocks, command=repeat)


def _verdict(groups: Mapping[Ranking, list[tuple[str, Estimate]]], count: int) -> str:
    if [len(rows) for rows in groups.values()] != [count]:
        return f"These {count} runs do not share one problem and measure, so none is ranked first."
    (((problem, measure, cost, _), rows),) = groups.items()
    (name, best), (second, next_best), *_ = sorted(rows, key=lambda row: row[1].mean, reverse=not cost)
    opening = f"Of {count} runs on {problem}"
    if len(tied := [x for x, each in rows if np.isclose(each.mean, best.mean, rtol=1e-6, atol=0)]) > 1:
        names = "all" if len(tied) == count else " and ".join(tied) if len(tied) == 2 else len(tied)
        return (
            f"{opening}, {names} tie for the best {measure}, {_score_text(best)}, and cannot be told apart."
        )
    figures, lead = (
        f"{name} has {_score_text(best)}, and {second} {_score_text(next_best)}.",
        best.lead_over(next_best),
    )
    if not best.differs_from(next_best):
        return (
            f"{opening}, {name} and {second} cannot be told apart: {name} leads in {measure} by "
            f"{lead}.\n{figures}"
        )
    return f"{opening}, {name} has the best {measure}, ahead of {second} by {lead}.\n{figures}"


def _identity(record: Record) -> str:
    """Problems from Python share names such as "function", so their rows or actions must agree too."""
    if record.invocation.model or record.invocation.named or (record.fit and record.fit.paths):
        return ""
    if record.kind == "fit":
        return repr((record.result["rows"], record.result["episodes"], record.result["cost"]))
    return repr(record.policy.actions) if isinstance(record.policy, TablePolicy | RulePolicy) else ""


def _parameters(record: Record) -> JsonObject:
    return record.invocation.model.parameters if record.invocation.model else {}


def _task_keywords(record: Record) -> list[object]:
    """The keywords that change the task itself, and not only the way that it is learned."""
    changing = ("env_kwargs", "vary", "sensor_noise", "action_delay", "max_episode_steps")
    named = [record.settings.get(name) or None for name in (*changing, "eval_env", "eval_env_kwargs")]
    return [_parameters(record) or None, *named]


def _score_text(estimate: Estimate) -> str:
    """An exact figure has no count, and its bound is no confidence interval."""
    return str(estimate) if estimate.count else number(estimate.mean, 6)


def _interval_note(rows: list[tuple[str, Estimate]]) -> str:
    if not any(estimate.count for _, estimate in rows):
        return "Each is exact, to within its error bound."
    return "Bars are intervals for each run's own policy. Another seed could have led to a different one."


def _learning_curves(records: Mapping[str, Record], pages: Mapping[str, Page]) -> Iterator[Block]:
    """Each run's learning curve, laid over those of the same problem."""
    groups: dict[tuple[str, str, str], list[tuple[str, Chart]]] = {}
    for name, page in pages.items():
        if page.learning_curve:
            groups.setdefault(
                (records[name].problem, page.learning_curve.title, page.learning_curve.y), []
            ).append((name, page.learning_curve))
    for (problem, title, _), charts in groups.items():
        if len(charts) < 2:
            continue
        series: list[Series] = [
            replace(chart.series[-1], name=name, colour=None, style="line")
            for name, chart in charts[:MOST_CURVES]
        ]
        note = f"The first {MOST_CURVES} of {len(charts)} runs." * (len(charts) > MOST_CURVES)
        yield replace(charts[0][1], title=f"{title} on {problem}", note=note, series=series)


def _runs_table(records: Mapping[str, Record], pages: Mapping[str, Page]) -> TableBlock:
    if len({record.kind for record in records.values()}) > 1:
        kinds, answers = zip(*((x.kind, " ".join(x.answer.split())) for x in records.values()), strict=True)
        return TableBlock(
            "Runs", columns=[Column("run", list(records)), Column("kind", kinds), Column("answer", answers)]
        )
    facts = [{fact.name.lower(): fact.value for fact in page.facts} for page in pages.values()]
    settings = [
        {"problem": record.problem, **_parameters(record), **record.settings} for record in records.values()
    ]
    columns = [Column("run", list(records))]
    for name in dict.fromkeys(name for each in facts for name in each):
        columns.append(Column(name, [each.get(name, "") for each in facts], numeric=True))
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in names if len({repr(each[name]) for each in settings if name in each}) > 1]
    for name in differing[:MOST_SETTINGS]:
        columns.append(Column(name.replace("_", " "), [in_words(each.get(name)) for each in settings]))
    more = f" So do {', '.join(differing[MOST_SETTINGS:])}." if differing[MOST_SETTINGS:] else ""
    return TableBlock(
        "Runs", f"The last columns are the settings that differ.{more}" * bool(differing), columns=columns
    )


def _differences_table(records: Mapping[str, Record]) -> TableBlock | None:
    """The states in which tables for the same states choose differently."""
    tables = {name: x.policy for name, x in records.items() if isinstance(x.policy, TablePolicy)}
    if not 2 <= len(tables) <= MOST_POLICIES:
        return None
    first = next(iter(tables.values()))
    positions = {name: policy.states.find_all(first.states) for name, policy in tables.items()}
    rows = {name: np.where(positions[name] >= 0, x.chosen[positions[name]], -1) for name, x in tables.items()}
    shared = np.flatnonzero(np.all([each >= 0 for each in rows.values()], axis=0))
    if not len(shared):
        return None
    taken = [first.actions.find_all(x.actions)[x.action[rows[name][shared]]] for name, x in tables.items()]
    differing = shared[np.any(taken != taken[0], axis=0)]
    shown = differing[evenly_spaced(len(differing), MOST_ROWS)]
    columns = state_columns(first.states, shown, records[next(iter(tables))].drawing)
    columns += [action_column(name, policy, rows[name][shown]) for name, policy in tables.items()]
    note = f"They differ in {len(differing):,} of the {len(shared):,} states in which all of them act."
    note += f" {len(shown):,} of those are listed, evenly spaced." * (len(shown) < len(differing))
    return TableBlock("Where the policies differ", note, columns=columns)
