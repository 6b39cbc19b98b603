"""What a worker does: train some seeds of one configuration. It touches no disk, and hands back the files."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qrover.agents.methods import choose_method
from qrover.api.train import split_settings, start
from qrover.core.errors import StopTraining
from qrover.core.progress import Callback, Progress
from qrover.core.serialization import jsonable
from qrover.envs.parcel import PickledProblem
from qrover.envs.processes import Failure
from qrover.envs.settings import WorkerSettings
from qrover.envs.simulator import Simulator
from qrover.storage.folder import files_of
from qrover.storage.record import Record
from qrover.training.trainer import Trainer
from qrover.tuning.design import Configuration

# At so many steps, the score (a cost negated) that a run must have reached to go on.
Hurdles = Sequence[tuple[float, float]]


class Job(NamedTuple):
    configuration: Configuration
    seeds: Sequence[int]
    hurdles: Hurdles = ()
    together: bool = False  # all the seeds in one compiled program
    measure: str = "score"  # the figure that the hurdles are of


class Task(NamedTuple):
    """What all of a sweep's jobs share."""

    problem: Any  # a file or built-in is already an MDP, so a worker needs no copy of the file
    env_kwargs: dict[str, Any]  # those that opening it has not used up
    named: str | None
    sweep_id: str
    saving: bool


# A run as its folder's files or, if the sweep has no folder, as a record.
Reply = dict[str, bytes] | Record | Failure


def seeds_a_job(simulator: Simulator, configuration: Configuration) -> int:
    """How many seeds `train_seeds` should be given at once. One at a time keeps every core busy."""
    keywords = configuration.keywords
    method = choose_method(keywords.get("method"), simulator, set(split_settings(keywords, "sweep")[1]))
    if not (
        simulator.compiled and method == "dqn" and keywords.get("steps") and "time_limit" not in keywords
    ):
        return 1
    from qrover.agents.deep.jax_learner import seeds_a_program

    return seeds_a_program()


def train_seeds(task: Task, job: Job) -> Iterator[Reply]:
    """A reply for each seed, in order. A failure spoils only its own, or the seeds that share its program."""
    if job.together:
        try:
            yield from _train_together(task, job)
        except Exception as error:
            yield from [Failure.of(error)] * len(job.seeds)
        return
    for seed in job.seeds:
        try:
            yield _train(task, job, seed)
        except Exception as error:
            yield Failure.of(error)


class SweepWorker:
    """What a worker holds. Each job opens the problem afresh, so no run sees what another left in it."""

    def __init__(self, parcel: PickledProblem) -> None:
        self.parcel = parcel

    def ready(self) -> None:
        pass

    def train(self, job: Job) -> list[Reply]:
        problem, task = self.parcel.open()
        return list(train_seeds(task._replace(problem=problem), job))


@contextlib.contextmanager
def _loop(task: Task, keywords: dict[str, Any]) -> Iterator[Trainer]:
    own = {"film": False, **keywords, "env_kwargs": task.env_kwargs}
    with contextlib.ExitStack() as stack:
        loop = start(stack, task.problem, own, None, WorkerSettings())
        loop.recorded["env_kwargs"] = jsonable(keywords.get("env_kwargs", {}))
        loop.origin = {"named": task.named, "sweep": task.sweep_id, "given": sorted(keywords)}
        yield loop


def _train(task: Task, job: Job, seed: int) -> Reply:
    with _loop(task, job.configuration.keywords | {"seed": seed}) as loop:
        run = loop.run(_pruner(job.hurdles, job.measure, loop.learner.sign))
        record = run.illustrated() or run.to_record()
        return files_of(record, run.tables(), loop.state()) if task.saving else record


def _train_together(task: Task, job: Job) -> list[Reply]:
    from qrover.agents.deep.together import train_together

    with _loop(task, job.configuration.keywords | {"seed": job.seeds[0]}) as loop:
        records = [run.to_record() for run in train_together(loop, job.seeds)]
    return [files_of(record, {}, None) if task.saving else record for record in records]


def _pruner(hurdles: Hurdles, measure: str, sign: float) -> Callback:
    ahead, best = list(hurdles), -math.inf

    def watch(event: Progress) -> None:
        nonlocal best
        if (score := event.figures.get(measure)) is not None:
            best = max(best, sign * score)
        while ahead and event.task == "training" and event.done >= ahead[0][0]:
            _, hurdle = ahead.pop(0)
            if -math.inf < best < hurdle:
                raise StopTraining

    return watch
