"""The pages of a live bandit, and of a simulation of several methods."""

from typing import Any

import numpy as np

from qrover.core.arrays import unnest
from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.labels import Labels
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.figures import GREY
from qrover.report.formatting import number, percent
from qrover.report.page import ComparedScore, Fact, Page, record_page
from qrover.report.policies import label_column
from qrover.report.preferences import dependence_table
from qrover.storage.record import BanditInfo, Record


def live_bandit_page(record: Record) -> Page:
    arms = Labels.from_stored((record.bandit or BanditInfo()).labels, unnest("arms", record.arrays))
    order = (-record.arrays["pulls"]).argsort(kind="stable")
    pulls, mean = record.arrays["pulls"][order], record.arrays["mean"][order]
    mean = np.where(pulls > 0, mean, np.nan)
    columns = [
        label_column("arm", arms, order),
        Column.of_numbers("pulls", pulls),
        Column.of_numbers("mean reward", mean),
    ]
    note = "A dot for each arm. One that was pulled seldom may only have been unlucky."
    blocks: list[Any] = [
        Chart(
            "Reward against pulls",
            note,
            series=[Series("mean reward", pulls, mean, style="dots")],
            x="pulls",
            y="mean reward",
        ),
        TableBlock("Arms", "The most pulled come first.", wide=False, columns=columns),
    ]
    if shares := record.result.get("depends_on"):
        note = "Each column's share in how the arms' expected rewards differ, leaving out joint effects."
        blocks[0] = dependence_table(shares, "What the choice depends on", note)
        blocks[1].note += " The arms meet different contexts, so their means do not rank them."
    if record.history:
        series = [
            Series("mean reward", record.history["pulls"], record.history["reward"], style="dotted line")
        ]
        note = "The mean over the pulls since the point before."
        blocks.append(Chart("Reward over time", note, series=series, x="pulls", y="mean reward"))
    facts = [Fact("Pulls", f"{record.result['pulls']:,}"), Fact("Arms", f"{len(arms):,}")]
    return record_page(record, "Bandit", facts=facts, blocks=blocks)


def simulation_page(record: Record) -> Page:
    methods = record.result["methods"]
    regrets = sorted(
        ((method, Estimate.from_dict(each["regret"])) for method, each in methods.items()),
        key=lambda row: row[1].mean,
    )
    settings, (leader, least) = record.settings, regrets[0]
    facts = [
        Fact.of(f"Regret of {leader}", least),
        Fact("Its pulls of the best arm", percent(methods[leader]["best"]["mean"]), "towards the end"),
        Fact(
            "Best arm's mean", number(record.result["best_mean"]), "over the runs" * bool(settings["testbed"])
        ),
        Fact("Pulls", f"{settings['pulls']:,}", f"in each of {counted(settings['runs'], 'run')}"),
    ]
    best = "How often each method pulls a best arm, over the stretch before each point."
    blocks = [
        _regret_chart(record),
        Chart("Share of best pulls", best, series=_bandit_curves(record, "best"), x="pull", shares=True),
        _reward_chart(record),
        IntervalChart("Regret at the end", "Less is better.", rows=regrets, x="regret"),
        _arms_table(record),
    ]
    task = repr((sorted((record.bandit or BanditInfo()).means.values()), settings["noise"]))
    score = ComparedScore(f"regret after {settings['pulls']:,} pulls", least, cost=True, task=task)
    page = record_page(record, f"Bandits on {record.problem}", facts=facts, blocks=blocks, score=score)
    series = [each for each in _bandit_curves(record, "regret") if each.name == leader]
    page.learning_curve = Chart("Regret of each run's best method", series=series, x="pull", y="regret")
    return page


def _bandit_curves(record: Record, figure: str) -> list[Series]:
    history = record.history
    return [
        Series(
            method, history["pull"], *(history[f"{method}_{figure}{end}"] for end in ("", "_low", "_high"))
        )
        for method in record.result["methods"]
    ]


def _regret_chart(record: Record) -> Chart:
    history, series = record.history, _bandit_curves(record, "regret")
    note = "What the pulls so far gave away against the best arm. Bands are intervals on the mean over runs."
    if "lai_robbins" in history:
        series.append(
            Series("Lai–Robbins", history["pull"], history["lai_robbins"], style="faint", colour=GREY)
        )
        note += " Lai and Robbins's line is a floor only in the very long run."
    return Chart("Regret", note, series=series, x="pull", y="regret")


def _reward_chart(record: Record) -> Chart:
    levels = [("best arm", record.result["best_mean"])]
    note = "The true mean of the arms that were pulled."
    return Chart("Reward", note, series=_bandit_curves(record, "reward"), x="pull", y="reward", levels=levels)


def _arms_table(record: Record) -> TableBlock | None:
    arms = (record.bandit or BanditInfo()).means
    columns = [
        Column("arm", list(arms)),
        Column.of_numbers("mean", list(arms.values())),
        Column.of_numbers("worse than the best by", [max(arms.values()) - x for x in arms.values()]),
    ]
    return TableBlock("Arms", columns=columns)
