"""`qrover distill`."""

import argparse

from qrover.cli.evaluate import CriterionSettings
from qrover.cli.flags import add_out, add_settings, add_simulator_flags, claimed_out, simulator_keywords
from qrover.cli.output import print_record, print_text
from qrover.distillation.settings import DistillSettings
from qrover.envs.settings import EvaluationSettings

EXAMPLES = [
    "qrover distill runs/inventory --out runs/rule",
    "qrover distill runs/cartpole --max-leaves 4 --names position velocity angle spin",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run folder")
    parser.add_argument("problem", nargs="?", help="a simulator, a built-in or a model (default: the run's)")
    add_settings(parser, "the rule", DistillSettings)
    parser.add_argument("--names", nargs="+", metavar="NAME", help="for the entries of a state")
    add_simulator_flags(parser)
    add_settings(parser, "in a simulator", EvaluationSettings)
    add_settings(parser, "on a model (default: the run's discount, horizon or average)", CriterionSettings)
    add_out(parser)


def run(arguments: argparse.Namespace) -> None:
    from qrover.api.distill import distill_run
    from qrover.api.results.base import result_files

    with claimed_out(arguments) as folder:
        with simulator_keywords(arguments.problem, arguments) as keywords:
            rule = distill_run(arguments.folder, names=arguments.names, **keywords)
        if folder:
            folder.put(result_files(rule))
    if not arguments.json:
        print_text(f"{rule.policy}\n")
    print_record(rule.to_record(), arguments, folder.path if folder else None)
