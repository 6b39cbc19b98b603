"""Whatever the user brought as a simulator, behind one front."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from qrover.core.errors import InputError
from qrover.envs import declared
from qrover.envs.checks import check_env, why_no_env
from qrover.envs.deadline import Deadline
from qrover.envs.lanes import BatchedEnv, SerialEnvs, simulator_error
from qrover.envs.making import make
from qrover.envs.masks import Masking
from qrover.envs.parcel import PickledProblem
from qrover.envs.probing import differ_in_dynamics
from qrover.envs.settings import WorkerSettings
from qrover.envs.threshold import Threshold, threshold
from qrover.envs.variation import Variation, Varied, switch_for, usual_keywords
from qrover.envs.vector import VectorLanes, final_observations_kept, wrapped_inside
from qrover.envs.workers import Crew, WorkerLanes
from qrover.mdp.model import MDP

Env = gym.Env[Any, Any]

EPISODE_CAP = 10_000  # steps, for a simulator that declares no time limit


class Simulator(contextlib.AbstractContextManager["Simulator"]):
    """An id, an env, a function that makes one, a VectorEnv or an MDP.

    An env that the user made is never closed, and copied only for workers: otherwise training and
    evaluation take turns with it. With `watch`, it draws itself in a window, one episode at a time; None
    leaves that to its own render mode.
    """

    def __init__(
        self,
        problem: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        max_episode_steps: int | None = None,
        vary: Mapping[str, Any] | None = None,
        watch: bool | None = False,
    ) -> None:
        self.keywords = dict(env_kwargs or {})
        self.watched = bool(watch) or (watch is None and self.keywords.get("render_mode") == "human")
        self.id = problem if isinstance(problem, str) else None
        self.mdp = problem if isinstance(problem, MDP) else None
        self.sign = -1.0 if self.mdp and self.mdp.cost else 1.0  # from rewards to what the user reads
        self._problem, self._made = problem, isinstance(problem, gym.Env | VectorEnv)
        _check(problem, self.keywords)
        self._cleanup = contextlib.ExitStack()
        self._lanes: dict[str, BatchedEnv] = {}
        self._unused, self.deadline = True, Deadline()
        self._crew: Crew | None = None
        self.variation: Variation | None = None
        self.name = self.id or getattr(problem, "__name__", "the simulator")
        if watch and (self.id or _takes_render_mode(problem)):
            self.keywords["render_mode"] = "human"
        with contextlib.ExitStack() as unless_opened:
            unless_opened.push(self)
            self.env = problem if self._made else self._make()
            self._inspect(max_episode_steps)
            self._watch(watch)
            if vary:
                self._vary(vary)
            unless_opened.pop_all()

    def _inspect(self, asked_limit: int | None) -> None:
        with declared.copies(self.env) as inside:
            self.name = self.id or (self.mdp.name if self.mdp else declared.name(self.env, inside))
            self.observations = declared.space(self.env, "observation")
            self.actions = declared.space(self.env, "action")
            self.masking = Masking(self.observations, self.actions)
            check_env(self.name, self.env, inside)
            self.own_limit = declared.time_limit(self.env, inside)
            self.max_episode_steps = self._limit(asked_limit)
            limit = self.max_episode_steps if asked_limit or self.own_limit else None
            self.registered = threshold(self.env, inside, limit, by_id=bool(self.id))

    def _watch(self, watch: bool | None) -> None:
        self.watched = watch is not False and self.env.render_mode == "human"
        modes = self.env.metadata.get("render_modes") or ["human"] * self.watched
        if watch and not (self.watched and "human" in modes):
            can = "human" in modes and not self.id
            fix = 'Make it with render_mode="human".' if can else "Leave out --watch (watch=)."
            raise InputError(f"{self.name} draws no window, so it cannot be watched. {fix}")
        if not self.watched:
            self._cleanup.enter_context(declared.not_rendering(self.env))

    @property
    def threshold(self) -> float | None:
        """The registered one, if this is still the task that it was registered for."""
        return None if self.registered.change else self.registered.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def lanes(self, purpose: str, count: int) -> BatchedEnv:
        """`count` lanes kept for one purpose or, where copies cannot be made, the only ones there are."""
        if self._crew:
            if purpose not in self._lanes or self._lanes[purpose].count < count:
                self._lanes[purpose] = WorkerLanes(self.name, self.masking, count, self._crew, purpose)
            return self._lanes[purpose]
        many = not self.watched and self._copyable
        key = purpose if many else ""
        if key not in self._lanes or (many and self._lanes[key].count < count):
            self._lanes[key] = self._open(self._lanes.get(key), count if many else 1)
        return self._lanes[key]

    @property
    def workers(self) -> int:
        return self._crew.size if self._crew else 0

    @property
    def parallel(self) -> int:
        """How many lanes step in the time of one."""
        return self.env.num_envs if isinstance(self.env, VectorEnv) else self.workers or 1

    def hire(self, working: WorkerSettings) -> None:
        """From now on, open lanes in worker processes, if any are asked for."""
        if not working.workers or self.watched:
            return
        if isinstance(self.env, VectorEnv) or not (self._made or self._copyable):
            raise InputError(f"With workers, give a function that makes one new environment of {self.name}.")
        reopen = functools.partial(_reopen, self.keywords, self.max_episode_steps, self.variation)
        self._crew = self._cleanup.enter_context(
            Crew(PickledProblem.of(self._problem, reopen, self.name), working)
        )

    @property
    def compiled(self) -> bool:
        """Whether it is written in JAX, with nothing around it that a compiled loop would miss."""
        simple = len(self.observations.leaves) == len(self.actions.leaves) == 1
        return simple and type(self.env).__module__ == "qrover.envs.compiled" and not self._crew

    def capped(self, lengths: Any, terminated: Any) -> Any:
        """Which episodes were cut at a length that the simulator did not ask for."""
        cap = self.max_episode_steps
        return (np.asarray(lengths) == cap) & ~np.asarray(terminated) & (cap != self.own_limit)

    def drawing_env(self) -> Env | None:
        """A new copy that renders to arrays, where one can be made. The caller closes it."""
        if self.id is None or "rgb_array" not in self.env.metadata.get("render_modes", ()):
            return None
        return make(self.id, self.keywords | {"render_mode": "rgb_array"})

    @functools.cached_property
    def _copyable(self) -> bool:
        if self._made or isinstance(self.env, VectorEnv):
            return False
        return bool(self.id or self.mdp) or self._make().unwrapped is not self.env.unwrapped

    def _limit(self, asked: int | None) -> int:
        """An id is made again with a longer limit than its own. Any other simulator's can only be cut."""
        if not (asked and self.own_limit):
            return asked or self.own_limit or self.env.metadata.get("episode_cap", EPISODE_CAP)
        if asked > self.own_limit and self.id and isinstance(self.env, gym.wrappers.TimeLimit):
            self.keywords["max_episode_steps"] = self.own_limit = asked
            self.env = self._make()
        return min(asked, self.own_limit)

    def _open(self, narrower: BatchedEnv | None, count: int) -> BatchedEnv:
        if isinstance(self.env, VectorEnv):
            self._cleanup.enter_context(final_observations_kept(self.env))
            return VectorLanes(self.name, self.masking, self.env)
        envs = list(narrower.envs) if isinstance(narrower, SerialEnvs) else []
        while len(envs) < count:
            env, self._unused = self.env if self._unused else self._make(), False
            if not self.watched:
                self._cleanup.enter_context(declared.not_rendering(env))
            limited = self.max_episode_steps == self.own_limit
            envs.append(env if limited else gym.wrappers.TimeLimit(env, self.max_episode_steps))
        return SerialEnvs(self.name, self.masking, envs)

    def _make(self) -> Any:
        env = self._build()
        env = Varied(env, self.variation, self._build) if self.variation else env
        self._cleanup.callback(env.close)
        return env

    def _build(self, **drawn: Any) -> Any:
        keywords = self.keywords | drawn
        if self.id:
            return make(self.id, {k: x for k, x in keywords.items() if k != "render_mode" or self.watched})
        try:
            env = self.mdp.to_env() if self.mdp else self._problem(**keywords)
        except Exception as error:
            raise simulator_error(self.name, error) from error
        if not isinstance(env, gym.Env | VectorEnv):
            why = f", which {why_no_env(env)}" if why_no_env(env) else ", not a Gymnasium environment."
            raise InputError(f"{self.name} returned a {type(env).__name__}{why}")
        return env

    def _vary(self, vary: Mapping[str, Any]) -> None:
        usual = usual_keywords(type(self.env.unwrapped), *[self._problem] * callable(self._problem))
        usual |= getattr(declared.spec(self.env), "kwargs", {}) | self.keywords
        variation, inner = Variation(vary, usual), self.env.unwrapped
        if self.mdp or (isinstance(inner, VectorEnv) and not isinstance(inner, SyncVectorEnv)):
            raise InputError(f"To vary {self.name}, give a function that makes one environment of it.")
        if variation.keywords and not self._copyable:
            raise InputError(f"To vary {variation.keywords[0]}, give an id or a function that takes it.")
        off = [
            name for name, value in usual.items() if value is False and name not in {**self.keywords, **vary}
        ]
        unseen = functools.partial(self._build, **{"render_mode": None} if self.watched and self.id else {})
        for name in variation.keywords:
            if switch := switch_for(name, variation.spreads[name], unseen, off):
                warnings.warn(f"{name} does nothing without {switch}=True, so that is set.", stacklevel=5)
                self.keywords[switch] = True
            ends = (unseen(**{name: variation.spreads[name].at(share)}) for share in (0, 1))
            if self.threshold is not None and not differ_in_dynamics(*ends):
                self.registered = Threshold(self.registered.value, f"the varied keyword {name}")
        self._adopt(variation)

    def _adopt(self, variation: Variation) -> None:
        self.variation = variation
        if isinstance(inner := self.env.unwrapped, SyncVectorEnv):
            self._cleanup.enter_context(wrapped_inside(inner, lambda env: Varied(env, variation, None)))
        else:
            self.env = self._make() if self._copyable else Varied(self.env, variation, None)


def _reopen(keywords: dict[str, Any], cap: int, variation: Variation | None, problem: Any) -> Simulator:
    """The same simulator in a worker, where each lane gets its own copy of an env that the user made."""
    if isinstance(problem, gym.Env):
        problem = functools.partial(deepcopy, problem)
    simulator = Simulator(problem, keywords, cap)
    if variation:
        simulator._adopt(variation)
    return simulator


def _takes_render_mode(problem: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return "render_mode" in inspect.signature(problem).parameters
    return False


def _check(problem: Any, keywords: dict[str, Any]) -> None:
    if isinstance(problem, gym.Env | VectorEnv | MDP):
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
