"""The page of a policy that was fitted to a log."""

import math

import numpy as np

from qrover.core.arrays import Indices
from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.labels import Labels
from qrover.core.serialization import as_text
from qrover.mdp.description import Drawing
from qrover.offline.summary import SHORT_TABLE, FittedRule
from qrover.policies.fitted import BinnedPolicy
from qrover.policies.rules import RulePolicy
from qrover.policies.table import TablePolicy
from qrover.report.blocks import MOST_ROWS, Block, Column, Remarks, TableBlock
from qrover.report.charts import Chart, IntervalChart, Series
from qrover.report.figures import Figure
from qrover.report.formatting import aligned, evenly_spaced, mean_and_interval, percent
from qrover.report.maps import StateLayout
from qrover.report.page import ComparedScore, Page, record_page
from qrover.report.policies import label_column, sampling_note, state_columns
from qrover.report.rules import by_leaves_blocks, rule_block
from qrover.storage.record import FitInfo, Record


def fit_page(record: Record) -> Page:
    result, policy = record.result, record.policy
    gain = Estimate.from_dict(result["gain"])
    table = policy.table if isinstance(policy, BinnedPolicy) else policy
    details = _by_state(record, table) if isinstance(table, TablePolicy) else [_by_action(record)]
    remarks = Remarks("What to keep in mind", lines=[*result["notes"], result["caveat"]], wide=True)
    advice: list[Block | None] = [_changes_in_words(record, table)] if isinstance(table, TablePolicy) else []
    page = record_page(
        record,
        f"{record.problem}: a policy from the log",
        blocks=[*(_rule_blocks(record) or advice), *details, remarks],
        plot_only=_intervals(record),
        score=ComparedScore(f"gain at discount {result['discount']:.12g}", gain, cost=False),
    )
    size = f"{counted(result['rows'], 'decision')} in {counted(result['episodes'], 'episode')}"
    page.answer = f"{_headline(record, gain)}\n{record.answer} The log has {size}."
    return page


def _headline(record: Record, gain: Estimate) -> str:
    if not record.result["gain_shown"]:
        return "The log does not show that the fitted policy beats past practice."
    result, settings, info = record.result, record.settings, record.fit or FitInfo()
    share = gain.mean / abs(result["baseline"]["mean"] or math.nan)
    clear = Estimate.from_dict(result["baseline"]).differs_from(Estimate(0, 0, 0, 0))
    amount = mean_and_interval(gain)[0] + f" ({100 * share:.2g}%)" * (clear and share < 0.995)
    column = settings.get("cost") or settings.get("reward") or ("cost" if result["cost"] else "reward")
    unit = " and ".join(settings.get("episode") or ()) or ("decision" if info.one_step else "episode")
    discounted = f", discounted at {result['discount']:.12g} a {info.period}"
    headline = f"{'Saves' if result['cost'] else 'Gains'} {amount} in {column} for each {unit}"
    return f"{headline}{discounted * (result['discount'] < 1 and not info.one_step)}."


def _rule_blocks(record: Record) -> list[Block | None]:
    """A rule that is not the policy is set beside it, with its own gain."""
    if not (saved := record.result.get("rule")):
        return []
    rule, others = FittedRule.from_stored(saved, record.arrays), _single_action(record)
    word = "saving" if record.result["cost"] else "gain"
    title, note = "What to do", ""
    if not isinstance(record.policy, RulePolicy):
        title = "What to do, as a short rule" if rule.gain.low > 0 else "The best short rule shows no gain"
        note = f"This rule's own {word} is {rule.gain}. The figures above are for the full policy."
        others.insert(0, ("the full policy", Estimate.from_dict(record.result["gain"])))
    about = f"The {word} over past practice, on rows that did not choose the rule."
    return [rule_block(rule.policy, title, note), *by_leaves_blocks(word, rule.by_leaves, others, about)]


