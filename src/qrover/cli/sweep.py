"""`qrover sweep`."""

import argparse
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.agents.methods import METHODS
from qrover.cli.flags import add_out, add_settings, add_simulator_flags, keyword, literal
from qrover.cli.output import print_record, print_table
from qrover.cli.train import add_method_settings, training
from qrover.training.settings import TrainSettings
from qrover.tuning.configurations import DEFAULT_SEEDS, SweepSettings, SweepWorkerSettings

if TYPE_CHECKING:
    from qrover.api.results.comparison import Comparison

EXAMPLES = [
    "qrover sweep CartPole-v1 --seeds 20 --out runs/many",
    "qrover sweep FrozenLake-v1 --method q_learning sarsa --grid learning_rate=0.05,0.2 --steps 200000",
    "qrover sweep CartPole-v1 --search learning_rate=1e-4:1e-2 hidden=[64,64],[128] --steps 20000",
    "qrover sweep LunarLander-v3 --seeds 100 --ray 127.0.0.1:6379",
    "qrover sweep --out runs/many --resume",
]
MOST_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument
    add("problem", nargs="?", help="a Gymnasium id, module:Env-v0, a built-in or a model's table")
    add(
        "--seeds",
        type=literal,
        metavar="N",
        help=f"runs of each configuration, or A,B,C (default: {DEFAULT_SEEDS})",
    )
    add("--method", metavar="NAME", help=f"any of {', '.join(METHODS)} (default: by the problem)", **several)
    add(
        "--grid", type=_swept, metavar="NAME=A,B,C", help="try every combination of these settings", **several
    )
    add("--search", type=_swept, metavar="NAME=LOW:HIGH", help="let Optuna pick; or NAME=A,B,C", **several)
    add_simulator_flags(parser)
    add_out(parser, "the sweep's folder, with one for each run inside (default: a new one under runs/)")
    add("--resume", action="store_true", help="do only the runs that --out lacks")
    add_settings(parser, "the sweep", SweepSettings, SweepWorkerSettings)
    add_settings(parser, "every run (but with no film unless --film is given)", TrainSettings)
    add_method_settings(parser)


def _swept(text: str) -> tuple[str, str | list[object]]:
    """A setting with its range or values. Commas in brackets are part of a value, as in [64,64],[128]."""
    name, values = keyword(text)[0].lstrip("-").replace("-", "_"), text.partition("=")[2].strip()
    if ":" in values:
        return name, values
    return name, [literal(each.strip()) for each in re.findall(r"\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*", values)]


def run(arguments: argparse.Namespace) -> None:
    from qrover.api.sweep import sweep

    methods = [name for typed in arguments.method for name in typed.split(",") if name]
    grid, search = dict(arguments.grid), dict(arguments.search)
    with training(arguments, "sweep") as keywords:
        result = sweep(seeds=arguments.seeds, method=methods or None, grid=grid, search=search, **keywords)
    if not arguments.json:
        _print_ranking(result)
    print_record(result.to_record(), arguments, Path(keywords["out"]))


def _print_ranking(result: "Comparison") -> None:
    from qrover.report.formatting import aligned

    ranking, rows = result.ranking[:MOST_ROWS], []
    figures = [
        (each.score.mean, each.score.low, each.score.high) if each.score else (math.nan,) * 3
        for each in ranking
    ]
    cells = aligned([x if math.isfinite(x) else math.nan for row in figures for x in row], 4)
    for row, each in enumerate(ranking):
        notes = [f"{each.failed} failed"] * bool(each.failed) + ["pruned"] * each.pruned
        runs = ", ".join([str(each.score.count if each.score else 0), *notes])
        rows.append(
            [each.name, *cells[3 * row : 3 * row + 3], runs, f"{each.steps:,.0f}" if each.steps else ""]
        )
    print_table(["configuration", "cost" if result.cost else "score", "low", "high", "runs", "steps"], rows)
    if len(result.ranking) > MOST_ROWS:
        print(f"The other {len(result.ranking) - MOST_ROWS:,} are in comparison.csv.")
