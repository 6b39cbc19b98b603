"""From a record to its page. Those of `fit` and `sweep` have modules of their own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import unnest
from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.labels import Labels
from qrover.core.objective import criterion_text, signed
from qrover.envs.score import metric_text
from qrover.mdp.description import Drawing, VideoDrawing
from qrover.policies.table import TablePolicy, rows_of_choices
from qrover.report import sweep
from qrover.report.blocks import Animation, Column, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.figures import BLUE, GREEN, GREY, ORANGE, Figure
from qrover.report.fit import fit_page
from qrover.report.formatting import number, percent
from qrover.report.maps import StateLayout
from qrover.report.page import ComparedScore, Fact, Page, measure_name, record_page
from qrover.report.policies import (
    ESTIMATES_NOTE,
    actions_at,
    label_column,
    policy_maps,
    policy_table,
    random_choices_table,
    value_name,
)
from qrover.report.preferences import (
    dependence_table,
    preference_facts,
    reward_dependence,
    reward_page,
    summary_of,
)
from qrover.report.replays import animation_of
from qrover.report.rules import distill_page
from qrover.storage.record import BanditInfo, Record, recorded_metrics, recorded_score, recorded_value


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


def page_of(record: Record) -> Page:
    match record.kind:
        case "solve":
            return _solve_page(record)
        case "fit":
            return fit_page(record)
        case "train":
            return _train_page(record)
        case "sweep":
            return sweep.page(record)
        case "bandit":
            return _simulation_page(record)
        case "distill":
            return distill_page(record)
        case "agent":
            return _agent_page(record)
        case "reward":
            return reward_page(record)
        case "live_bandit":
            return _live_bandit_page(record)
    return record_page(record, record.problem)


def _shown_and_plot_only(
    maps: list[Figure], animation: Animation | None
) -> tuple[list[Figure], list[Figure]]:
    """A grid's animation ends on its maps, so the page leaves those to `.plot()`."""
    return ([], maps) if animation and animation.script == "grid" else (maps, [])


def _solve_page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    finite_horizon = result["criterion"] == "horizon"
    note = "These are the actions for the first step; policy_by_step.csv has them all." * finite_horizon
    more = unnest("measures", record.arrays)
    more |= {"share of time": record.arrays["time_shares"]} if "time_shares" in record.arrays else {}
    tie = None if "constraints" in record.settings else 2 * (result["error_bound"] or 0)
    table = policy_table(policy, record.drawing, note, tie, more)
    animation = animation_of(record)
    maps, plot_only = _shown_and_plot_only(_solution_maps(record, policy), animation)
    return record_page(
        record,
        f"{record.problem}: the best policy",
        facts=_solution_facts(record, policy),
        blocks=[
            animation,
            _measures_table(record),
            random_choices_table(policy, record.drawing),
            *maps,
            table,
            *([] if tie is None else [_error_bound_chart(record), _changed_actions_chart(record)]),
        ],
        plot_only=plot_only,
        score=_solution_score(record, policy),
    )


def _measures_table(record: Record) -> TableBlock | None:
    measures, limits = record.result.get("measures", {}), record.settings.get("constraints", {})

    def column(title: str, by_name: Mapping[str, float | None]) -> Column:
        return Column.of_numbers(title, np.array([by_name.get(name) for name in measures], float))

    columns = [Column("measure", list(measures)), column("from the start", measures)]
    note = "Each is an expected value under the policy, counted as the objective is."
    if limits:
        for side, title in enumerate(("lowest", "highest")):
            columns.append(column(title, {name: pair[side] for name, pair in limits.items()}))
        columns.append(column("shadow price", record.result["shadow_prices"]))
        note += " A shadow price is the change in the objective for each unit by which a binding limit rises."
    known = any(value is not None for value in measures.values())
    return TableBlock("Measures", note, wide=False, columns=columns) if known else None