def _changes_in_words(record: Record, table: TablePolicy) -> Remarks | None:
    changed = _changed_states(record)
    names = _drawing(record, table.states).state_columns
    columns = state_columns(table.states, changed[:SHORT_TABLE], _drawing(record, table.states))
    advised = label_column("", table.actions, record.arrays["advised_action"][changed[:SHORT_TABLE]]).cells
    lines = [
        f"{action} if "
        + " and ".join(f"{x.name if names else 'the state'} is {x.cells[k] or 'blank'}" for x in columns)
        for k, action in enumerate(advised)
    ]
    last = (
        f"and {len(changed) - len(lines):,} smaller changes"
        if changed[len(lines) :].size
        else "otherwise as before"
    )
    return (
        Remarks(
            "What to do", wide=True, lines=lines + [last] * (len(lines) < record.result["states"]), css="rule"
        )
        if lines
        else None
    )


def _changed_states(record: Record) -> Indices:
    """Those that matter most come first."""
    changed = np.flatnonzero(record.arrays["advised_action"] >= 0)
    return changed[(-record.arrays["gain_share"][changed]).argsort(kind="stable")]


def _intervals(record: Record) -> list[IntervalChart]:
    baseline, value, gain = (
        Estimate.from_dict(record.result[name]) for name in ("baseline", "value", "gain")
    )
    return [
        IntervalChart(
            "Past practice against the fitted policy",
            rows=[("Past practice", baseline), ("Fitted policy", value)],
            x="cost from the start" if record.result["cost"] else "value from the start",
        ),
        IntervalChart(
            "Gain", rows=[("Fitted policy", gain), *_single_action(record)], x="gain over past practice"
        ),
    ]


def _single_action(record: Record) -> list[tuple[str, Estimate]]:
    single = record.result.get("single_action")
    return [(f"always {as_text(single['action'])}", Estimate.from_dict(single["gain"]))] if single else []


def _by_state(record: Record, table: TablePolicy) -> list[Block | None]:
    visits = record.arrays["visits"]
    seen = np.flatnonzero(visits)
    scarcest = seen[visits[seen].argsort(kind="stable")]
    thin = scarcest[: record.result["thin_states"]]
    return [
        _changes_table(record, table),
        *_maps(record, table),
        _coverage_chart(record, visits[scarcest[::-1]]),
        _thin_states_table(record, table, thin),
        _advice_table(record, table, seen),
    ]


def _changes_table(record: Record, table: TablePolicy) -> TableBlock | None:
    if not len(changed := _changed_states(record)):
        return None
    shown, word = changed[:MOST_ROWS], "saves" if record.result["cost"] else "gains"
    own = {name: column[shown] for name, column in record.arrays.items() if not name.startswith("rule/")}
    figures = aligned(np.concatenate([own[f"advantage{end}"] for end in ("", "_low", "_high")]), 3)
    means, *ends = (figures[k * len(shown) : (k + 1) * len(shown)] for k in range(3))
    *states, rows, usual = _past_columns(record, table, shown)
    columns = [
        *states,
        _advice_column(record, table, shown),
        Column(word, means, numeric=True),
        Column("interval", [f"{low} to {high}" for low, high in zip(*ends, strict=True)], numeric=True),
        Column("share of gain", [f"{share:z.0%}" for share in own["gain_share"].tolist()], numeric=True),
        usual,
        rows._replace(name="rows in the log"),
        Column.of_numbers("rows with the advice", own["advised_visits"]),
    ]
    note = f"The changes that matter most come first. Each {word} so much when it is followed once."
    note += f" These are {len(shown):,} of {len(changed):,}; advice.csv has them all." * (
        len(shown) < len(changed)
    )
    return TableBlock("What to do differently", note, columns=columns)


def _past_columns(record: Record, table: TablePolicy, shown: Indices) -> list[Column]:
    usual = label_column("usual action", table.actions, record.arrays["past_action"][shown])
    shares = record.arrays["past_share"][shown].tolist()
    return [
        *state_columns(table.states, shown, _drawing(record, table.states)),
        Column.of_numbers("rows", record.arrays["visits"][shown]),
        usual._replace(
            cells=[f"{name} ({share:.0%})" for name, share in zip(usual.cells, shares, strict=True)]
        ),
    ]


