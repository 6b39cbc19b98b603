"""`qrover train`."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qrover.agents.methods import METHODS
from qrover.cli.flags import (
    add_keywords,
    add_out,
    add_settings,
    add_simulator_flags,
    keyword,
    simulator_keywords,
)
from qrover.cli.output import print_record
from qrover.core.errors import InputError, Interrupted
from qrover.core.jax_cache import program_cache
from qrover.envs.settings import WorkerSettings
from qrover.feedback.settings import PreferenceSettings
from qrover.training.settings import TrainSettings

EXAMPLES = [
    "qrover train LunarLander-v3",
    "qrover train CartPole-v1 --steps 50000 --seed 3 --out runs/pole",
    "qrover train LunarLander-v3 --preset textbook --env-kwargs enable_wind=true",
    "qrover train LunarLander-v3 --vary gravity=-11.5:-8 action_delay=0:2 --sensor-noise 0.01",
    "qrover train LunarLander-v3 --env-kwargs enable_wind=true --init runs/lander",
    "qrover train LunarLander-v3 --preferences browser --comparisons 300",
    "qrover train --out runs/pole --resume --steps 80000",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "problem", nargs="?", help="a Gymnasium id, module:Env-v0, a built-in or a model's table"
    )
    parser.add_argument("--method", metavar="NAME", help=f"{', '.join(METHODS)} (default: by the problem)")
    add_simulator_flags(parser)
    add_out(parser, "the run folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --out")
    parser.add_argument(
        "--tensorboard", metavar="FOLDER", help="also write the history here, for TensorBoard"
    )
    add_settings(parser, "every method", TrainSettings)
    judge = {"metavar": "browser", "help": "learn the reward from your choices between clips, on a page"}
    answers = {"metavar": "FOLDER", "help": "use the answers of this earlier run as well"}
    add_settings(parser, "learning from preferences", PreferenceSettings, preferences=judge, answers=answers)
    add_settings(parser, "slow simulators", WorkerSettings)
    add_method_settings(parser)


def add_method_settings(parser: argparse.ArgumentParser) -> None:
    options: dict[str, dict[str, Any]] = {
        "init": {"metavar": "PATH", "help": "start from this run folder, or from this log of demonstrations"},
        "eval_env": {"metavar": "ID", "help": "choose and score the policy on this simulator"},
        "eval_env_kwargs": {
            "nargs": "+",
            "action": "extend",
            "type": keyword,
            "metavar": "NAME=VALUE",
            "help": "its keyword arguments; alone, the changes to the training simulator's",
        },
    }
    add_keywords(parser, "where training starts, and where it is judged", options)
    for settings in dict.fromkeys(method.settings for method in METHODS.values()):
        add_settings(
            parser, ", ".join(name for name in METHODS if METHODS[name].settings is settings), settings
        )


def run(arguments: argparse.Namespace) -> None:
    from qrover.api.train import train

    with training(arguments, "train") as keywords:
        result = train(method=arguments.method, tensorboard=arguments.tensorboard, **keywords)
    print_record(result.to_record(), arguments, Path(keywords["out"]))


@contextlib.contextmanager
def training(arguments: argparse.Namespace, verb: str) -> Iterator[dict[str, Any]]:
    """The keywords that `train` and `sweep` share. Ctrl-C inside says how to go on."""
    from qrover.report.vega import bundling_meanwhile
    from qrover.storage.folder import unused_folder

    problem, out = arguments.problem or _problem_to_resume(arguments, verb), arguments.out
    _cache_jax_programs()
    with contextlib.ExitStack() as stack:
        if not (out or arguments.resume):
            out = stack.enter_context(unused_folder(problem if verb == "train" else f"{problem}-sweep"))
        stack.enter_context(bundling_meanwhile())
        keywords = stack.enter_context(simulator_keywords(problem, arguments))
        if "eval_env_kwargs" in keywords:
            keywords["eval_env_kwargs"] = dict(keywords["eval_env_kwargs"])
        try:
            yield keywords | {"out": out, "resume": arguments.resume, "overwrite": arguments.overwrite}
        except Interrupted as interrupt:
            from qrover.report.command import command

            flags = {"out": out, "resume": True}
            for name in ("workers", "ray", "tensorboard"):  # no folder records these
                if (value := getattr(arguments, name, None)) is not None:
                    flags[name] = value
            raise Interrupted(f"{interrupt} To go on:\n  {command(verb, [problem], flags)}") from None


def _problem_to_resume(arguments: argparse.Namespace, verb: str) -> str:
    from qrover.api.evaluate_run import recorded_problem
    from qrover.storage.folder import read_record, resumable

    if not (arguments.resume and arguments.out):
        raise InputError(f"Name the problem, as in: qrover {verb} CartPole-v1")
    return recorded_problem(read_record(resumable(arguments.out)), arguments.out)


def _cache_jax_programs() -> None:
    """The process is the command's own, so JAX may also cache the programs of a simulator written in it."""
    for name, value in program_cache().items():
        os.environ.setdefault(name.upper(), str(value))
