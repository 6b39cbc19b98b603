"""The page of a solved model."""

import numpy as np

from qrover.core.estimate import Estimate
from qrover.policies.table import TablePolicy
from qrover.report.blocks import Figure
from qrover.report.charts import Chart, Series
from qrover.report.command import assignments, call, command, given, repeated, typable
from qrover.report.numbers import counted, number
from qrover.report.page import Fact, Page, Score
from qrover.report.policies import actions_at, policy_maps, policy_table, value_name
from qrover.report.replays import replays, shown_and_spare
from qrover.report.states import Layout
from qrover.storage.record import Record


def page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    staged = result["criterion"] == "horizon"
    note = "These are the actions for the first step; policy_by_step.csv has them all." * staged
    table = policy_table(policy, record.drawing, note, tie=2 * (result["error_bound"] or 0))
    players = replays(record)
    maps, spares = shown_and_spare(_maps(record, policy), players)
    return Page(
        f"{record.problem}: the best policy",
        record.answer,
        _facts(record, policy),
        [*players, *maps, table, _bound(record), _changes(record)],
        _command(record),
        record.settings,
        spares,
        _score(record, policy),
    )


def _maps(record: Record, policy: TablePolicy) -> list[Figure]:
    maps, arrays = policy_maps(policy, record.drawing), record.arrays
    if not (maps and arrays.keys() & {"bias", "stage_choices"}):
        return maps
    layout = Layout.of(policy.states, record.drawing)
    assert layout is not None
    if "bias" in arrays:  # the averages themselves are mostly all the same
        bias = 0.0 - arrays["bias"] if policy.cost else arrays["bias"]
        maps[0] = layout.figure("Bias of each state", "bias", bias)
        maps[0].note += f" Differences are the extra {value_name(policy)}, in all, of starting there."
    elif staged := layout.by_step(len(arrays["stage_choices"])):
        rows = np.where(policy.chosen >= 0, policy.state_start[:-1] + arrays["stage_choices"], -1)
        maps[1:] = staged.actions(policy.actions, {"Action at each step": actions_at(policy, rows.ravel())})
    return maps


def _score(record: Record, policy: TablePolicy) -> Score | None:
    """Values under different criteria or discounts are different measures."""
    mean, bound, settings = record.result["start_value"], record.result["error_bound"], record.settings
    if mean is None or bound is None:
        return None
    aim = "a step" if settings["average"] else f"at discount {settings['discount']:.12g}"
    aim += f" over {settings['horizon']:,} steps" if settings["horizon"] else ""
    return Score(f"{value_name(policy)} {aim}", Estimate(mean, mean - bound, mean + bound, 0), policy.cost)


def _facts(record: Record, policy: TablePolicy) -> list[Fact]:
    result, name = record.result, value_name(policy).capitalize()
    each = "a step, in the long run" if result["criterion"] == "average" else ""
    if result["start_value"] is not None:
        worth = Fact(f"{name} from the start", number(result["start_value"], 6), each)
    else:
        values = policy.state_values()
        ends = dict.fromkeys([number(values.min()), number(values.max())])
        worth = Fact(name, " to ".join(ends), each or "by state")
    bound = "not proven" if result["error_bound"] is None else number(result["error_bound"], 2)
    method = record.settings["method"].replace("_", " ")
    return [
        worth,
        Fact("Error bound", bound, "the most that any value is off"),
        Fact("States", f"{result['states']:,}", counted(result["actions"], "action")),
        Fact("Sweeps", f"{result['sweeps']:,}", "" if method == "auto" else method),
    ]


def _bound(record: Record) -> Chart | None:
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


def _changes(record: Record) -> Chart | None:
    sweep, changed = record.history["sweep"][1:], record.history["changed_actions"][1:]
    if len(sweep) < 3 or not changed.any():
        return None
    last = sweep[np.flatnonzero(changed)[-1]]
    series = [Series("states", sweep, changed, style="dotted line")]
    note = f"The last change of an action was in sweep {last:,}."
    return Chart("Actions changed by each sweep", note, series=series, x="sweep", y="states")


def _command(record: Record) -> str:
    settings, source = given(record), record.invocation.model
    if source is None or not typable(source.parameters):
        return call("solve", "mdp", settings)
    if source.kind == "table":
        more = [word for name, value in source.given.items() for word in repeated(name, value)]
    else:
        more = repeated("set", assignments(source.given))
    return command("solve", [source.name], settings, more)
