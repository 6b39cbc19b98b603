"""`train`: from a simulator to a scored agent."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qrover.api.methods import METHODS, choose
from qrover.api.problem import resolve
from qrover.core.documents import jsonable
from qrover.core.errors import InputError, did_you_mean
from qrover.core.progress import Callback, watching
from qrover.envs.settings import Working, spelled
from qrover.envs.simulator import Simulator
from qrover.policy.base import Policy
from qrover.policy.linear import LinearPolicy
from qrover.runs.folder import RunFolder
from qrover.runs.format import CHECKPOINT
from qrover.runs.reading import checking, read_checkpoint, read_record
from qrover.training.loop import Loop
from qrover.training.run import Run
from qrover.training.settings import Stopping, Training
from qrover.training.tensorboard import logging_to

_MAPPINGS = ("env_kwargs", "vary")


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
    if resume and (out is None or overwrite):
        raise InputError("To resume, give the run's folder as --out (out=), and leave out --overwrite.")
    if resume and out is not None and not Path(out).expanduser().is_dir():
        raise InputError(f"There is no folder {out} to resume. Check its name, or leave out --resume.")
    keywords = {"method": method, "env_kwargs": dict(env_kwargs or {}), "vary": spelled(vary), **settings}
    keywords = {
        name: value
        for name, value in keywords.items()
        if value is not None and not (name in _MAPPINGS and not value)
    }
    with contextlib.ExitStack() as stack:
        folder = None if out is None else stack.enter_context(RunFolder.claim(out, overwrite or resume))
        earlier = _earlier_run(folder.path) if resume and folder and folder.holds_run else None
        typed = [*keywords, *(earlier.details.get("given", earlier.settings) if earlier else ())]
        if earlier:
            earlier, keywords = _given_features(earlier, features), _continued(earlier, keywords)
        loop = start(stack, problem, keywords, features, folder, Working(workers=workers, ray=ray))
        named = os.fspath(problem) if isinstance(problem, str | os.PathLike) else None
        loop.origin = {"named": named, "given": sorted({*typed, "seed", "features"})}
        if earlier and folder:
            if _is_done(earlier, loop):
                return earlier
            _resume(loop, earlier, folder.path)
            kept = loop.selection.shortlist
            kept[:] = [each._replace(policy=_able(each.policy, features)) for each in kept]
        if tensorboard is not None:
            callback = stack.enter_context(logging_to(tensorboard, callback))
        return loop.run(stack.enter_context(watching(callback, progress)))


def start(
    stack: contextlib.ExitStack,
    problem: Any,
    keywords: dict[str, Any],
    features: Any,
    folder: RunFolder | None,
    working: Working,
) -> Loop:
    """A loop that is ready to run. `stack` closes its simulator."""
    code = {} if features is None else {"features": features}
    method, env_kwargs, vary = (
        keywords.get("method"),
        keywords.get("env_kwargs", {}),
        keywords.get("vary", {}),
    )
    common, own = sort_settings(keywords, "train")
    simulator = Simulator(*resolve(problem, env_kwargs), common.max_episode_steps, common.varying(vary))
    stack.enter_context(simulator)
    method = choose(method, simulator, {*own, *code})
    settings = METHODS[method].settings_for(simulator, own, method)
    simulator.hire(working)
    if "envs" not in own and getattr(settings, "envs", simulator.workers) < simulator.workers:
        settings = METHODS[method].settings_for(simulator, own | {"envs": simulator.workers}, method)
    learner = METHODS[method].learner_class(simulator)(simulator, settings, common.seed, common.steps, **code)
    recorded = {
        "method": method,
        "env_kwargs": env_kwargs,
        "vary": vary,
        **common.as_dict(),
        **settings.as_dict(),
        **dict.fromkeys(code, "<function>"),  # only that there was a function: a folder never names code
    }
    return Loop(learner, common, jsonable(recorded), folder)


def sort_settings(keywords: Mapping[str, Any], owner: str) -> tuple[Training, dict[str, Any]]:
    """The settings that every method shares, checked, and those that are left for the method."""
    own = {name: x for name, x in keywords.items() if name not in ("method", "features", *_MAPPINGS)}
    common = Training.of({name: own.pop(name) for name in Training.names() if name in own}, owner)
    known = {name for each in METHODS.values() for name in each.settings.names()}
    for name in own.keys() - known:
        hint = did_you_mean(name, [*known, *Training.names()], 0) or "A simulator's own go in env_kwargs."
        raise InputError(f"{owner} has no setting {name!r}. {hint}")
    return common, own


def _earlier_run(folder: Path) -> Run:
    record = read_record(folder)
    if record.kind != "train":
        raise InputError(f"{folder} holds the result of {record.kind}, not of train. Choose another folder.")
    return Run.from_record(record)


def _given_features(earlier: Run, features: Any) -> Run:
    if earlier.settings.get("features") and features is None:
        raise InputError(
            "The run has a feature function, and code is never saved. Give it again as features=."
        )
    if features is not None and not earlier.settings.get("features"):
        raise InputError("The run has no feature function, so it cannot resume with one. Leave that out.")
    return dataclasses.replace(earlier, policy=_able(earlier.policy, features))


def _able(saved: Policy, features: Any) -> Policy:
    return saved.with_features(features) if features and isinstance(saved, LinearPolicy) else saved


def _continued(earlier: Run, keywords: dict[str, Any]) -> dict[str, Any]:
    """The earlier run's keywords. Only those that say when to stop may change."""
    for name in keywords.keys() - set(Stopping.names()):
        was, now = earlier.settings.get(name), jsonable(keywords[name])
        if was not in (now, [now]) and (name, now) != ("method", "auto"):
            raise InputError(f"The run has {name}={was!r}, so it cannot resume with {now!r}. Leave that out.")
    open_ended = {"steps": None} if {"max_steps", "target"} & keywords.keys() else {}
    return earlier.settings | open_ended | keywords | {"method": earlier.settings["method"]}


def _is_done(earlier: Run, loop: Loop) -> bool:
    if earlier.problem != (name := loop.learner.simulator.name):
        raise InputError(f"The run was trained on {earlier.problem}, not {name}. Choose another folder.")
    return earlier.stopped in ("target", "budget", "steps", "settled") and earlier.settings == loop.recorded


def _resume(loop: Loop, earlier: Run, folder: Path) -> None:
    checkpoint = read_checkpoint(folder)
    if checkpoint is None:
        raise InputError(
            f"{folder} has no checkpoint: only a run that was trained with --out (out=) resumes."
        )
    with checking(folder, CHECKPOINT):
        loop.resume(earlier, checkpoint)
