"""qrover solve"""

import argparse
from typing import TYPE_CHECKING, Any

from qrover.cli import flags
from qrover.cli.output import print_record, print_table
from qrover.planning.settings import SolveSettings

if TYPE_CHECKING:
    from qrover.api.results.solution import Solution

EXAMPLES = [
    "qrover solve machine.csv --discount 0.95 --out runs/machine",
    "qrover solve mars-rover --discount 0.5 --set misstep=0.1",
    "qrover solve gridworld --discount 0.9 --horizon 5",
    "qrover solve forest --average",
    "qrover solve Taxi-v4 --discount 1",
]

SHOWN_STATES = 30
JSON_STATES = 10_000
_LISTS = {
    "state": "the state's column; repeat it for several",
    "next_state": "the next state's column; repeat it for several",
    "terminal": 'a terminal state; repeat it for several, or say "dead-ends" or "none"',
}
_TEXTS = {
    "action": "the action's column",
    "probability": "the probability's column",
    "reward": "a column to maximise",
    "cost": "a column to minimise",
    "terminated": "a column that marks the transitions that end an episode",
    "start": "the state to start in",
    "sheet": "the sheet of a workbook",
    "encoding": "the text's encoding",
    "decimal": "the decimal mark",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a table, a grid's map, a built-in problem or a Gymnasium id")
    parser.add_argument(
        "--set",
        type=flags.keyword,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter of the problem; see qrover problems",
    )
    flags.add_settings(parser, "solving", SolveSettings)
    table = parser.add_argument_group("reading a table")
    for name, help in (_LISTS | _TEXTS).items():
        table.add_argument(
            flags.flag(name), action="append" if name in _LISTS else "store", metavar="TEXT", help=help
        )
    flags.add_out(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = flags.given_settings(arguments)
    SolveSettings(**settings)  # a wrong flag is refused before a large table is read

    from qrover.api.solve import solve
    from qrover.problems import open_model

    typed = {name: value for name in _LISTS | _TEXTS if (value := getattr(arguments, name)) is not None}
    with flags.claimed_out(arguments) as folder:
        mdp = open_model(arguments.model, **typed | dict(arguments.set))
        solution = solve(mdp, progress=not arguments.quiet, **settings)
        record = solution.to_record()
        if folder:
            folder.write(record, solution.tables())
    if not arguments.json:
        _print_policy(solution)
    print_record(record, arguments, folder.path if folder else None, policy=_json_policy(solution))


def _first_rows(solution: "Solution", count: int) -> list[tuple[Any, Any, float]]:
    """Each state with its action, which is None in a terminal one, and its value."""
    policy = solution.policy
    actions = [policy.actions[policy.action[row]] if row >= 0 else None for row in policy.chosen[:count]]
    return list(zip(policy.states[:count], actions, solution.values[:count].tolist(), strict=True))


def _json_policy(solution: "Solution") -> list[dict[str, Any]] | None:
    from qrover.core.serialization import json_label

    if len(solution.states) > JSON_STATES:
        return None
    rows = _first_rows(solution, JSON_STATES)
    return [
        {"state": json_label(state), "action": json_label(action), "value": value}
        for state, action, value in rows
    ]


def _print_policy(solution: "Solution") -> None:
    from qrover.cli.grid import print_grid
    from qrover.core.serialization import as_text

    if print_grid(solution.drawing, solution.policy):
        print()
        return
    rows = _first_rows(solution, SHOWN_STATES)
    header = [
        "state",
        "first action" if solution.settings.horizon else "action",
        "cost" if solution.policy.cost else "value",
    ]
    print_table(header, [(as_text(s), "(end)" if a is None else as_text(a), value) for s, a, value in rows])
    if more := len(solution.states) - len(rows):
        print(f"... and {more:,} more states. A run folder (--out) has them all, in policy.csv.\n")
