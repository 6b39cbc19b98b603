"""Whatever the user brought as a simulator, opened and checked once."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from numpy.typing import ArrayLike

from qrover.core.arrays import Flags
from qrover.core.errors import InputError
from qrover.envs.checks import check_env, differ_in_dynamics, make_env, why_no_env
from qrover.envs.inspection import (
    Env,
    inner_envs,
    name_of_env,
    not_rendering,
    space_of,
    spec_of,
    time_limit_of,
)
from qrover.envs.masks import Masking
from qrover.envs.randomisation import Randomisation, RandomisedEnv, default_keywords, switch_for
from qrover.envs.reward_threshold import Threshold, reward_threshold
from qrover.envs.rollout import Deadline, Rollout
from qrover.envs.settings import EPISODE_CAP, WorkerSettings
from qrover.envs.vector_env import (
    GymnasiumVectorEnv,
    SerialVectorEnv,
    VectorEnv,
    final_observations_kept,
    simulator_error,
    wrapped_inside,
)
from qrover.envs.workers import WorkerVectorEnv, env_worker_pool
from qrover.mdp.model import MDP
from qrover.workers.pool import WorkerPool


class Simulator(contextlib.AbstractContextManager["Simulator"]):
    """An id, an env, a function that makes one, a VectorEnv or an MDP.

    An env that the user made is never closed, and copied only for workers: otherwise training and
    evaluation take turns with it. With `watch`, it draws itself in a window, one episode at a time; None
    leaves that to its own render mode.
    """

    def __init__(
        self,
        problem: object,
        env_kwargs: Mapping[str, object] | None = None,
        max_episode_steps: int | None = None,
        vary: Mapping[str, object] | None = None,
        watch: bool | None = False,
    ) -> None:
        self.keywords = dict(env_kwargs or {})
        self.watched = bool(watch) or (watch is None and self.keywords.get("render_mode") == "human")
        self.id = problem if isinstance(problem, str) else None
        self.mdp = problem if isinstance(problem, MDP) else None
        self.cost = bool(self.mdp and self.mdp.cost)
        self._problem: Any = problem
        self._made = isinstance(problem, gym.Env | gym.vector.VectorEnv)  # by the user
        _check_kind(problem, self.keywords)
        self._cleanup = contextlib.ExitStack()
        self._vector_envs: dict[str, VectorEnv] = {}
        self._unused = True  # whether `env` is still free to become a part of a vector env
        self.deadline = Deadline()
        self._workers: WorkerPool | None = None
        self.wrapper: Callable[[Env], Env] | None = None  # goes round each copy that is stepped
        self.randomisation: Randomisation | None = None
        self.name = self.id or getattr(problem, "__name__", "the simulator")
        if watch and (self.id or _takes_render_mode(problem)):
            self.keywords["render_mode"] = "human"
        with contextlib.ExitStack() as close_on_error:
            close_on_error.push(self)
            self.env: Any = problem if self._made else self._make()
            self._inspect(max_episode_steps)
            self._watch(watch)
            if vary:
                self._vary(vary)
            close_on_error.pop_all()

    def _inspect(self, asked_limit: int | None) -> None:
        with inner_envs(self.env) as inside:
            self.name = self.id or (self.mdp.name if self.mdp else name_of_env(self.env, inside))
            self.observations = space_of(self.env, "observation")
            self.encoding = self.observations  # what a network is given: see `choose_encoding`
            self.actions = space_of(self.env, "action")
            self.masking = Masking(self.observations, self.actions)
            check_env(self.name, self.env, inside)
            self.own_limit = time_limit_of(self.env, inside)
            self.max_episode_steps = self._episode_limit(asked_limit)
            limit = self.max_episode_steps if asked_limit or self.own_limit else None
            self.registered_threshold = reward_threshold(self.env, inside, limit, by_id=bool(self.id))

    def _watch(self, watch: bool | None) -> None:
        self.watched = watch is not False and self.env.render_mode == "human"
        modes = self.env.metadata.get("render_modes") or ["human"] * self.watched
        if watch and not (self.watched and "human" in modes):
            can = "human" in modes and not self.id
            fix = 'Make it with render_mode="human".' if can else "Leave out --watch (watch=)."
            raise InputError(f"{self.name} draws no window, so it cannot be watched. {fix}")
        if not self.watched:
            self._cleanup.enter_context(not_rendering(self.env))

    @property
    def threshold(self) -> float | None:
        """The registered one, if this is still the task that it was registered for."""
        return None if self.registered_threshold.change else self.registered_threshold.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def vector_env(self, purpose: str, count: int) -> VectorEnv:
        """`count` copies kept for one purpose or, where copies cannot be made, the only ones there are."""
        if self._workers:
            if purpose not in self._vector_envs or self._vector_envs[purpose].num_envs < count:
                self._vector_envs[purpose] = WorkerVectorEnv(
                    self.name, self.masking, count, self._workers, purpose
                )
            return self._vector_envs[purpose]
        many = not self.watched and self._copyable
        key = purpose if many else ""
        if key not in self._vector_envs or (many and self._vector_envs[key].num_envs < count):
            self._vector_envs[key] = self._new_vector_env(self._vector_envs.get(key), count if many else 1)
        return self._vector_envs[key]

    def training_rollout(
        self, count: int, on_episode: Callable[[int, bool], object] | None = None, autoreset: bool = True
    ) -> Rollout:
        """Of about `count` copies. Reset it before use, and again whenever it `needs_reset`."""
        envs = self.vector_env("training", count)
        return Rollout(envs, self.deadline, autoreset=autoreset, on_episode=on_episode)

    def evaluation_rollout(self, seed: int, count: int, discount: float = 1.0) -> Rollout:
        """With up to `count` episodes begun, each of which is played once."""
        envs, limit = self.vector_env("evaluation", count), self.max_episode_steps
        rollout = Rollout(envs, self.deadline, autoreset=False, max_length=limit, discount=discount)
        rollout.reset(seed, count)
        return rollout

    @property
    def workers(self) -> int:
        return self._workers.size if self._workers else 0

    @property
    def parallel(self) -> int:
        """How many copies step in the time of one."""
        return self.env.num_envs if isinstance(self.env, gym.vector.VectorEnv) else self.workers or 1

    def start_workers(self, settings: WorkerSettings) -> None:
        """From now on, step copies in worker processes, if any are asked for."""
        if not settings.workers or self.watched:
            return
        if isinstance(self.env, gym.vector.VectorEnv) or not (self._made or self._copyable):
            raise InputError(f"With workers, give a function that makes one new environment of {self.name}.")
        reopen = functools.partial(_reopen, self.keywords, self.max_episode_steps, self.randomisation)
        self._workers = self._cleanup.enter_context(
            env_worker_pool(self.name, self._problem, reopen, settings)
        )

    def wrap_copies(self, wrapper: Callable[[Env], Env], purpose: str) -> None:
        """Call this before any step. `purpose` names the keyword that needs it."""
        if self._workers or isinstance(self.env, gym.vector.VectorEnv):
            raise InputError(
                f"{purpose} takes no workers and no vector env. Give one environment, or its id."
            )
        self.wrapper = wrapper

    def drawing_copy(self) -> Env | None:
        """A new copy whose `render` gives pictures, if one can be made. The caller closes it."""
        if self.randomisation or "rgb_array" not in self.env.metadata.get("render_modes", ()):
            return None
        if self.id:
            return make_env(self.id, self.keywords | {"render_mode": "rgb_array"})
        if self._made:
            return deepcopy(self.env) if self.env.render_mode == "rgb_array" else None
        env = self._build(**{"render_mode": "rgb_array"} if _takes_render_mode(self._problem) else {})
        return env if env.render_mode == "rgb_array" else None

    @property
    def is_jax(self) -> bool:
        """Whether it is written in JAX, with nothing around it that a compiled loop would miss."""
        simple = len(self.observations.leaves) == len(self.actions.leaves) == 1
        unwrapped = self.env is self.env.unwrapped and hasattr(self.env, "jax_functions")
        return simple and unwrapped and not self._workers

    def capped(self, lengths: ArrayLike, terminated: ArrayLike) -> Flags:
        """Which episodes were cut at a length that the simulator did not ask for."""
        cap = self.max_episode_steps
        return (np.asarray(lengths) == cap) & ~np.asarray(terminated) & (cap != self.own_limit)

    @functools.cached_property
    def _copyable(self) -> bool:
        if self._made or isinstance(self.env, gym.vector.VectorEnv):
            return False
        return bool(self.id or self.mdp) or self._make().unwrapped is not self.env.unwrapped

    def _episode_limit(self, asked: int | None) -> int:
        """An id is made again with a longer limit than its own. Any other simulator's can only be cut."""
        if not (asked and self.own_limit):
            return asked or self.own_limit or self.env.metadata.get("episode_cap", EPISODE_CAP)
        if asked > self.own_limit and self.id and isinstance(self.env, gym.wrappers.TimeLimit):
            self.keywords["max_episode_steps"] = self.own_limit = asked
            self.env = self._make()
        return min(asked, self.own_limit)

    def _new_vector_env(self, narrower: VectorEnv | None, count: int) -> VectorEnv:
        if isinstance(self.env, gym.vector.VectorEnv):
            self._cleanup.enter_context(final_observations_kept(self.env))
            return GymnasiumVectorEnv(self.name, self.masking, self.env)
        envs = list(narrower.envs) if isinstance(narrower, SerialVectorEnv) else []
        while len(envs) < count:
            env, self._unused = self.env if self._unused else self._make(), False
            if not self.watched:
                self._cleanup.enter_context(not_rendering(env))
            limited = self.max_episode_steps == self.own_limit
            env = env if limited else gym.wrappers.TimeLimit(env, self.max_episode_steps)
            envs.append(self.wrapper(env) if self.wrapper else env)
        return SerialVectorEnv(self.name, self.masking, envs)

    def _make(self) -> Env:
        """A new copy, which is closed with the simulator."""
        env = self._build()
        env = RandomisedEnv(env, self.randomisation, self._build) if self.randomisation else env
        self._cleanup.callback(env.close)
        return env

    def _build(self, **drawn: object) -> Any:
        keywords = self.keywords | drawn
        if self.id:
            return make_env(
                self.id, {k: x for k, x in keywords.items() if k != "render_mode" or self.watched}
            )
        try:
            env = self.mdp.to_env() if self.mdp else self._problem(**keywords)
        except Exception as error:
            raise simulator_error(self.name, error) from error
        if not isinstance(env, gym.Env | gym.vector.VectorEnv):
            why = f", which {why_no_env(env)}" if why_no_env(env) else ", not a Gymnasium environment."
            raise InputError(f"{self.name} returned a {type(env).__name__}{why}")
        return env

    def _vary(self, vary: Mapping[str, object]) -> None:
        """Check that the keywords can be varied and have an effect, and then vary them."""
        defaults = default_keywords(type(self.env.unwrapped), *[self._problem] * callable(self._problem))
        defaults |= getattr(spec_of(self.env), "kwargs", {}) | self.keywords
        randomisation, inner = Randomisation(vary, defaults), self.env.unwrapped
        if self.mdp or (isinstance(inner, gym.vector.VectorEnv) and not isinstance(inner, SyncVectorEnv)):
            raise InputError(f"To vary {self.name}, give a function that makes one environment of it.")
        if randomisation.keywords and not self._copyable:
            raise InputError(f"To vary {randomisation.keywords[0]}, give an id or a function that takes it.")
        switches = [
            name
            for name, value in defaults.items()
            if value is False and name not in {**self.keywords, **vary}
        ]
        build = functools.partial(self._build, **{"render_mode": None} if self.watched and self.id else {})
        for name in randomisation.keywords:
            if switch := switch_for(name, randomisation.ranges[name], build, switches):
                warnings.warn(f"{name} does nothing without {switch}=True, so that is set.", stacklevel=5)
                self.keywords[switch] = True
            ends = (build(**{name: randomisation.ranges[name].at(end)}) for end in (0, 1))
            if self.threshold is not None and not differ_in_dynamics(*ends):
                self.registered_threshold = Threshold(
                    self.registered_threshold.value, f"the varied keyword {name}"
                )
        self._randomise(randomisation)

    def _randomise(self, randomisation: Randomisation) -> None:
        self.randomisation = randomisation
        if isinstance(inner := self.env.unwrapped, SyncVectorEnv):
            self._cleanup.enter_context(
                wrapped_inside(inner, lambda env: RandomisedEnv(env, randomisation, None))
            )
        else:
            self.env = self._make() if self._copyable else RandomisedEnv(self.env, randomisation, None)


def _reopen(
    keywords: dict[str, object], cap: int, randomisation: Randomisation | None, problem: object
) -> Simulator:
    """The same simulator in a worker, where each copy is a new one of an env that the user made."""
    if isinstance(problem, gym.Env):
        problem = functools.partial(deepcopy, problem)
    simulator = Simulator(problem, keywords, cap)
    if randomisation:
        simulator._randomise(randomisation)
    return simulator


def _takes_render_mode(problem: object) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return callable(problem) and "render_mode" in inspect.signature(problem).parameters
    return False


def _check_kind(problem: object, keywords: dict[str, object]) -> None:
    if isinstance(problem, gym.Env | gym.vector.VectorEnv | MDP):
        if keywords:
            raise InputError(
                "env_kwargs go with an id or a function, not with a simulator that is already made."
            )
    elif not (isinstance(problem, str) or callable(problem)):
        if why := why_no_env(problem):
            raise InputError(f"{type(getattr(problem, 'unwrapped', problem)).__name__} {why}")
        raise InputError(
            "A simulator is a Gymnasium id, an env, a function that makes one, a VectorEnv or an MDP, "
            f"not a {type(problem).__name__}."
        )