def _solution_maps(record: Record, policy: TablePolicy) -> list[Figure]:
    maps, arrays = policy_maps(policy, record.drawing), record.arrays
    if not (maps and arrays.keys() & {"bias", "stage_choices"}):
        return maps
    layout = StateLayout.of(policy.states, record.drawing)
    assert layout is not None
    if "bias" in arrays:  # the long-run average is usually the same in every state, so its map says little
        maps[0] = layout.figure("Bias of each state", "bias", signed(arrays["bias"], policy.cost))
        maps[0].note += f" Differences are the extra {value_name(policy)}, in all, of starting there."
        if "time_shares" in arrays:
            maps.append(layout.figure("Share of time in each state", "share of time", arrays["time_shares"]))
    elif by_step := layout.by_step(len(arrays["stage_choices"])):
        rows = rows_of_choices(policy, arrays["stage_choices"])
        maps[1:] = by_step.actions(policy.actions, {"Action at each step": actions_at(policy, rows.ravel())})
    return maps


def _solution_score(record: Record, policy: TablePolicy) -> ComparedScore | None:
    """Values under different criteria or discounts are different measures."""
    mean, bound, settings = record.result["start_value"], record.result["error_bound"], record.settings
    if mean is None or bound is None:
        return None
    aim = criterion_text(settings, bool(record.result.get("timed")))
    return ComparedScore(
        f"{value_name(policy)} {aim}", Estimate(mean, mean - bound, mean + bound, count=0), policy.cost
    )


def _unit_of_time(record: Record) -> str:
    return "for each unit of time" if record.result.get("timed") else "a step"


def _solution_facts(record: Record, policy: TablePolicy) -> list[Fact]:
    result, name = record.result, value_name(policy).capitalize()
    each = f"{_unit_of_time(record)}, in the long run" if result["criterion"] == "average" else ""
    if result["start_value"] is not None:
        start_value = Fact(f"{name} from the start", number(result["start_value"], 6), each)
    else:
        values = policy.state_values()
        ends = dict.fromkeys([number(values.min()), number(values.max())])
        start_value = Fact(name, " to ".join(ends), each or "by state")
    bound = "not proven" if result["error_bound"] is None else number(result["error_bound"], 2)
    method = record.settings["method"].replace("_", " ")
    return [
        start_value,
        Fact(
            "Error bound",
            bound,
            "the most that any value is off" + " on this grid" * bool(policy.states.grid),
        ),
        Fact("States", f"{result['states']:,}", counted(result["actions"], "action")),
        Fact("Sweeps", f"{result['sweeps']:,}", "" if method == "auto" else method),
    ]


def _error_bound_chart(record: Record) -> Chart | None:
    history = record.history
    series = [
        Series("proven error bound", history["sweep"], history["error_bound"], style="dotted line"),
        Series("largest change of a value", history["sweep"], history["change"], style="dashed"),
    ]
    note = "A small change alone proves nothing, so the sweeps go on until the bound meets the tolerance."
    if not np.isfinite(history["error_bound"]).all():
        note += " The bound is drawn from when it was first proven."
    if record.result["criterion"] == "horizon":
        note = "Each sweep adds one step to the horizon, so the only error is from rounding."
    return Chart("Error bound by sweep", note, series=series, x="sweep", log_y=True)


def _changed_actions_chart(record: Record) -> Chart | None:
    sweep, changed = record.history["sweep"][1:], record.history["changed_actions"][1:]
    if len(sweep) < 3 or not changed.any():
        return None
    last = sweep[np.flatnonzero(changed)[-1]]
    series = [Series("states", sweep, changed, style="dotted line")]
    note = f"The last change of an action was in sweep {last:,}."
    return Chart("Actions changed by each sweep", note, series=series, x="sweep", y="states")


def _train_page(record: Record) -> Page:
    animation, curve = animation_of(record), _learning_curve(record)
    table, maps, taught = None, [], summary_of(record)
    if isinstance(record.policy, TablePolicy):
        table = policy_table(record.policy, record.drawing, ESTIMATES_NOTE)
        maps = policy_maps(record.policy, record.drawing)
    maps, plot_only = _shown_and_plot_only(maps, animation)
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


def _agent_page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    facts = [Fact("Steps", f"{result['steps']:,}"), Fact("States seen", f"{result['states']:,}")]
    blocks = [
        *policy_maps(policy, Drawing()),
        policy_table(policy, Drawing(), ESTIMATES_NOTE) if len(policy.states) else None,
    ]
    return record_page(record, "Agent", facts=facts, blocks=blocks)


def _live_bandit_page(record: Record) -> Page:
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


def _simulation_page(record: Record) -> Page:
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
