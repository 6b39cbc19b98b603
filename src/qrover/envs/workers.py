"""Simulators in worker processes: sending one there, and a vector env whose copies step at the same time."""

import contextlib
import dataclasses
import importlib
import pickle
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from qrover.core.arrays import Flags
from qrover.core.errors import InputError, SimulatorError
from qrover.core.seeds import derive_seed
from qrover.envs.masks import Masking
from qrover.envs.settings import WorkerSettings
from qrover.envs.vector_env import Step, VectorEnv
from qrover.policies.spaces import Action, Observation
from qrover.workers.pool import WorkerPool
from qrover.workers.process import Worker, WorkerDied

Built = TypeVar("Built")

MOST_DEATHS_IN_A_ROW = 6
_FIX = "Give a function that makes the simulator, such as lambda: MyEnv(...)."

# From one env: its step, unless it was only reset, and the observation and mask that it now shows.
EnvReply = tuple[Step | None, Observation, Flags | None]


class PickledObject(NamedTuple):
    """Two pickles of one object: one imports the user's modules, and the other carries their code."""

    by_name: bytes
    by_value: bytes | None

    @classmethod
    def of(cls, content: object, user_modules: Sequence[ModuleType]) -> "PickledObject":
        by_name, by_value = cloudpickle.dumps(content), None
        with contextlib.suppress(Exception), _pickling_by_value(user_modules):
            by_value = cloudpickle.dumps(content)
        return cls(by_name, None if by_value == by_name else by_value)

    def load(self) -> Any:
        try:
            return pickle.loads(self.by_name)
        except (ImportError, AttributeError):
            if self.by_value is None:
                raise
        return pickle.loads(self.by_value)


class PickledProblem(Generic[Built]):
    """A problem, and a function that builds something from it in another process or on another machine.

    A worker does not run the user's script or notebook, so the ids that it registered go along.
    """

    def __init__(self, problem: object, build: Callable[[object], Built]) -> None:
        if isinstance(problem, gym.Env) and isinstance(problem.unwrapped, EzPickle):
            raise InputError(f"A copy of this simulator would forget what was set since it was made. {_FIX}")
        user_modules = _user_modules()
        try:
            self._contents = PickledObject.of((problem, build), user_modules)
            self._registrations = dict(_registrations(problem, user_modules))
        except Exception as error:
            raise InputError(f"The simulator cannot be sent to a worker ({error}). {_FIX}") from error

    def build(self) -> Built:
        """From a new copy of the problem."""
        try:
            problem, build = self._contents.load()
        except ImportError as error:
            raise InputError(f"A worker cannot load the simulator: {error}. Install it there.") from error
        if isinstance(problem, str):
            problem = self._id_to_make(problem)
        for name in self._registrations.keys() - gym.registry.keys():
            with contextlib.suppress(Exception):  # if it is needed, `gym.make` names it as missing
                gym.registry.setdefault(name, self._registrations[name].load())
        return build(problem)

    def _id_to_make(self, given: str) -> str:
        """The module of `module:Env-v0` only registers the id, so a worker that lacks it can do without."""
        module, _, name = given.rpartition(":")
        if module not in ("", "gymnax"):  # gymnax's ids are not Gymnasium's, though they look the same
            try:
                importlib.import_module(module)
            except ImportError:
                return name if self._registrations else given
        return given


def _registrations(
    problem: object, user_modules: Sequence[ModuleType]
) -> Iterator[tuple[str, PickledObject]]:
    """An id needs its own. A function may call `gym.make` on any id, so it needs all but Gymnasium's."""
    unimportable = {"__main__", *(module.__name__ for module in user_modules)}
    for name, spec in gym.registry.items():
        entry = spec.entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
        if isinstance(problem, str):
            needed = problem.rpartition(":")[2] in (name, name.rpartition("-v")[0])
        else:
            needed = callable(problem) and not str(module).startswith("gymnasium.")
        if needed:
            with contextlib.suppress(Exception):
                if isinstance(entry, str) and module in unimportable:
                    spec = dataclasses.replace(spec, entry_point=pkgutil.resolve_name(entry))
                yield name, PickledObject.of(spec, user_modules)


def _user_modules() -> list[ModuleType]:
    """Those that are not installed: another machine lacks them, and so may another process."""
    standard = sysconfig.get_path("stdlib")
    files = {name: getattr(x, "__dict__", {}).get("__file__") or "" for name, x in list(sys.modules.items())}
    return [
        sys.modules[name]
        for name, file in files.items()
        if file.endswith(".py") and not file.startswith(standard) and "-packages" not in file
        if name.partition(".")[0] != "qrover" and sys.modules[name].__name__ == name
    ]


@contextlib.contextmanager
def _pickling_by_value(modules: Sequence[ModuleType]) -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in (module for module in modules if module.__name__ not in already):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class VectorEnvFactory(Protocol):
    """What a worker needs of a `Simulator`."""

    name: str

    def vector_env(self, purpose: str, count: int) -> VectorEnv: ...

    def __exit__(self, *exception: object) -> None: ...


