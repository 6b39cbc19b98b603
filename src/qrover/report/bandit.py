"""The page of a bandit simulation."""

from qrover.core.estimate import Estimate
from qrover.report.charts import Chart, Intervals, Series
from qrover.report.colours import GREY
from qrover.report.command import call, command, given
from qrover.report.numbers import counted, number, percent
from qrover.report.page import Fact, Page
from qrover.report.table import Column, Table
from qrover.storage.record import BanditInfo, Record

MOST_TYPED_ARMS = 1_000


def page(record: Record) -> Page:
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
        _regret(record),
        Chart("Share of best pulls", best, series=_curves(record, "best"), x="pull", shares=True),
        _reward(record),
        Intervals("Regret at the end", "Less is better.", rows=regrets, x="regret"),
        _arms(record),
    ]
    return Page(f"Bandits on {record.problem}", record.answer, facts, blocks, _command(record), settings)


def _curves(record: Record, figure: str) -> list[Series]:
    history = record.history
    return [
        Series(
            method, history["pull"], *(history[f"{method}_{figure}{end}"] for end in ("", "_low", "_high"))
        )
        for method in record.result["methods"]
    ]


def _regret(record: Record) -> Chart:
    history, series = record.history, _curves(record, "regret")
    note = "What the pulls so far gave away against the best arm. Bands are intervals on the mean over runs."
    if "lai_robbins" in history:
        series.append(
            Series("Lai–Robbins", history["pull"], history["lai_robbins"], style="faint", colour=GREY)
        )
        note += " Lai and Robbins's line is a floor only in the very long run."
    return Chart("Regret", note, series=series, x="pull", y="regret")


def _reward(record: Record) -> Chart:
    levels = [("best arm", record.result["best_mean"])]
    note = "The true mean of the arms that were pulled."
    return Chart("Reward", note, series=_curves(record, "reward"), x="pull", y="reward", levels=levels)


def _arms(record: Record) -> Table | None:
    arms = (record.bandit or BanditInfo()).means
    columns = [
        Column("arm", list(arms)),
        Column.of_numbers("mean", list(arms.values())),
        Column.of_numbers("worse than the best by", [record.result["best_mean"] - x for x in arms.values()]),
    ]
    return Table("Arms", columns=columns)


def _command(record: Record) -> str:
    arms = (record.bandit or BanditInfo()).means
    if len(arms) > MOST_TYPED_ARMS or any(name.startswith("-") or not name for name in arms):
        return call("bandits.simulate", "arms", given(record))
    return command("bandit", [f"{name}={mean!r}" for name, mean in arms.items()], given(record))
