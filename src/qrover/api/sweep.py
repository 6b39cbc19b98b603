"""`sweep`: many runs of `train`, compared."""

import contextlib
import dataclasses
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping

from qrover.agents.methods import PREFERENCE_KEYWORDS
from qrover.api.problem import Problem, name_of, resolve
from qrover.api.results.base import result_files
from qrover.api.results.comparison import Comparison
from qrover.api.results.run import Run
from qrover.api.resuming import as_recorded, claim_folder, initial_source, with_features
from qrover.api.train import TrainingJob
from qrover.core.arrays import Arrays
from qrover.core.errors import InputError, Interrupted, StopTraining
from qrover.core.progress import Callback, Progress, check_callback, progress_reporter
from qrover.envs.simulator import Simulator
from qrover.envs.workers import PickledProblem
from qrover.storage.folder import RunFolder
from qrover.storage.record import Invocation, SweepInfo
from qrover.training.trainer import CHECKPOINT_SHARE
from qrover.tuning.configurations import MAY_CHANGE, SweepPlan, SweepWorkerSettings, normalised_keywords
from qrover.tuning.runner import Executor, RunReply, RunRequest, SweepRunner
from qrover.tuning.search import pruning_callback
from qrover.tuning.store import FinishedRun, RunStore
from qrover.workers.pool import WorkerPool
from qrover.workers.process import Failure

SECONDS_BETWEEN_SAVES = 10.0