class EnvWorker:
    """What a worker holds: a copy of the simulator for each of its envs, for training and for evaluation."""

    def __init__(self, problem: PickledProblem[VectorEnvFactory], name: str) -> None:
        self._simulator = problem.build()
        self._simulator.name = name
        self._envs: dict[tuple[str, int], VectorEnv] = {}  # each has one copy

    def reset(self, purpose: str, seeds: Mapping[int, int]) -> list[EnvReply]:
        replies: list[EnvReply] = []
        for index, seed in seeds.items():
            env = self._env(purpose, index)
            env.reset(seed)
            replies.append((None, env.observations[0], env.masks[0]))
        return replies

    def step(self, purpose: str, actions: Mapping[int, Action], autoreset: bool) -> list[EnvReply]:
        replies: list[EnvReply] = []
        for index, action in actions.items():
            env = self._env(purpose, index)
            (step,) = env.step([action], autoreset)
            replies.append((step, env.observations[0], env.masks[0]))
        return replies

    def close(self) -> None:
        self._simulator.__exit__()

    def _env(self, purpose: str, index: int) -> VectorEnv:
        if (purpose, index) not in self._envs:
            self._envs[purpose, index] = self._simulator.vector_env(f"{purpose} {index}", 1)
        return self._envs[purpose, index]


def env_worker_pool(
    name: str, problem: object, reopen: Callable[[object], VectorEnvFactory], settings: WorkerSettings
) -> WorkerPool:
    """Workers that each hold `reopen(problem)`. None starts if a known model is sampled instead."""
    arguments = PickledProblem(problem, reopen), name
    return WorkerPool(EnvWorker, arguments, size=settings.workers, ray=settings.ray, close=EnvWorker.close)


class WorkerVectorEnv(VectorEnv):
    """Env i lives in worker i modulo their number, and is seeded as it would be in this process.

    So the number of workers changes nothing but the time. When a worker dies, another takes its place, and
    its envs begin new episodes and are listed in `crashed`.
    """

    def __init__(self, name: str, masking: Masking, num_envs: int, pool: WorkerPool, purpose: str) -> None:
        super().__init__(name, masking, num_envs)
        self.pool, self.purpose = pool, purpose
        self._seeds: dict[int, int] = {}  # of the envs in use, at their last seeded start
        self._holders: dict[int, Worker] = {}  # the workers in which the episodes under way began
        self._deaths = [0] * pool.size  # of each worker, since it last made progress

    def _reset(self, seed: int, count: int) -> None:
        self._seeds, self._holders = {env: seed + env for env in range(count)}, {}
        self._start_episodes(self._seeds)

    def _step(self, actions: Sequence[Action], autoreset: bool) -> list[Step | None]:
        lost = self._lost_envs()  # their worker died while it served another purpose
        moving = {env: action for env, action in enumerate(actions) if action is not None and env not in lost}
        steps = self._call(EnvWorker.step, moving, autoreset)
        for env, step in steps.items():
            if autoreset or step.done:
                self._deaths[self._worker_of(env)] = 0
        self.crashed = self._lost_envs()
        self._start_episodes({env: self._seed_after_crash(env, training=autoreset) for env in self.crashed})
        return [steps.get(env) for env in range(len(actions))]

    def _worker_of(self, env: int) -> int:
        return env % self.pool.size

    def _start_episodes(self, seeds: Mapping[int, int]) -> None:
        while seeds:
            self._call(EnvWorker.reset, seeds)
            self._holders = dict(self.pool.workers)
            seeds = {env: seed for env, seed in seeds.items() if self._worker_of(env) not in self._holders}

    def _lost_envs(self) -> list[int]:
        workers = self.pool.workers
        dead = {number for number, holder in self._holders.items() if workers.get(number) is not holder}
        return [env for env in self._seeds if self._worker_of(env) in dead] if dead else []

    def _seed_after_crash(self, env: int, training: bool) -> int:
        """A scored episode is played again as it was, unless it seems to be what kills the worker."""
        if training or self._deaths[self._worker_of(env)] > 1:
            self._seeds[env] = derive_seed(self._seeds[env], "replaced")
        return self._seeds[env]

    def _call(
        self, method: Callable[..., list[EnvReply]], by_env: Mapping[int, object], *more: object
    ) -> dict[int, Step]:
        """Send each worker the seeds or actions of its envs, note what they show, and give their steps."""
        by_worker: dict[int, dict[int, object]] = {}
        for env, item in by_env.items():
            by_worker.setdefault(self._worker_of(env), {})[env] = item
        arguments = {worker: (self.purpose, items, *more) for worker, items in by_worker.items()}
        steps = {}
        for worker, replies in self.pool.call_each(method, arguments).items():
            if isinstance(replies, WorkerDied):
                self._record_death(worker, replies)
                continue
            for env, (step, observation, mask) in zip(by_worker[worker], replies, strict=True):
                self.observations[env], self.masks[env] = observation, mask
                if step is not None:
                    steps[env] = step
        return steps

    def _record_death(self, worker: int, death: WorkerDied) -> None:
        self._deaths[worker] += 1
        if self._deaths[worker] >= MOST_DEATHS_IN_A_ROW:
            raise SimulatorError(
                f"{self.name} failed {MOST_DEATHS_IN_A_ROW} times in a row: {death}. "
                "Run it without workers to see why."
            )
        warnings.warn(f"A copy of {self.name} was replaced, as {death}.", stacklevel=2)
