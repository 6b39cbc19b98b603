"""`train`: from a simulator to a scored agent."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qrover.api import resuming
from qrover.api.methods import METHODS, choose
from qrover.api.problem import name_of, resolve
from qrover.api.results.run import Run
from qrover.core.errors import InputError, did_you_mean
from qrover.core.progress import Callback, check_callback, progress_reporter
from qrover.core.serialization import jsonable
from qrover.envs.settings import WorkerSettings, spelled
from qrover.envs.simulator import Simulator
from qrover.storage.folder import RunFolder
from qrover.storage.reading import read_checkpoint
from qrover.storage.record import Record
from qrover.training.loop import Trainer
from qrover.training.settings import StoppingSettings, TrainSettings
from qrover.training.tensorboard import logging_to

_NOT_SETTINGS = ("method", "features", "env_kwargs", "vary")
_FINISHED = ("target", "budget", "steps", "settled")


def train(
    problem: Any,
    *,
    method: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    features: Callable[..., Any] | None = None,
    workers: int = 0,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Train an agent, keep its best policy, and score that on fresh episodes.

    `problem` is a Gymnasium id (with `env_kwargs`), an env, a function that makes one, a VectorEnv or an
    MDP. Training stops once the target is shown to be met, or at the method's budget; with `steps`, after
    that many. `settings` are the flags of `qrover train --help`, with underscores.

    `vary` draws the simulator's keywords afresh for each episode, from `(low, high)` or a list of choices.
    `features`, a function of (state) or (state, action), is what `linear_q` and `cross_entropy` learn from.
    `workers` steps copies of a slow simulator in that many processes, here or on the Ray cluster at `ray`.
    With `out`, checkpoints and the result are saved there, and `resume=True` goes on from them.
    `tensorboard` names a folder for event files; for another tracker, `callback` finds each `Progress.row`.
    """
    called = time.monotonic()
    check_callback(callback)
    given = {"method": None if method == "auto" else method, "features": features, **settings}
    keywords = {name: x for name, x in given.items() if x is not None}
    keywords |= {name: x for name, x in [("env_kwargs", env_kwargs), ("vary", spelled(vary))] if x}
    with contextlib.ExitStack() as stack:
        folder, earlier = resuming.claim(stack, "train", out, resume, overwrite)
        typed = [*keywords, *(earlier.invocation.given or earlier.settings if earlier else ())]
        if earlier:
            open_ended = {"steps": None} if {"max_steps", "target"} & keywords.keys() else {}
            keywords = resuming.continued(earlier, open_ended | keywords, StoppingSettings.names())
        loop = start(stack, problem, keywords, folder, WorkerSettings(workers=workers, ray=ray))
        loop.timing.called = called
        loop.origin = {"named": name_of(problem), "given": sorted({*typed, "seed", "features"})}
        if earlier and folder and (finished := _resume(loop, earlier, folder.path, features)):
            return finished
        if tensorboard is not None:
            callback = stack.enter_context(logging_to(tensorboard, callback))
        return loop.run(stack.enter_context(progress_reporter(callback, progress)))


def start(
    stack: contextlib.ExitStack,
    problem: Any,
    keywords: Mapping[str, Any],
    folder: RunFolder | None,
    working: WorkerSettings,
) -> Trainer:
    """A loop that is ready to run. `stack` closes its simulator."""
    env_kwargs, vary = keywords.get("env_kwargs", {}), keywords.get("vary", {})
    code = {"features": keywords["features"]} if "features" in keywords else {}
    common, own = sort_settings(keywords, "train")
    simulator = Simulator(*resolve(problem, env_kwargs), common.max_episode_steps, common.varying(vary))
    stack.enter_context(simulator)
    method = METHODS[name := choose(keywords.get("method"), simulator, {*own, *code})]
    simulator.hire(working)
    settings = method.settings_for(simulator, own, name)
    learner = method.learner_class(simulator)(simulator, settings, common.seed, common.steps, **code)
    recorded = {
        "method": name,
        "env_kwargs": env_kwargs,
        "vary": vary,
        **common.as_dict(),
        **settings.as_dict(),
        **dict.fromkeys(code, "<function>"),  # only that there was a function: a folder never names code
    }
    return Trainer(learner, common, jsonable(recorded), folder)


def sort_settings(keywords: Mapping[str, Any], owner: str) -> tuple[TrainSettings, dict[str, Any]]:
    """The settings that every method shares, checked, and those that are left for the method."""
    own = {name: x for name, x in keywords.items() if name not in _NOT_SETTINGS}
    common = TrainSettings.of({name: own.pop(name) for name in TrainSettings.names() if name in own}, owner)
    known = {name for each in METHODS.values() for name in each.settings.names()}
    for name in own.keys() - known:
        hint = (
            did_you_mean(name, [*known, *TrainSettings.names()], 0) or "A simulator's own go in env_kwargs."
        )
        raise InputError(f"{owner} has no setting {name!r}. {hint}")
    return common, own


def _resume(loop: Trainer, record: Record, folder: Path, features: Any) -> Run | None:
    """Bring the loop to where the saved run stopped. Gives that run instead if nothing more is asked.

    A name does not show that a simulator is as it was, so a finished run has to repeat its score.
    """
    resuming.check_problem(record, loop.learner.simulator.name)
    earlier, checkpoint = Run.from_record(record), read_checkpoint(folder)
    finished = earlier.stopped in _FINISHED and earlier.settings == loop.recorded
    if checkpoint is not None:
        try:
            loop.resume(earlier, checkpoint)
        except InputError as error:
            raise InputError(f"{folder} cannot resume: {error}. Choose another folder.") from error
    elif not finished:
        raise InputError(
            f"{folder} has no checkpoint: only a run that was trained with --out (out=) resumes."
        )
    if finished:
        earlier = dataclasses.replace(earlier, policy=resuming.with_features(earlier.policy, features))
        if (now := loop.scored_again(earlier)) is earlier or checkpoint is None:
            return now
    kept = loop.selection.shortlist
    kept[:] = [each._replace(policy=resuming.with_features(each.policy, features)) for each in kept]
    return None
