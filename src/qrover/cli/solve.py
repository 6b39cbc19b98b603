"""`qrover solve`, and a gridworld's values and arrows in the terminal.

Whatever needs NumPy is imported on use, so that `--help` is quick.
"""

import argparse
import math
import shutil
import sys
from typing import TYPE_CHECKING

from qrover.cli import flags
from qrover.cli.output import JSON_STATES, SHOWN_STATES, print_record, print_table
from qrover.planning.settings import SolveSettings

if TYPE_CHECKING:
    from qrover.api.results.solution import Solution
    from qrover.core.labels import Label
    from qrover.core.serialization import JsonObject
    from qrover.mdp.description import Drawing
    from qrover.policies.table import TablePolicy

EXAMPLES = [
    "qrover solve machine.csv --discount 0.95 --out runs/machine",
    "qrover solve mars-rover --discount 0.5 --set misstep=0.1",
    "qrover solve gridworld --discount 0.9 --horizon 5",
    "qrover solve forest --average",
    "qrover solve Taxi-v4 --discount 1",
    "qrover solve plant.csv --measures fuel --start new --discount 0.9 --constraints fuel=:3.5",
    "qrover solve stock:model --set life=3 --discount 0.99",
]

_REPEATED_TABLE_FLAGS = {
    "state": "the state's column; repeat it for several",
    "next_state": "the next state's column; repeat it for several",
    "terminal": 'a terminal state; repeat it for several, or say "dead-ends" or "none"',
}
_TABLE_FLAGS = {
    "action": "the action's column",
    "probability": "the probability's column",
    "rate": "a column of rates, in place of probabilities",
    "duration": "a column with the time that each outcome takes",
    "reward": "a column to maximise",
    "cost": "a column to minimise",
    "terminated": "a column that marks the transitions that end an episode",
    "start": "the state to start in",
    "sheet": "the sheet of a workbook",
    "encoding": "the text's encoding",
    "decimal": "the decimal mark",
}

ARROWS = {"north": "↑", "east": "→", "south": "↓", "west": "←"}
ASCII_ARROWS = {"north": "^", "east": ">", "south": "v", "west": "<"}
MOST_GRID_ROWS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a table, a grid's map, a built-in problem, a Gymnasium id or module:function"
    )
    parser.add_argument(
        "--set",
        type=flags.keyword,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter of the problem; see qrover problems",
    )
    constraints = {
        "type": _constraint,
        "nargs": "+",
        "action": "extend",
        "metavar": "NAME=LOW:HIGH",
        "help": "keep a measure within limits; leave out one of them for no limit on that side",
    }
    flags.add_settings(parser, "solving", SolveSettings, constraints=constraints)
    table = {
        name: {
            "action": "append" if name in _REPEATED_TABLE_FLAGS else "store",
            "metavar": "TEXT",
            "help": help,
        }
        for name, help in (_REPEATED_TABLE_FLAGS | _TABLE_FLAGS).items()
    }
    measures = {"nargs": "+", "action": "extend", "metavar": "TEXT", "help": "columns to value as well"}
    flags.add_keywords(parser, "reading a table", table | {"measures": measures})
    flags.add_out(parser)


def _constraint(text: str) -> tuple[str, object]:
    name, given = flags.keyword(text)
    if isinstance(given, str) and given.count(":") == 1:
        given = [flags.literal(limit.strip() or "none") for limit in given.split(":")]
    return name, given


def run(arguments: argparse.Namespace) -> None:
    settings, table_keywords = flags.split_settings(arguments, SolveSettings)
    constraints = dict(table_keywords.pop("constraints", ()))

    from qrover.api.results.base import result_files
    from qrover.api.solve import solve
    from qrover.problems import open_model

    with flags.claimed_out(arguments) as folder:
        with flags.running_users_code(arguments):
            mdp = open_model(arguments.model, **table_keywords | dict(arguments.set))
        solution = solve(mdp, constraints=constraints, progress=not arguments.quiet, **settings)
        if folder:
            folder.put(result_files(solution))
    if not arguments.json:
        _print_policy(solution)
    out = folder.path if folder else None
    print_record(solution.to_record(), arguments, out, policy=_json_policy(solution))


