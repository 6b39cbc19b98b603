"""A rule on a page, and the page of `distill`."""

from collections.abc import Mapping, Sequence

import numpy as np

from qrover.core.estimate import Estimate
from qrover.policies.rules import RulePolicy
from qrover.report.blocks import Column, Remarks, TableBlock
from qrover.report.charts import Chart, Series
from qrover.report.formatting import mean_and_interval
from qrover.report.page import ComparedScore, Page, measure_name, record_page
from qrover.storage.record import Record


def rule_block(rule: RulePolicy, title: str, note: str = "") -> Remarks:
    """A sentence starts with the user's own label, whose letters stay as they are."""
    return Remarks(title, note, wide=True, lines=rule.sentences(), css="rule")


def by_leaves_blocks(
    name: str, by_leaves: Mapping[int, Estimate], others: Sequence[tuple[str, Estimate]], note: str
) -> tuple[Chart, TableBlock]:
    """`others` are policies to compare with."""
    figures = np.array([(leaves, x.mean, x.low, x.high) for leaves, x in by_leaves.items()]).T
    series = [Series("rule", *figures, style="dotted line")]
    levels = [(policy, each.mean) for policy, each in others]
    chart = Chart(
        f"{name.capitalize()} by number of leaves", note, series=series, x="leaves", y=name, levels=levels
    )
    rows = [*((f"{x} {'leaves' if x > 1 else 'leaf'}", each) for x, each in by_leaves.items()), *others]
    means, intervals = zip(*(mean_and_interval(each) for _, each in rows), strict=True)
    columns = [Column("policy", [policy for policy, _ in rows]), Column(name, means, numeric=True)]
    columns += [Column("interval", [x.partition("interval ")[2] or x for x in intervals])] * any(intervals)
    return chart, TableBlock("Simpler and fuller policies", wide=False, columns=columns, searchable=False)


def distill_page(record: Record) -> Page:
    result, rule = record.result, record.policy
    assert isinstance(rule, RulePolicy)
    by_leaves = {int(leaves): Estimate.from_dict(x) for leaves, x in result["by_leaves"].items()}
    single = result["single_action"]
    others = [
        ("the full policy", Estimate.from_dict(result["original"])),
        (f"always {single['action']}", Estimate.from_dict(single["score"])),
    ]
    name = "cost" if result["cost"] else "score" if result["score"]["count"] else "value"
    note = f"{'Less' if result['cost'] else 'More'} is better. Each figure is {result['basis']}."
    if min(by_leaves, key=lambda x: abs(by_leaves[x].mean - result["score"]["mean"])) < rule.leaves:
        note += (
            " A smaller rule does as well, but relies on substitutes for actions that are not allowed."
            * (not result["score"]["count"])
        )
    blocks = [rule_block(rule, "The rule"), *by_leaves_blocks(name, by_leaves, others, note)]
    exact = record.settings.keys() & {"discount", "average"}
    measure = measure_name(result["cost"], record.settings if exact else None)
    score = ComparedScore(measure, Estimate.from_dict(result["score"]), result["cost"])
    return record_page(record, f"{record.problem}: a rule", blocks=blocks, score=score)
