"""`sweep`: many runs of `train`, compared."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from qrover.api import resuming
from qrover.api.problem import name_of, resolve
from qrover.core.errors import InputError
from qrover.core.progress import Callback, progress_reporter
from qrover.core.serialization import jsonable
from qrover.envs.cluster import place_for
from qrover.envs.parcel import PickledProblem
from qrover.envs.simulator import Simulator
from qrover.storage.record import Invocation, SweepInfo
from qrover.tuning.campaign import Campaign, Executor
from qrover.tuning.comparison import Comparison
from qrover.tuning.design import CHOOSING, Design, tidied
from qrover.tuning.job import Task, train_seeds
from qrover.tuning.pool import Pool
from qrover.tuning.settings import Running
from qrover.tuning.shelf import Shelf


def sweep(
    problem: Any,
    *,
    seeds: int | Iterable[int] | None = None,
    method: str | Iterable[str] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    search: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Comparison:
    """Train each method and configuration on the same seeds, rank them, and score the winner on fresh seeds.

    `seeds` is a count (5 by default) or a list. `grid` maps settings of `train` to the values to cross.
    `search` maps them to `(low, high)` or a list of choices, for Optuna to pick `trials` from. Other
    keywords are those of `train`, and the flags of `qrover sweep --help`, with underscores.

    Each run equals `train` with its seed, wherever it runs: in `workers` local processes (one for each
    core by default), or on the Ray cluster at `ray`. A failed run is recorded, and the rest go on. With
    `out`, each run has a folder there, and `resume=True` does only the runs that are missing.

    With `steps`, dqn's seeds on a JAX simulator share one program: they learn as in `train`, but have trials
    at fixed steps and no checkpoint.
    """
    running = Running(workers=workers, ray=ray)
    if ray is not None and workers == 0:
        raise InputError("With workers=0 the runs stay in this process, so leave out that or ray.")
    keywords = tidied({"seeds": seeds, "method": method, "grid": grid, "search": search, **settings})
    with contextlib.ExitStack() as stack:
        folder, earlier = resuming.claim(stack, "sweep", out, resume, overwrite)
        keywords = resuming.continued(earlier, keywords, CHOOSING) if earlier else keywords
        mark = earlier.sweep.id if earlier and earlier.sweep else uuid.uuid4().hex
        task, design = _open(problem, keywords, mark, saving=folder is not None)
        blank = _blank(design, keywords, task)
        if earlier:
            resuming.check_problem(earlier, blank.problem)
        shelf = Shelf(folder, mark, resume, overwrite)
        campaign, execute = Campaign(design, shelf, blank, folder), _executor(stack, task, running)
        if folder and not earlier:
            folder.discard_draft()
            folder.draft.write(blank.to_record(), report=False)
        result = campaign.run(execute, stack.enter_context(progress_reporter(callback, progress)))
    if result.finished and not result.best and (failure := campaign.first_failure):
        raise failure._replace(message=f"Every run failed. The first: {failure.message}").error()
    return result


def _open(problem: Any, keywords: dict[str, Any], mark: str, saving: bool) -> tuple[Task, Design]:
    opened, env_kwargs = resolve(problem, keywords.get("env_kwargs"))
    with Simulator(opened, env_kwargs, vary=keywords.get("vary")) as simulator:
        design = Design(keywords, simulator)
    return Task(opened, dict(env_kwargs or {}), name_of(problem), mark, saving), design


def _blank(design: Design, keywords: dict[str, Any], task: Task) -> Comparison:
    simulator = design.simulator
    cost = simulator.sign < 0
    return Comparison(
        simulator.name,
        jsonable(keywords),
        [],
        None,
        None,
        [],
        False,
        cost,
        {},
        SweepInfo(id=task.sweep_id, measure=design.measure),
        Invocation(named=task.named),
    )


def _executor(stack: contextlib.ExitStack, task: Task, running: Running) -> Executor:
    if running.workers == 0:
        return lambda jobs, tick: ((job, list(train_seeds(task, job))) for job in jobs)
    parcel = PickledProblem.of(task.problem, task._replace(problem=None))
    place = stack.enter_context(place_for(running.ray, reserve=True))
    return stack.enter_context(Pool(place, running.workers or place.cores, parcel)).run
