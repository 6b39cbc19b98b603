"""`qrover bandit`."""

import argparse

from qrover.agents.bandits.settings import Simulating
from qrover.cli.flags import add_out, add_settings, claimed_out, given_settings, literal
from qrover.cli.output import print_record, print_table
from qrover.core.errors import InputError

EXAMPLES = [
    "qrover bandit 0.1 0.5 0.9",
    "qrover bandit old=0.04 new=0.05 --pulls 20000 --method thompson epsilon_greedy --out runs/ab",
    "qrover bandit cheap=9.5 dear=11 --noise 4",
    "qrover bandit --testbed 10 --runs 2000",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arms", nargs="*", metavar="[NAME=]MEAN", help="each arm's mean reward")
    add_settings(parser, "settings", Simulating)
    add_out(parser)


def run(arguments: argparse.Namespace) -> None:
    from qrover.agents.bandits.simulation import simulate

    arms = _arms(arguments.arms)
    with claimed_out(arguments) as folder:
        result = simulate(arms or None, progress=not arguments.quiet, **given_settings(arguments))
        if folder:
            folder.write(result.to_record(), result.tables())
    if not arguments.json:
        regret, best, reward = result.regret, result.best, result.reward
        rows = [(x, regret[x], f"{best[x].mean:.1%}", f"{reward[x].mean:.4g}") for x in regret]
        print_table(["method", "regret", "best arm, lately", "reward, lately"], rows)
    print_record(result.to_record(), arguments, folder.path if folder else None)


def _arms(texts: list[str]) -> dict[str, float]:
    arms: dict[str, float] = {}
    for place, text in enumerate(texts):
        name, _, mean = text.rpartition("=")
        if (name := name or str(place)) in arms:
            raise InputError(f"Two arms are named {name!r}. Give each its own name.")
        arms[name] = literal(mean)
    return arms
