"""A table policy as a table, and as maps."""

from collections.abc import Sequence

import numpy as np

from qrover.core.arrays import Arrays, Floats, Indices
from qrover.core.labels import Labels
from qrover.core.serialization import as_text
from qrover.mdp.description import Drawing
from qrover.policies.table import TablePolicy, best_rows
from qrover.report.blocks import MOST_ROWS, Column, TableBlock
from qrover.report.figures import Figure
from qrover.report.formatting import evenly_spaced
from qrover.report.maps import StateLayout

MOST_COMPARED_ROWS = 5_000_000
ESTIMATES_NOTE = "The values are the learner's own estimates."


def policy_table(
    policy: TablePolicy, drawing: Drawing, note: str = "", tie: float | None = 0.0, more: Arrays | None = None
) -> TableBlock:
    """A row for each state, with `more` figures of each.

    Two values that differ by no more than `tie` count as equal. Without one, no next-best action is shown.
    """
    widest = int(np.diff(policy.state_start).max(initial=1))
    shown = evenly_spaced(len(policy.states), max(1, min(MOST_ROWS, MOST_COMPARED_ROWS // max(widest, 1))))
    columns = [
        *state_columns(policy.states, shown, drawing),
        action_column("action", policy, policy.chosen[shown], "(end)"),
    ]
    if has_values := _has_values(policy):
        columns.append(Column.of_numbers(value_name(policy), policy.state_values()[shown]))
    columns += [Column.of_numbers(name, values[shown]) for name, values in (more or {}).items()]
    note *= has_values
    if (
        tie is not None and not np.isnan(policy.q).all()
    ):  # a method that learns no Q-values knows no next best
        second, gap = runners_up(policy, shown)
        gap = np.where(np.abs(gap) <= tie, 0, gap)
        columns += [action_column("next best", policy, second), Column.of_numbers("worse by", gap, 4)]
        note += " “Worse by” is what it loses to take the next-best action once, and follow the policy after."
    return TableBlock("Policy", note + sampling_note(len(shown), len(policy.states)), columns=columns)


def random_choices_table(policy: TablePolicy, drawing: Drawing) -> TableBlock | None:
    states, actions, chances = policy.choices()
    if not len(shown := np.flatnonzero(np.isin(states, policy.random_states()))[:MOST_ROWS]):
        return None
    columns = [
        *state_columns(policy.states, states[shown], drawing),
        label_column("action", policy.actions, actions[shown]),
        Column.of_numbers("probability", chances[shown], 4),
    ]
    note = "In these states the action must be drawn at random. The other tables show the likeliest one."
    return TableBlock("Random choices", note, wide=False, columns=columns)


def policy_maps(policy: TablePolicy, drawing: Drawing) -> list[Figure]:
    if (layout := StateLayout.of(policy.states, drawing)) is None or not len(policy.action):
        return []
    name = value_name(policy)
    maps = layout.actions(policy.actions, {"Action in each state": actions_at(policy, policy.chosen)})
    if _has_values(policy):
        maps.insert(0, layout.figure(f"{name.capitalize()} of each state", name, policy.state_values()))
    return maps


def _has_values(policy: TablePolicy) -> bool:
    return not (len(policy.action) and np.isnan(policy.state_values()[policy.chosen >= 0]).all())


def runners_up(policy: TablePolicy, states: Indices) -> tuple[Indices, Floats]:
    """The best row of each state but the chosen one, or -1, and how much worse it is, or NaN."""
    first, chosen = policy.state_start[states], policy.chosen[states]
    sizes = np.maximum(policy.state_start[states + 1] - first - 1, 0) * (chosen >= 0)
    starts, owner = np.append(0, sizes.cumsum()), np.repeat(np.arange(len(states)), sizes)
    rows = np.arange(len(owner)) + (first - starts[:-1])[owner]
    rows += rows >= chosen[owner]
    second = np.append(rows, -1)[best_rows(starts, policy.q[rows])]
    gap, found = np.full(len(states), np.nan), second >= 0
    with np.errstate(invalid="ignore"):
        gap[found] = policy.q[chosen[found]] - policy.q[second[found]]
    return second, gap


def actions_at(policy: TablePolicy, rows: Indices) -> Indices:
    """The position of each row's action, or -1 for the row -1."""
    return np.where(rows >= 0, policy.action[rows], -1) if len(policy.action) else rows


def action_column(name: str, policy: TablePolicy, rows: Indices, missing: str = "") -> Column:
    return label_column(name, policy.actions, actions_at(policy, rows), missing)


def label_column(name: str, labels: Labels, positions: Indices, missing: str = "") -> Column:
    used, codes = np.unique(positions, return_inverse=True)
    names = [as_text(labels[position]) if position >= 0 else missing for position in used.tolist()]
    return Column(name, [names[code] for code in codes.tolist()])


def state_columns(states: Labels, shown: Indices, drawing: Drawing) -> list[Column]:
    """A column for each of the user's own, where they have names."""
    labels = states.take(shown)
    names: Sequence[str] = drawing.state_columns or states.columns or ["state"]
    if (len(names) > 1 or states.columns) and all(
        isinstance(x, tuple) and len(x) == len(names) for x in labels
    ):
        return [Column(name, [as_text(label[j]) for label in labels]) for j, name in enumerate(names)]
    return [Column(names[0] if len(names) == 1 else "state", list(map(as_text, labels)))]


def sampling_note(shown: int, total: int, file: str = "policy.csv") -> str:
    """What to say of a table that does not hold every state."""
    if shown == total:
        return ""
    return f" The table holds {shown:,} evenly spaced states of the {total:,}; {file} has them all."


def value_name(policy: TablePolicy) -> str:
    return "cost" if policy.cost else "value"