def _maps(record: Record, table: TablePolicy) -> list[Figure]:
    if (layout := StateLayout.of(table.states, _drawing(record, table.states))) is None:
        return []
    past, visits = record.arrays["past_action"], record.arrays["visits"]
    return [
        *layout.actions(
            table.actions,
            {
                "Usual action in the past": past,
                "Where the advice departs from it": record.arrays["advised_action"],
            },
        ),
        layout.figure("Rows in each state", "rows", np.where(visits > 0, visits, np.nan)),
    ]


def _coverage_chart(record: Record, visits: Indices) -> Chart:
    series = [Series("rows", np.arange(1, len(visits) + 1), visits, style="dotted line")]
    middle = counted(visits[len(visits) // 2], "row")
    note = f"The middle state has {middle}, and the scarcest {visits[-1]:,}."
    note += " No state's data is thin." * (not record.result["thin_states"])
    return Chart(
        "How the data is spread", note, series=series, x="states, most seen first", y="rows", log_y=True
    )


def _thin_states_table(record: Record, table: TablePolicy, thin: Indices) -> TableBlock | None:
    if not len(thin):
        return None
    visits = record.arrays["visits"]
    note = (
        f"{len(thin):,} of {record.result['states']:,} states have {visits[thin[-1]]:,} rows or fewer, "
        f"and hold {percent(visits[thin].sum() / visits.sum())} of the decisions."
    )
    note += f" The {MOST_ROWS // 10:,} scarcest are listed." * (len(thin) > MOST_ROWS // 10)
    return TableBlock(
        "Where data is thin", note, wide=False, columns=_past_columns(record, table, thin[: MOST_ROWS // 10])
    )


def _advice_table(record: Record, table: TablePolicy, seen: Indices) -> TableBlock:
    shown = seen[evenly_spaced(len(seen), MOST_ROWS)]
    advised = _advice_column(record, table, shown)
    value = Column.of_numbers("cost" if table.cost else "value", table.state_values()[shown])
    columns = [*_past_columns(record, table, shown), advised, value]
    return TableBlock("Every state", sampling_note(len(shown), len(seen), "advice.csv"), columns=columns)


def _advice_column(record: Record, table: TablePolicy, shown: Indices) -> Column:
    """Where the usual action is advised, the advice is to take it always, and never the others."""
    advised, usual = record.arrays["advised_action"][shown], record.arrays["past_action"][shown]
    column = label_column("advised", table.actions, advised, "as before")
    pairs = zip(column.cells, (advised == usual).tolist(), strict=True)
    return column._replace(cells=[f"always {name}" if same else name for name, same in pairs])


def _by_action(record: Record) -> TableBlock:
    rows = (record.fit or FitInfo()).actions
    columns = [Column("action", [as_text(row["action"]) for row in rows])]
    for name, key in (("share in the past", "past_share"), ("share advised", "advised_share")):
        columns.append(Column(name, [f"{row[key]:.1%}" for row in rows], numeric=True))
    if any("advantage" in row for row in rows):
        figures = [
            aligned(np.array([row.get(f"advantage{x}", 0) for x in ("", "_low", "_high")]), 3) for row in rows
        ]
        cells = [
            "{} ({} to {})".format(*x) * ("advantage" in row) for x, row in zip(figures, rows, strict=True)
        ]
        columns.append(Column("better by, where advised", cells, numeric=True))
    note = "The policy is a function of the state, and no table. These are shares of the log's decisions."
    return TableBlock("What changes", note, columns=columns)


def _drawing(record: Record, states: Labels) -> Drawing:
    """A log has no drawing of its own, but its state columns have names."""
    return Drawing(state_columns=tuple(states.columns or record.settings.get("state") or ()))
