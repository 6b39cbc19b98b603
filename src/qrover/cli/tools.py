"""The short commands: `qrover bandit`, `problems`, `report` and `export`."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from qrover.agents.bandits.settings import SimulationSettings
from qrover.cli.flags import add_out, add_settings, claimed_out, given_settings, literal
from qrover.cli.output import print_json, print_record, print_saved, print_table
from qrover.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from qrover.problems.registry import BuiltIn

BANDIT_EXAMPLES = [
    "qrover bandit 0.1 0.5 0.9",
    "qrover bandit old=0.04 new=0.05 --pulls 20000 --method thompson epsilon_greedy --out runs/ab",
    "qrover bandit cheap=9.5 dear=11 --noise 4",
    "qrover bandit --testbed 10 --runs 2000",
]
PROBLEMS_EXAMPLES = ["qrover problems", "qrover problems gridworld"]
REPORT_EXAMPLES = [
    "qrover report runs/lander",
    "qrover report runs/dqn runs/ppo --out both.html",
]
EXPORT_EXAMPLES = [
    "qrover export runs/machine policy.xlsx",
    "qrover export runs/machine q.parquet --q-values",
    "qrover export runs/lander lander.onnx",
    "qrover export runs/lander lander.py",
    "qrover export runs/rule rule.sql",
]


def add_bandit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arms", nargs="*", metavar="[NAME=]MEAN", help="each arm's mean reward")
    add_settings(parser, "settings", SimulationSettings)
    add_out(parser)


def run_bandit(arguments: argparse.Namespace) -> None:
    from qrover.api.results.base import result_files
    from qrover.api.simulate import simulate

    arms = _parse_arms(arguments.arms)
    with claimed_out(arguments) as folder:
        result = simulate(arms or None, progress=not arguments.quiet, **given_settings(arguments))
        if folder:
            folder.put(result_files(result))
    if not arguments.json:
        regret, best, reward = result.regret, result.best, result.reward
        rows = [(x, regret[x], f"{best[x].mean:.1%}", f"{reward[x].mean:.4g}") for x in regret]
        print_table(["method", "regret", "best arm, lately", "reward, lately"], rows)
    print_record(result.to_record(), arguments, folder.path if folder else None)


def _parse_arms(texts: list[str]) -> dict[str, float]:
    arms: dict[str, float] = {}
    for place, text in enumerate(texts):
        name, _, mean = text.rpartition("=")
        if (name := name or str(place)) in arms:
            raise InputError(f"Two arms are named {name!r}. Give each its own name.")
        arms[name] = literal(mean)
    return arms


def add_problems_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="show this problem's parameters")


def run_problems(arguments: argparse.Namespace) -> None:
    from qrover.problems import PROBLEMS, SIMULATORS, builtin_name

    listed = PROBLEMS | SIMULATORS
    if arguments.name is None:
        _print_problems([listed[name] for name in sorted(listed)], arguments.json)
    elif name := builtin_name(arguments.name):
        _print_problem(listed[name], f"solve {name} --discount 0.9", "--set", arguments.json)
    elif (name := arguments.name.lower()) in SIMULATORS:
        _print_problem(listed[name], f"train {name}", "--env-kwargs", arguments.json)
    else:
        raise InputError(f"there is no problem {arguments.name!r}. {did_you_mean(arguments.name, listed)}")


def _print_problems(problems: list["BuiltIn"], as_json: bool) -> None:
    if as_json:
        print_json({"problems": [_problem_json(problem) for problem in problems]})
        return
    print_table(["problem", "about"], [(problem.name, problem.summary) for problem in problems])
    print("See the parameters of one with: qrover problems NAME")


def _print_problem(problem: "BuiltIn", command: str, flag: str, as_json: bool) -> None:
    if as_json:
        print_json(_problem_json(problem))
        return
    print(f"{problem.name}: {problem.summary}")
    example = f"qrover {command}"
    if problem.parameters:
        print_table(
            ["parameter", "default", "meaning"], [(x.name, x.default, x.help) for x in problem.parameters]
        )
        example += f" {flag} {problem.parameters[0].name}={problem.parameters[0].default}"
    print(f"Try: {example}")


def _problem_json(problem: "BuiltIn") -> dict[str, object]:
    parameters = {each.name: {"default": each.default, "help": each.help} for each in problem.parameters}
    return {"name": problem.name, "summary": problem.summary, "parameters": parameters}


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="folder", help="a run folder; several are compared")
    parser.add_argument(
        "--out", metavar="FILE", help="the page (default: the folder's report.html, or a new comparison.html)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def run_report(arguments: argparse.Namespace) -> None:
    from qrover.api.compare import compare, rebuild_report

    first, *others = arguments.folders
    if others or arguments.out:
        out = arguments.out or _unused_file(Path("comparison.html"))
        file = compare(first, *others).save(out, arguments.overwrite)
    else:
        file = rebuild_report(first)
    print_saved(file, arguments)


def _unused_file(usual: Path) -> Path:
    names = (usual.with_stem(f"{usual.stem}-{n}") if n > 1 else usual for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument(
        "file",
        help=".py for any policy; .sql for a rule; .csv, .xlsx or .parquet for a table; .onnx for a network",
    )
    parser.add_argument("--q-values", action="store_true", help="a row for every action, not only the best")
    parser.add_argument(
        "--mask",
        action=argparse.BooleanOptionalAction,
        help="give the ONNX model an input of allowed actions (default: if the simulator gave masks)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def run_export(arguments: argparse.Namespace) -> None:
    from qrover.api.export import export

    file = export(
        arguments.folder,
        arguments.file,
        q_values=arguments.q_values,
        mask=arguments.mask,
        overwrite=arguments.overwrite,
    )
    print_saved(file, arguments)
