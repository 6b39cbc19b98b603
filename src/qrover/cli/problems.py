"""`qrover problems`: list the built-in problems, or the parameters of one."""

import argparse
from typing import TYPE_CHECKING, Any

from qrover.cli.output import print_json, print_table
from qrover.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from qrover.problems.registry import Problem

EXAMPLES = ["qrover problems", "qrover problems gridworld"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="show this problem's parameters")


def run(arguments: argparse.Namespace) -> None:
    from qrover.problems import PROBLEMS, SIMULATORS, builtin_name

    listed = PROBLEMS | SIMULATORS
    if arguments.name is None:
        _print_all([listed[name] for name in sorted(listed)], arguments.json)
    elif name := builtin_name(arguments.name):
        _print_one(listed[name], f"solve {name} --discount 0.9", "--set", arguments.json)
    elif (name := arguments.name.lower()) in SIMULATORS:
        _print_one(listed[name], f"train {name}", "--env-kwargs", arguments.json)
    else:
        raise InputError(f"there is no problem {arguments.name!r}. {did_you_mean(arguments.name, listed)}")


def _print_all(problems: list["Problem"], json: bool) -> None:
    if json:
        print_json({"problems": [_described(problem) for problem in problems]})
        return
    print_table(["problem", "about"], [(problem.name, problem.summary) for problem in problems])
    print("See the parameters of one with: qrover problems NAME")


def _print_one(problem: "Problem", command: str, flag: str, json: bool) -> None:
    if json:
        print_json(_described(problem))
        return
    print(f"{problem.name}: {problem.summary}")
    example = f"qrover {command}"
    if problem.parameters:
        print_table(
            ["parameter", "default", "meaning"], [(x.name, x.default, x.help) for x in problem.parameters]
        )
        example += f" {flag} {problem.parameters[0].name}={problem.parameters[0].default}"
    print(f"Try: {example}")


def _described(problem: "Problem") -> dict[str, Any]:
    parameters = {each.name: {"default": each.default, "help": each.help} for each in problem.parameters}
    return {"name": problem.name, "summary": problem.summary, "parameters": parameters}
