"""Whatever the user brought as a simulator, behind one front."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from qrover.core.errors import InputError
from qrover.envs import declared
from qrover.envs.lanes import EnvLanes, Lanes, simulator_error
from qrover.envs.making import make
from qrover.envs.parcel import Parcel
from qrover.envs.settings import Working
from qrover.envs.variation import Variation, Varied, switch_for, usual_keywords
from qrover.envs.vector import VectorLanes, final_observations_kept, wrapped_inside
from qrover.envs.workers import Crew, WorkerLanes
from qrover.model.mdp import MDP

Env = gym.Env[Any, Any]

EPISODE_CAP = 10_000  # steps, for a simulator that declares no time limit


class Simulator(contextlib.AbstractContextManager["Simulator"]):
    """An id, an env, a function that makes one, a VectorEnv or an MDP.

    An env that the user made is never closed, and copied only for workers: otherwise training and
    evaluation take turns with it.
    """

    def __init__(
        self,
        problem: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        max_episode_steps: int | None = None,
        vary: Mapping[str, Any] | None = None,
    ) -> None:
        self.keywords = dict(env_kwargs or {})
        self.id = problem if isinstance(problem, str) else None
        self.mdp = problem if isinstance(problem, MDP) else None
        self.sign = -1.0 if self.mdp and self.mdp.cost else 1.0  # from rewards to what the user reads
        self._problem, self._made = problem, isinstance(problem, gym.Env | VectorEnv)
        _check(problem, self.keywords)
        self._cleanup = contextlib.ExitStack()
        self._lanes: dict[str, Lanes] = {}
        self._unused = True
        self._crew: Crew | None = None
        self.variation: Variation | None = None
        self.name = self.id or getattr(problem, "__name__", "the simulator")
        self.env = problem if self._made else self._make()
        self.name = self.id or (self.mdp.name if self.mdp else declared.name(self.env))
        self.observations = declared.space(self.env, "observation")
        self.actions = declared.space(self.env, "action")
        self.threshold, self.own_limit = declared.threshold(self.env), declared.time_limit(self.env)
        self.max_episode_steps = self._limit(max_episode_steps)
        self._cleanup.enter_context(declared.not_rendering(self.env))
        if vary:
            self._vary(vary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def lanes(self, purpose: str, count: int) -> Lanes:
        """`count` lanes kept for one purpose or, where copies cannot be made, the only ones there are."""
        if self._crew:
            if purpose not in self._lanes or self._lanes[purpose].count < count:
                self._lanes[purpose] = WorkerLanes(self.name, self.actions, count, self._crew, purpose)
            return self._lanes[purpose]
        key = purpose if self._copyable else ""
        if key not in self._lanes or (self._copyable and self._lanes[key].count < count):
            self._lanes[key] = self._open(self._lanes.get(key), count if self._copyable else 1)
        return self._lanes[key]

    @property
    def workers(self) -> int:
        return self._crew.size if self._crew else 0

    def hire(self, working: Working) -> None:
        """From now on, open lanes in worker processes, if any are asked for."""
        if not working.workers:
            return
        if isinstance(self.env, VectorEnv) or not (self._made or self._copyable):
            raise InputError(f"With workers, give a function that makes one new environment of {self.name}.")
        reopen = functools.partial(_reopen, self.keywords, self.max_episode_steps, self.variation)
        self._crew = self._cleanup.enter_context(Crew(Parcel.of(self._problem, reopen, self.name), working))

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

    def _open(self, narrower: Lanes | None, count: int) -> Lanes:
        if isinstance(self.env, VectorEnv):
            self._cleanup.enter_context(final_observations_kept(self.env))
            return VectorLanes(self.name, self.actions, self.env)
        envs = list(narrower.envs) if isinstance(narrower, EnvLanes) else []
        while len(envs) < count:
            env, self._unused = self.env if self._unused else self._make(), False
            self._cleanup.enter_context(declared.not_rendering(env))
            limited = self.max_episode_steps == self.own_limit
            envs.append(env if limited else gym.wrappers.TimeLimit(env, self.max_episode_steps))
        return EnvLanes(self.name, self.actions, envs)

    def _make(self) -> Any:
        env = self._build()
        env = Varied(env, self.variation, self._build) if self.variation else env
        self._cleanup.callback(env.close)
        return env

    def _build(self, **drawn: Any) -> Any:
        keywords = self.keywords | drawn
        if self.id:
            return make(self.id, {name: x for name, x in keywords.items() if name != "render_mode"})
        try:
            env = self.mdp.to_env() if self.mdp else self._problem(**keywords)
        except Exception as error:
            raise simulator_error(self.name, error) from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise InputError(f"{self.name} returned a {type(env).__name__}, not a Gymnasium environment.")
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
        for name in variation.keywords:
            if switch := switch_for(name, variation.spreads[name], self._build, off):
                warnings.warn(f"{name} does nothing without {switch}=True, so that is set.", stacklevel=5)
                self.keywords[switch] = True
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


def _check(problem: Any, keywords: dict[str, Any]) -> None:
    if isinstance(problem, gym.Env | VectorEnv | MDP):
        if keywords:
            raise InputError(
                "env_kwargs go with an id or a function, not with a simulator that is already made."
            )
    elif not (isinstance(problem, str) or callable(problem)):
        raise InputError(
            "A simulator is a Gymnasium id, an env, a function that makes one, a VectorEnv or an MDP, "
            f"not a {type(problem).__name__}."
        )
