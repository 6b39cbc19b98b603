"""The pages of a training run, and of an agent that its user stepped."""

from typing import Any, NamedTuple

import numpy as np

from qrover.core.objective import criterion_text, signed
from qrover.envs.score import metric_text
from qrover.mdp.description import Drawing, VideoDrawing
from qrover.policies.table import TablePolicy
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, Series
from qrover.report.figures import BLUE, GREEN, GREY, ORANGE
from qrover.report.formatting import number
from qrover.report.page import ComparedScore, Fact, Page, measure_name, record_page
from qrover.report.policies import ESTIMATES_NOTE, policy_maps, policy_table
from qrover.report.preferences import preference_facts, reward_dependence, summary_of
from qrover.report.replays import animation_of, shown_and_plot_only
from qrover.storage.record import Record, recorded_metrics, recorded_score, recorded_value


class _HistoryChart(NamedTuple):
    """A column of the history that has a chart to itself."""

    title: str
    note: str
    log: bool = False


_HISTORY_CHARTS = {
    "epsilon": _HistoryChart("Exploration (ε)", "The chance of a random action while training."),
    "loss": _HistoryChart("Loss", "It need not fall: as the policy improves, its targets move.", log=True),
    "temperature": _HistoryChart("Temperature (α)", "The weight of the entropy bonus.", log=True),
    "comparisons": _HistoryChart("Comparisons", "The answers that the judge had given about clips."),
    "agreement": _HistoryChart(
        "Agreement with the judge", "On the held-out comparisons so far, which are few at first."
    ),
    "regret": _HistoryChart("Regret", "What learning has lost so far, against acting at best throughout."),
    "q_error": _HistoryChart(
        "Distance from Q*",
        "The largest error among the actions that were tried, while there is any.",
        log=True,
    ),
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


def train_page(record: Record) -> Page:
    animation, curve = animation_of(record), _learning_curve(record)
    table, maps, taught = None, [], summary_of(record)
    if isinstance(record.policy, TablePolicy):
        table = policy_table(record.policy, record.drawing, ESTIMATES_NOTE)
        maps = policy_maps(record.policy, record.drawing)
    maps, plot_only = shown_and_plot_only(maps, animation)
    page = record_page(
        record,
        f"{record.problem}: {record.result['method']}",
        facts=[*(preference_facts(taught) if taught else ()), *_training_facts(record)],
        blocks=[
            animation,
            reward_dependence(taught) if taught else None,
            curve,
            _metrics_table(record),
            _prediction_chart(record),
            *_history_charts(record),
            *maps,
            table,
        ],
        plot_only=plot_only,
        score=_optimised(record),
    )
    page.learning_curve = curve
    if isinstance(record.drawing, VideoDrawing) and record.drawing.failure:
        page.answer += f"\nThere is no film ({record.drawing.failure})."
    return page


def _optimised(record: Record) -> ComparedScore | None:
    """The measure that chose the policy. A reward that was learned from preferences gives none."""
    score, cost, select = recorded_score(record), record.result["cost"], record.settings.get("select")
    if not score or "preferences" in record.result:
        return None
    if select and (metric := recorded_metrics(record).get(name := select.removeprefix("-"))):
        return ComparedScore(f"mean {name}", metric, cost=name != select)
    if value := recorded_value(record):
        return ComparedScore(measure_name(cost, record.settings), value, cost)
    return ComparedScore(measure_name(cost), score, cost)


def _training_facts(record: Record) -> list[Fact]:
    result, score = record.result, recorded_score(record)
    facts = []
    if score:
        name = "Cost" if result["cost"] else "Score"
        if (optimised := _optimised(record)) and recorded_value(record) and record.settings["discount"] != 1:
            facts.append(Fact.of(optimised.name[0].upper() + optimised.name[1:], optimised.estimate))
            name += " without discount"
        facts.append(
            Fact.of(f"Simulator's {name.lower()}, unused" if "preferences" in result else name, score)
        )
    if result["target"] is not None:
        met = "met" if result["stopped"] == "target" else ""
        facts.append(
            Fact(f"Target {record.settings.get('select') or ''}".strip(), number(result["target"]), met)
        )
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


def _metrics_table(record: Record) -> TableBlock | None:
    metrics = recorded_metrics(record)
    columns = [Column("name", list(metrics)), Column("mean", list(map(metric_text, metrics.values())))]
    note = "The numbers and flags in the last info of the scored episodes."
    return TableBlock("Metrics", note, wide=False, columns=columns) if metrics else None


def _history_series(record: Record, column: str, name: str, **options: Any) -> list[Series]:
    history = record.history
    return [Series(name, history["steps"], history[column], **options)] if column in history else []


def _learns_early(record: Record) -> bool:
    """Whether all but the last of the change lies in the first tenth of the run, which a log scale shows."""
    history = record.history
    known = np.isfinite(y := history.get("value", history.get("score", history["steps"] * np.nan)))
    steps, y = history["steps"][known], y[known]
    return len(y) > 5 and bool(np.ptp(y[steps >= steps[-1] / 10]) < 0.3 * np.ptp(y) + 1e-6 * abs(y[-1]))


def _learning_curve(record: Record) -> Chart:
    if recorded_value(record) and record.settings["discount"] != 1 and "value" in record.history:
        return _value_curve(record)
    series = [
        *_history_series(record, "return", "while exploring", style="faint", colour=GREY),
        *_history_series(record, "score", "evaluations of the policy", style="dotted line", colour=BLUE),
    ]
    target, name = record.result["target"], "cost" if record.result["cost"] else "return"
    note = f"The mean {name} of an episode. Evaluations are short, so they are noisier than the final score."
    note += " It is the simulator's own, which took no part in the learning." * (
        "preferences" in record.result
    )
    levels = [] if target is None or record.settings.get("select") else [("target", target)]
    return Chart(
        "Learning curve", note, series=series, x="steps", y=name, levels=levels, log_x=_learns_early(record)
    )


def _value_curve(record: Record) -> Chart:
    """On a model, the discount is a part of the problem."""
    exact, name = "optimal_value" in record.history, "cost" if record.result["cost"] else "value"
    series = _history_series(record, "value", "the policy", style="dotted line", colour=BLUE)
    if "film/start_value" in record.arrays:
        series[0].x = record.arrays["film/steps"]
        series[0].y = signed(record.arrays["film/start_value"], record.result["cost"])
    levels = [("optimum", float(record.history["optimal_value"][-1]))] if exact else []
    note = f"Its {name} from the start, {'exactly' if exact else 'in short evaluations'}."
    name += f" {criterion_text(record.settings)}"
    return Chart(
        "Learning curve", note, series=series, x="steps", y=name, levels=levels, log_x=_learns_early(record)
    )


def _prediction_chart(record: Record) -> Chart:
    series = [
        *_history_series(record, "predicted", "predicted", style="dashed", colour=ORANGE),
        *_history_series(record, "realised", "realised in evaluations", style="dotted line", colour=BLUE),
        *_history_series(
            record, "value" * ("optimal_value" in record.history), "exact, from the model", colour=GREEN
        ),
        *_history_series(record, "optimal_value", "optimum", style="faint", colour=GREY),
    ]
    name = "discounted cost" if record.result["cost"] else "discounted return"
    note = "What the agent expects from the start of an episode, and what it gets. They should meet."
    return Chart(
        f"Predicted against realised {name.split()[1]}",
        note,
        series=series,
        x="steps",
        y=name,
        log_x=_learns_early(record),
    )


def _history_charts(record: Record) -> list[Chart]:
    charts, early = [], _learns_early(record)
    for column in (
        x for x, y in record.history.items() if x not in _DRAWN_ELSEWHERE and np.nan_to_num(y).any()
    ):
        words = column.replace("_", " ")
        title, note, log = _HISTORY_CHARTS.get(column, _HistoryChart(words.capitalize(), ""))
        log = log and not (record.history[column] < 0).any()
        charts.append(
            Chart(
                title,
                note,
                series=_history_series(record, column, words),
                x="steps",
                log_x=early and column != "regret",
                log_y=log,
            )
        )
    return charts


def agent_page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    facts = [Fact("Steps", f"{result['steps']:,}"), Fact("States seen", f"{result['states']:,}")]
    blocks = [
        *policy_maps(policy, Drawing()),
        policy_table(policy, Drawing(), ESTIMATES_NOTE) if len(policy.states) else None,
    ]
    return record_page(record, "Agent", facts=facts, blocks=blocks)