def _first_rows(solution: "Solution", count: int) -> "list[tuple[Label, Label, float]]":
    """Each state with its action, which is None in a terminal one, and its value."""
    policy = solution.policy
    actions = [policy.actions[policy.action[row]] if row >= 0 else None for row in policy.chosen[:count]]
    return list(zip(policy.states[:count], actions, solution.values[:count].tolist(), strict=True))


def _json_policy(solution: "Solution") -> "list[JsonObject] | None":
    from qrover.core.serialization import json_label

    if len(solution.states) > JSON_STATES:
        return None
    rows = _first_rows(solution, JSON_STATES)
    entries = [
        {"state": json_label(state), "action": json_label(action), "value": value}
        for state, action, value in rows
    ]
    for index in solution.policy.random_states().tolist():
        chances = solution.policy.probabilities(solution.states[index]).items()
        entries[index]["probabilities"] = [[json_label(action), p] for action, p in chances if p]
    return entries


def _print_policy(solution: "Solution") -> None:
    from qrover.core.serialization import as_text

    if _print_grid(solution.drawing, solution.policy):
        print()
        return
    rows = _first_rows(solution, SHOWN_STATES)
    header = [
        *(solution.states.columns or ["state"]),
        "first action" if solution.settings.horizon else "action",
        "cost" if solution.policy.cost else "value",
    ]
    actions = ["(end)" if action is None else as_text(action) for _, action, _ in rows]
    for index in (x for x in solution.policy.random_states().tolist() if x < len(rows)):
        chances = solution.policy.probabilities(solution.states[index]).items()
        actions[index] = " or ".join(f"{as_text(action)} ({100 * p:.3g}%)" for action, p in chances if p)
    cells = [state if solution.states.columns else [state] for state, _, _ in rows]
    cells = [[x if isinstance(x, float) else as_text(x) for x in parts] for parts in cells]
    print_table(header, [(*x, action, row[2]) for x, action, row in zip(cells, actions, rows, strict=True)])
    if more := len(solution.states) - len(rows):
        print(f"... and {more:,} more states. A run folder (--out) has them all, in policy.csv.\n")


def _print_grid(drawing: "Drawing", policy: "TablePolicy") -> bool:
    """Print the model's grid, if it has one that fits the terminal, and say whether it did."""
    from qrover.problems.drawings import GridDrawing

    if not isinstance(drawing, GridDrawing):
        return False
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    text = draw_grid(drawing.cells, policy, shutil.get_terminal_size().columns, unicode)
    if text:
        print(text)
    return bool(text)


def draw_grid(cells: list[list[str | float]], policy: "TablePolicy", width: int, unicode: bool = True) -> str:
    """Values with arrows; arrows alone where those are too wide; nothing where even they are."""
    if len(cells) > MOST_GRID_ROWS or 2 * len(cells[0]) > width:
        return ""
    arrows = ARROWS if unicode else ASCII_ARROWS
    values = dict(zip(policy.states, policy.state_values().tolist(), strict=True))
    largest = max(filter(math.isfinite, map(abs, values.values())), default=0.0)
    style = ".3g" if 0 < largest < 0.01 or largest >= 1e5 else ".4f" if largest < 10 else ".2f"

    def with_value(cell: str | float, state: tuple[int, int]) -> str:
        if not isinstance(cell, str):
            return f"[{cell:g}]  "
        if cell == "#":
            return "####  "
        return f"{'S ' * (cell == 'S')}{values[state]:z{style}} {arrow_only(cell, state)}"

    def arrow_only(cell: str | float, state: tuple[int, int]) -> str:
        if not isinstance(cell, str):
            return "-" if cell < 0 else "+"
        return "#" if cell == "#" else arrows[policy(state)]

    for draw, gap in ((with_value, "  "), (arrow_only, " ")):
        rows = [[draw(cell, (r, c)) for c, cell in enumerate(row)] for r, row in enumerate(cells)]
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if sum(sizes) + len(gap) * (len(sizes) - 1) <= width:
            return "\n".join(gap.join(map(str.rjust, row, sizes)).rstrip() for row in rows)
    return ""
