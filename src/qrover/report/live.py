"""The pages of an agent and of a bandit that learn in the user's own loop."""

import numpy as np

from qrover.core.arrays import unnest
from qrover.core.labels import Labels
from qrover.mdp.description import Drawing
from qrover.policies.table import TablePolicy
from qrover.report.charts import Chart, Series
from qrover.report.command import call, given
from qrover.report.page import Fact, Page
from qrover.report.policies import ESTIMATES, label_column, policy_maps, policy_table
from qrover.report.table import Column, Table
from qrover.storage.record import BanditInfo, Record


def agent_page(record: Record) -> Page:
    policy, result = record.policy, record.result
    assert isinstance(policy, TablePolicy)
    facts = [Fact("Steps", f"{result['steps']:,}"), Fact("States seen", f"{result['states']:,}")]
    blocks = [
        *policy_maps(policy, Drawing()),
        policy_table(policy, Drawing(), ESTIMATES) if len(policy.states) else None,
    ]
    return Page(
        "Agent", record.answer, facts, blocks, call("Agent", "actions", given(record)), record.settings
    )


def bandit_page(record: Record) -> Page:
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
    blocks = [
        Chart(
            "Reward against pulls",
            note,
            series=[Series("mean reward", pulls, mean, style="dots")],
            x="pulls",
            y="mean reward",
        ),
        Table("Arms", "The most pulled come first.", False, columns=columns),
    ]
    facts = [Fact("Pulls", f"{record.result['pulls']:,}"), Fact("Arms", f"{len(arms):,}")]
    return Page(
        "Bandit", record.answer, facts, blocks, call("bandits.Bandit", "arms", given(record)), record.settings
    )
