"""`train`: from a simulator to a scored agent."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.agents.custom import CustomLearner, CustomSettings, TrainableAgent
from qrover.agents.deep.network_learner import NetworkLearner, checked_schedule
from qrover.agents.methods import (
    METHODS,
    OPTIONS,
    PREFERENCE_KEYWORDS,
    PROBLEM_KEYWORDS,
    choose_method,
    make_learner,
    with_schedule,
)
from qrover.api.problem import Problem, name_of, resolve
from qrover.api.results.base import result_files
from qrover.api.results.run import Run
from qrover.api.resuming import CODE, SavedRun, as_recorded, claim_folder, initial_source, with_features
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, Interrupted, QroverError
from qrover.core.progress import Callback, check_callback, progress_reporter
from qrover.core.serialization import JsonObject, jsonable
from qrover.core.settings import Settings, unknown_setting
from qrover.envs.settings import WorkerSettings, ranges_as_text
from qrover.envs.simulator import Simulator
from qrover.feedback.comparisons import Clip
from qrover.mdp.description import Drawing
from qrover.policies.base import UnsavedPolicy
from qrover.storage.answers import AnswerFolder
from qrover.storage.folder import RunFolder, read_checkpoint, unused_folder
from qrover.storage.record import Invocation, SweepInfo, repeating_stop
from qrover.training.history import logging_to
from qrover.training.learner import Learner
from qrover.training.result import TrainingResult
from qrover.training.settings import StoppingSettings, TrainSettings
from qrover.training.trainer import Trainer
from qrover.training.video import video_recorder

if TYPE_CHECKING:
    from qrover.api.preferences import PreferenceSetup

_FINISHED = ("target", "budget", "steps", "settled")


def train(
    problem: Problem,
    *,
    method: str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    discount: float | None = None,
    target: float | None = None,
    time_limit: float | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    vary: Mapping[str, object] | None = None,
    features: Callable[..., object] | None = None,
    init: object = None,
    memory: bool = False,
    eval_env: Problem = None,
    eval_env_kwargs: Mapping[str, object] | None = None,
    select: str | None = None,
    preferences: Callable[[Clip, Clip], object] | str | None = None,
    comparisons: int | None = None,
    answers: object = None,
    agent: TrainableAgent | None = None,
    workers: int = 0,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> Run:
    """Train an agent, keep its best policy, and score that on fresh episodes.

    `problem` is a Gymnasium id (with `env_kwargs`), an env, a function that makes one, a VectorEnv or an
    MDP. Training stops once the mean return is shown to meet the `target`, at the method's budget, or after
    `time_limit` seconds; with `steps`, after exactly that many. The `seed` is 0 unless given. `discount` is
    the discount factor γ, which a model must be given. The other `settings` are the method's
    hyperparameters, such as `learning_rate`, which for a network may be a function of the steps so far;
    `qrover train --help` lists them.

    `vary` draws the simulator's keywords afresh for each episode, from `(low, high)` or a list of choices.
    `features`, a function of (state) or (state, action), is what the method learns from.
    `init` is what to start from: a result, a policy, a run folder, or a `Log` of demonstrations.
    `memory=True` gives a recurrent policy, for a simulator that hides a part of its state.
    `eval_env`, with `eval_env_kwargs`, is the simulator on which the policy is chosen and scored.
    `select` names a number or flag in `info` to choose by, such as "is_success"; `target` then applies to it.
    `preferences` learns the reward, and never looks at the simulator's. It is "browser", or a judge: a
    function of two clips that gives 0, 1 or None. The judge is asked for so many `comparisons`. `answers`
    is an earlier such run, or its folder, whose answers are used as well.
    `agent` is a `TrainableAgent` of your own, in place of a `method`.
    `workers` steps copies of a slow simulator in that many processes, here or on the Ray cluster at `ray`.
    With `out`, checkpoints and the result are saved there, and `resume=True` goes on from them.
    `tensorboard` names a folder for event files; for another tracker, `callback` finds each `Progress.row`.
    """
    called = time.monotonic()
    check_callback(callback)
    settings |= {
        "seed": seed,
        "steps": steps,
        "discount": discount,
        "target": target,
        "time_limit": time_limit,
    }
    settings |= {"method": None if method == "auto" else method, "features": features, "agent": agent}
    settings |= {"env_kwargs": env_kwargs or None, "vary": ranges_as_text(vary) or None}
    settings |= {"init": init, "memory": memory or None, "select": select}
    settings |= {"eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs or None}
    settings |= {"comparisons": comparisons, "answers": answers, "preferences": preferences}
    if callable(preferences) or (preferences is None and answers is not None):
        settings |= {"judge": preferences, "preferences": "judge" if preferences else "answers"}
    keywords = with_schedule({name: value for name, value in settings.items() if value is not None})
    with contextlib.ExitStack() as stack:
        if preferences == "browser" and out is None and not resume:  # a person's answers are always saved
            out = stack.enter_context(unused_folder(name_of(problem) or "preferences"))
        folder, saved = claim_folder(stack, "train", out, resume, overwrite)
        given, earlier = {*keywords, "seed"}, tuple[JsonObject, ...]()
        if saved:
            given |= {*(saved.record.invocation.given or saved.record.settings)}
            open_ended = {"steps": None} if {"max_steps", "target"} & keywords.keys() else {}
            open_ended |= {"stop_at": None, "keep_step": None}
            earlier = (*saved.record.invocation.earlier, repeating_stop(saved.record))
            keywords = saved.continued(open_ended | keywords, [*StoppingSettings.names(), "comparisons"])
        invocation = Invocation(given=tuple(sorted(given)), named=name_of(problem), earlier=earlier)
        pool = WorkerSettings(workers=workers, ray=ray)
        job = TrainingJob.open(
            stack,
            problem,
            keywords,
            invocation,
            pool,
            called,
            saved,
            AnswerFolder(folder.path, resume, overwrite) if folder else None,
        )
        if saved and folder and (finished := job.resume(saved, folder.path, features)):
            return finished
        if tensorboard is not None:
            callback = stack.enter_context(logging_to(tensorboard, callback))
        return job.run(stack.enter_context(progress_reporter(callback, progress)), folder)


def split_settings(keywords: Mapping[str, object], owner: str) -> tuple[TrainSettings, dict[str, object]]:
    """The settings that every method shares, checked, and those that are left for the method."""
    own = {
        name: x
        for name, x in keywords.items()
        if name not in ("method", *PROBLEM_KEYWORDS, *OPTIONS, *PREFERENCE_KEYWORDS, "agent")
    }
    common = TrainSettings.of({name: own.pop(name) for name in TrainSettings.names() if name in own}, owner)
    known = {name for each in METHODS.values() for name in each.settings.names()}
    for name in own.keys() - known:
        others = "method", "init", "preferences", "comparisons", "workers", "progress", "tensorboard"
        names = [*known, *TrainSettings.names(), *PROBLEM_KEYWORDS, *others]
        raise unknown_setting(name, names, owner, "A simulator's own go in env_kwargs.")
    return common, own


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """A trainer that is ready to run, with what its `Run` will say of where it came from."""

    trainer: Trainer
    settings: JsonObject  # every keyword of the run
    invocation: Invocation
    sweep: SweepInfo | None = None

    @classmethod
    def open(
        cls,
        stack: contextlib.ExitStack,
        problem: Problem,
        keywords: Mapping[str, Any],
        invocation: Invocation,
        workers: WorkerSettings | None = None,
        called: float | None = None,
        saved: SavedRun | None = None,
        answers: AnswerFolder | None = None,
    ) -> "TrainingJob":
        """`keywords` are those of `train`. `stack` closes the simulators. `saved` is a run to resume."""
        env_kwargs, vary = keywords.get("env_kwargs", {}), keywords.get("vary", {})
        common, own = split_settings(keywords, "train")
        simulator = Simulator(*resolve(problem, env_kwargs), common.max_episode_steps, common.varying(vary))
        stack.enter_context(simulator).start_workers(workers or WorkerSettings())
        held_out = _eval_simulator(stack, problem, keywords, simulator, workers or WorkerSettings())
        init = None if saved else initial_source(keywords.get("init"), simulator, keywords.get("features"))
        feedback = _preference_setup(simulator, keywords, common)
        init = feedback.without_rewards(init) if feedback else init
        like = saved.record.policy if saved else init
        method, settings, learner = _learner(simulator, keywords, common, own, like)
        if isinstance(learner, NetworkLearner):
            budget = common.steps or common.max_steps or learner.max_steps
            schedule = checked_schedule(keywords["schedule"], budget) if "schedule" in keywords else None
            if init is not None:
                simulator.deadline.at = time.monotonic() + (common.time_limit or math.inf) / 2
                with feedback.experience.recording([]) if feedback else contextlib.nullcontext():
                    learner.start_from(init, budget // 2)
            learner.schedule = schedule  # imitation takes no steps, and so has the usual rate
        if feedback:
            complete = functools.partial(with_features, features=keywords.get("features"))
            learner = feedback.wrap(learner, init, answers, stack, complete)
        # A learner's own way to play episodes may keep no `info`.
        learner.eval_simulator = held_out or (simulator if common.select else None)
        recorded = {
            "method": method,
            "env_kwargs": env_kwargs,
            "vary": vary,
            **common.as_dict(),
            **settings.as_dict(),
            **(feedback.settings.as_dict() if feedback else {}),
            **{
                name: as_recorded(keywords[name])
                for name in ("init", "eval_env", "eval_env_kwargs", "preferences", "answers")
                if name in keywords
            },
            **{name: CODE[name].placeholder for name in CODE if name in keywords},
        }
        invocation = dataclasses.replace(invocation, model=simulator.mdp.source if simulator.mdp else None)
        return cls(Trainer(learner, common, called), jsonable(recorded), invocation)

    def run(self, notify: Callback, folder: RunFolder | None = None) -> Run:
        """Train, score and save. Whatever cuts that short, the work so far is saved first."""
        trainer, run, saved = self.trainer, None, False
        checkpoint = functools.partial(self._checkpoint, folder)
        try:
            run = self._with_video(self._as_run(trainer.run(notify, checkpoint if folder else None)))
            if folder:
                with uninterrupted():
                    folder.put(result_files(run, trainer.state()))
                saved = True
                run.attach_video(folder)
        except KeyboardInterrupt:
            partial = run or checkpoint()
            place = f", and saved in {folder.draft.path}" if folder else ""
            raise Interrupted(f"Stopped after {partial.steps:,} steps{place}.", partial) from None
        except Exception:
            if folder and not saved and trainer.learner.steps > trainer.earlier_steps:
                with contextlib.suppress(QroverError):  # the first failure is the one to report
                    checkpoint()
            raise
        return run

    def run_seeds(self, seeds: Sequence[int]) -> list[Run]:
        """This run of DQN on a JAX simulator for each of many seeds, which all learn in one program."""
        from qrover.agents.deep.jax_learner import learn_together

        started = time.monotonic()
        learners = learn_together(self.trainer.learner, seeds, self.trainer.budget)
        seconds, runs = time.monotonic() - started, []
        for learner in learners:
            result = Trainer(learner, self.trainer.settings).run(lambda event: None)
            settings = self.settings | {"seed": learner.seed}
            runs.append(dataclasses.replace(self._as_run(result), settings=settings, seconds=seconds))
        return runs

    def resume(self, saved: SavedRun, folder: Path, features: Callable[..., object] | None) -> Run | None:
        """Bring the trainer to where the saved run stopped. Gives that run instead if nothing more is asked.

        A name does not show that a simulator is as it was, so a finished run has to repeat its score.
        """
        saved.check_problem(self.trainer.learner.simulator.name)
        earlier, checkpoint = Run.from_record(saved.record), read_checkpoint(folder)
        finished = earlier.stopped in _FINISHED and self.settings | earlier.settings == self.settings
        complete = functools.partial(with_features, features=features)
        if checkpoint is not None:
            try:
                self.trainer.restore(earlier, checkpoint, complete)
            except InputError as error:
                raise InputError(f"{folder} cannot resume: {error}. Choose another folder.") from error
        elif not finished:
            raise InputError(
                f"{folder} has no checkpoint: only a run that was trained with --out (out=) resumes."
            )
        if not finished or isinstance(earlier.policy, UnsavedPolicy):
            return None
        earlier = dataclasses.replace(earlier, policy=complete(earlier.policy))
        if (rescored := self.trainer.scored_again(earlier)) is None:
            return earlier
        return rescored if checkpoint is None else None

    def _checkpoint(self, folder: RunFolder | None) -> Run:
        run = self._as_run(self.trainer.unfinished())
        if folder:
            folder.draft.put(result_files(run, self.trainer.state(), report=False))
        return run

    def _as_run(self, result: TrainingResult) -> Run:
        simulator = self.trainer.learner.simulator
        return Run(
            **vars(result),
            problem=simulator.name,
            settings=self.settings,
            invocation=self.invocation,
            drawing=simulator.mdp.drawing if simulator.mdp else Drawing(numbered=simulator.id is not None),
            sweep=self.sweep,
        )

    def _with_video(self, run: Run) -> Run:
        trainer = self.trainer
        if not trainer.settings.film:
            return run
        recorder = video_recorder(
            trainer.scored_on, run.policy, trainer.settings.seed, trainer.episode_length
        )
        return dataclasses.replace(run, record_video=recorder)


def _preference_setup(
    simulator: Simulator, keywords: Mapping[str, Any], common: TrainSettings
) -> "PreferenceSetup | None":
    if "preferences" not in keywords:
        for name in keywords.keys() & PREFERENCE_KEYWORDS:
            raise InputError(f'{name} goes with preferences. Give a judge, or preferences="browser".')
        return None
    from qrover.api.preferences import PreferenceSetup

    return PreferenceSetup(simulator, keywords, common)


def _learner(
    simulator: Simulator,
    keywords: Mapping[str, Any],
    common: TrainSettings,
    own: Mapping[str, object],
    like: object,
) -> tuple[str, Settings, Learner]:
    """The name of the method, its settings, and its learner."""
    if "agent" in keywords:
        if keywords.keys() & OPTIONS or keywords.get("method", "custom") != "custom":
            raise InputError(
                "An agent of your own takes the place of method and features, and takes no init or "
                "learning_rate. Leave those out."
            )
        custom = CustomSettings.of(own, "train with an agent of your own")
        return "custom", custom, CustomLearner(simulator, keywords["agent"], custom, common.seed)
    name = choose_method(keywords.get("method"), simulator, {*own, *(keywords.keys() & OPTIONS)}, like)
    return name, *make_learner(name, simulator, keywords, own, common, like)


def _eval_simulator(
    stack: contextlib.ExitStack,
    problem: Problem,
    keywords: Mapping[str, Any],
    training: Simulator,
    workers: WorkerSettings,
) -> Simulator | None:
    """With `eval_env_kwargs` alone, it is the training problem with those keywords changed."""
    if "eval_env" not in keywords and "eval_env_kwargs" not in keywords:
        return None
    changed = keywords.get("eval_env_kwargs", {})
    if "eval_env" not in keywords and isinstance(changed, Mapping):
        changed = {**keywords.get("env_kwargs", {}), **changed}
    opened = resolve(keywords.get("eval_env", problem), changed)
    simulator = stack.enter_context(Simulator(*opened, keywords.get("max_episode_steps")))

    if simulator.env.unwrapped is training.env.unwrapped:
        if simulator.env is training.env:  # training and evaluation then take turns with it, as usual
            return None
        raise InputError("eval_env wraps the very env that training steps. Give it a copy of its own.")

    def shape(x: Simulator) -> tuple[object, ...]:
        labels = x.mdp and (x.mdp.states, x.mdp.actions)
        return x.observations.width, x.observations.choices, x.actions, x.cost, labels

    if shape(simulator) != shape(training):
        raise InputError(f"eval_env must have the observations and actions of {training.name}.")
    simulator.deadline = training.deadline
    simulator.start_workers(workers)
    return simulator
