"""The parts of a page about a reward that was learned from preferences."""

import numpy as np

from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.feedback.summary import PreferenceSummary
from qrover.report.blocks import Column, TableBlock
from qrover.report.formatting import percent
from qrover.report.page import Fact, Page, record_page
from qrover.storage.record import Record


def summary_of(record: Record) -> PreferenceSummary | None:
    saved = record.result.get("preferences")
    return PreferenceSummary.from_dict(saved) if saved else None


def preference_facts(summary: PreferenceSummary) -> list[Fact]:
    shares = {
        "Preferred to earlier policies": summary.preferred,
        "Agreement with the judge": summary.agreement,
    }
    facts = [_share_fact(name, share) for name, share in shares.items() if share]
    return [*facts, Fact("Comparisons", f"{summary.comparisons:,}", counted(summary.ties, "tie"))]


def _share_fact(name: str, share: Estimate) -> Fact:
    return Fact(
        name, f"{share.mean:.0%}", f"95% interval {share.low:.0%} to {share.high:.0%}, of {share.count:,}"
    )


def dependence_table(shares: dict[str, float], title: str, note: str) -> TableBlock | None:
    shown = {name: share for name, share in shares.items() if share >= 0.005}
    columns = [
        Column("input", list(shown)),
        Column("share", [percent(x) for x in np.array([*shown.values()])]),
    ]
    return TableBlock(title, note, wide=False, columns=columns) if shown else None


def reward_dependence(summary: PreferenceSummary) -> TableBlock | None:
    note = (
        "Each input's share in how the reward tells the compared clips apart. Inputs that move "
        "together may swap."
    )
    return dependence_table(summary.depends_on, "What the reward depends on", note)


def reward_page(record: Record) -> Page:
    summary = summary_of(record)
    assert summary is not None
    title = f"{record.problem}: the learned reward"
    return record_page(record, title, facts=preference_facts(summary), blocks=[reward_dependence(summary)])