def sweep(
    problem: Problem,
    *,
    seeds: int | Iterable[int] | None = None,
    method: str | Iterable[str] | None = None,
    grid: Mapping[str, Iterable[object]] | None = None,
    search: Mapping[str, object] | None = None,
    trials: int | None = None,
    seed: int | None = None,
    fresh_seeds: int | None = None,
    steps: int | Iterable[int] | None = None,
    discount: float | Iterable[float] | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    vary: Mapping[str, object] | None = None,
    features: Callable[..., object] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> Comparison:
    """Train each method and configuration on the same seeds, rank them, and score the winner on fresh seeds.

    `seeds` is a list, or a count (5 by default) that starts at `seed`. `grid` maps settings of `train`, such
    as its hyperparameters, to the values to cross; a list given to a setting itself joins the grid. `search`
    maps them to `(low, high)` or a list of choices, for Optuna to pick `trials` from. The other `settings`
    are those of `train`, and the flags of `qrover sweep --help`, with underscores.

    Each run equals `train` with its seed, wherever it runs: in `workers` local processes (one for each
    core by default), or on the Ray cluster at `ray`. A failed run is recorded, and the rest go on. With
    `out`, each run has a folder there, and `resume=True` does only the runs that are missing.

    With `steps`, dqn's seeds on a JAX simulator share one program: they learn as in `train`, but are
    evaluated at fixed steps and have no checkpoint.
    """
    check_callback(callback)
    worker_settings = SweepWorkerSettings(workers=workers, ray=ray)
    given: dict[str, object] = {"seeds": seeds, "method": method, "grid": grid, "search": search}
    given |= {"trials": trials, "seed": seed, "fresh_seeds": fresh_seeds, "steps": steps}
    given |= {"discount": discount, "env_kwargs": env_kwargs, "vary": vary, "features": features}
    for name in settings.keys() & {"preferences", *PREFERENCE_KEYWORDS}:
        raise InputError(f"A sweep ranks by the simulator's reward, so it takes no {name}. Use train.")
    keywords = normalised_keywords(given | settings)
    with contextlib.ExitStack() as stack:
        folder, saved = claim_folder(stack, "sweep", out, resume, overwrite)
        if saved:
            if "init" not in keywords and saved.record.settings.get("init", "").startswith("<"):
                raise InputError("The sweep has an init, which its folder does not hold. Give it again.")
            keywords = saved.continued(keywords, MAY_CHANGE)
        resolved, unused_kwargs = resolve(problem, keywords.get("env_kwargs"))
        with Simulator(resolved, unused_kwargs, vary=keywords.get("vary")) as simulator:
            recorded = {name: as_recorded(x) for name, x in keywords.items()}
            if (init := initial_source(keywords.get("init"), simulator, features)) is not None:
                keywords["init"] = init  # a worker may be on a machine that lacks its folder
            if resolved is not problem and "eval_env_kwargs" in keywords and "eval_env" not in keywords:
                changed = {**keywords.get("env_kwargs", {}), **keywords["eval_env_kwargs"]}
                keywords["eval_env"], keywords["eval_env_kwargs"] = resolve(problem, changed)
            plan = SweepPlan(keywords, simulator, init)
        if saved:
            saved.check_problem(simulator.name)
        sweep_id = saved.record.sweep.id if saved and saved.record.sweep else uuid.uuid4().hex
        empty = Comparison(
            problem=simulator.name,
            settings=recorded,
            cost=simulator.cost,
            info=SweepInfo(id=sweep_id, measure=plan.measure),
            invocation=Invocation(named=name_of(problem)),
        )
        runner = SweepRunner(plan, RunStore(folder, sweep_id, resume=resume, overwrite=overwrite))
        make_trainer = functools.partial(
            RunTrainer, env_kwargs=dict(unused_kwargs or {}), sweep=empty, as_files=folder is not None
        )
        execute = _executor(stack, resolved, make_trainer, worker_settings)
        if folder and not saved:
            folder.discard_draft()
            folder.draft.put(result_files(empty, report=False))
        notify = stack.enter_context(progress_reporter(callback, progress))
        result = SweepJob(runner, empty, folder).run(execute, notify)
    if result.finished and not result.best and (failure := runner.first_failure):
        raise failure._replace(message=f"Every run failed. The first: {failure.message}").error()
    return result


class SweepJob:
    """A sweep that is ready to run. `empty` is its result before any run."""

    def __init__(self, runner: SweepRunner, empty: Comparison, folder: RunFolder | None) -> None:
        self.runner, self.empty, self.folder = runner, empty, folder
        self._save_due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def run(self, execute: Executor, notify: Callback) -> Comparison:
        """Whatever cuts the sweep short, the comparison so far is saved first."""
        try:
            self.runner.run(execute, functools.partial(self._on_progress, notify))
        except StopTraining:
            return self._saved(self._so_far())
        except KeyboardInterrupt:
            partial = self._saved(self._so_far())
            place = f", and saved in {self.folder.draft.path}" if self.folder else ""
            message = f"Stopped with {self.runner.finished:,} of the runs finished{place}."
            raise Interrupted(message, partial) from None
        except Exception:
            with contextlib.suppress(Exception):  # the first failure is the one to report
                self._saved(self._so_far())
            raise
        return self._saved(self._final())

    def _on_progress(self, notify: Callback, event: Progress) -> None:
        if self.folder and (started := time.monotonic()) >= self._save_due:
            self._saved(self._so_far())
            wait = max(SECONDS_BETWEEN_SAVES, (time.monotonic() - started) / CHECKPOINT_SHARE)
            self._save_due = time.monotonic() + wait
        notify(event)

    def _so_far(self) -> Comparison:
        results = self.runner.results
        ranked = results.ranked()
        return dataclasses.replace(
            self.empty,
            ranking=[results.summary(each) for each in ranked],
            rows=results.rows(),
            curves=results.learning_curves(ranked),
            kept=self.runner.store.in_memory,
        )

    def _final(self) -> Comparison:
        policy = self.runner.best_policy()
        if policy is not None:
            policy = with_features(policy, self.runner.plan.fixed.get("features"))
        return dataclasses.replace(
            self._so_far(), finished=True, score=self.runner.final_score(), policy=policy
        )

    def _saved(self, result: Comparison) -> Comparison:
        """Only a finished sweep with a winner takes the place of an earlier one."""
        if self.folder and result.finished and result.best:
            self.runner.store.publish()
            self.folder.put(result_files(result))
        elif self.folder:
            self.folder.draft.put(result_files(result))
        return result


@dataclasses.dataclass(frozen=True)
class RunTrainer:
    """Trains a sweep's runs. It touches no disk, so the machines of a cluster need not share one."""

    problem: Problem  # a file or a built-in is already an MDP, so a worker needs no copy of the file
    _: dataclasses.KW_ONLY
    env_kwargs: Mapping[str, object]  # those that making the MDP has not used up
    sweep: Comparison  # before any run
    as_files: bool  # whether the sweep has a folder

    def train(self, request: RunRequest) -> RunReply:
        try:
            with contextlib.ExitStack() as stack:
                job = self._open(stack, request.configuration.keywords | {"seed": request.seeds[0]})
                if request.one_program:
                    return [self._finished(run, None) for run in job.run_seeds(request.seeds)]
                run = job.run(pruning_callback(request.thresholds, self.sweep.info.measure, self.sweep.cost))
                return [self._finished(run, job.trainer.state() if self.as_files else None)]
        except Exception as error:
            return Failure.of(error)

    def _open(self, stack: contextlib.ExitStack, keywords: Mapping[str, object]) -> TrainingJob:
        """The run records the problem and its keywords as the user gave them."""
        invocation = dataclasses.replace(self.sweep.invocation, given=tuple(sorted(keywords)))
        own = {"film": False, **keywords, "env_kwargs": self.env_kwargs}
        job = TrainingJob.open(stack, self.problem, own, invocation)
        job.trainer.learner.simulator.name = self.sweep.problem  # a worker may drop an id's `module:`
        settings = job.settings | {"env_kwargs": self.sweep.settings.get("env_kwargs", {})}
        return dataclasses.replace(job, settings=settings, sweep=self.sweep.info)

    def _finished(self, run: Run, checkpoint: Arrays | None) -> FinishedRun:
        if self.as_files:
            return result_files(run, checkpoint, video=True)
        return run.record_with_video() or run.to_record()


class SweepWorker:
    """What a worker holds. Each request gets a new copy of the problem, so no run sees what another left."""

    def __init__(self, problem: PickledProblem[RunTrainer]) -> None:
        self.problem = problem

    def train(self, request: RunRequest) -> RunReply:
        return self.problem.build().train(request)


def _executor(
    stack: contextlib.ExitStack,
    problem: Problem,
    make_trainer: Callable[[Problem], RunTrainer],
    settings: SweepWorkerSettings,
) -> Executor:
    if settings.workers == 0:
        trainer = make_trainer(problem)
        return lambda requests, while_waiting: ((each, trainer.train(each)) for each in requests)
    pickled = PickledProblem(problem, make_trainer)
    pool = WorkerPool(SweepWorker, (pickled,), size=settings.workers, ray=settings.ray, reserve_cores=True)
    return functools.partial(stack.enter_context(pool).map_unordered, SweepWorker.train)
