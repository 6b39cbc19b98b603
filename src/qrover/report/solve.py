"""The page of a solved model."""

from collections.abc import Mapping

import numpy as np

from qrover.core.arrays import unnest
from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.objective import criterion_text, signed
from qrover.policies.table import TablePolicy, rows_of_choices
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, Series
from qrover.report.figures import Figure
from qrover.report.formatting import number
from qrover.report.maps import StateLayout
from qrover.report.page import ComparedScore, Fact, Page, record_page
from qrover.report.policies import actions_at, policy_maps, policy_table, random_choices_table, value_name
from qrover.report.replays import animation_of, shown_and_plot_only
from qrover.storage.record import Record


def solve_page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    finite_horizon = result["criterion"] == "horizon"
    note = "These are the actions for the first step; policy_by_step.csv has them all." * finite_horizon
    more = unnest("measures", record.arrays)
    more |= {"share of time": record.arrays["time_shares"]} if "time_shares" in record.arrays else {}
    tie = None if "constraints" in record.settings else 2 * (result["error_bound"] or 0)
    table = policy_table(policy, record.drawing, note, tie, more)
    animation = animation_of(record)
    maps, plot_only = shown_and_plot_only(_solution_maps(record, policy), animation)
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
