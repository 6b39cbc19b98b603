"""To and from Gymnasium: a model as an environment, and the `P` table of an environment as a model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from qrover.core.arrays import Array
from qrover.core.errors import InputError
from qrover.core.labels import Label, short_repr
from qrover.core.serialization import jsonable
from qrover.mdp.assemble import MAX_STATES, RawModel
from qrover.mdp.description import Drawing, ModelSource
from qrover.mdp.dynamics import LabelledModel, start_or_uniform
from qrover.mdp.functions import StateExplorer

Model = TypeVar("Model", bound=LabelledModel)

# A table is not always the truth about `step`. In these, `step` draws from `P`, and `reset` from
# `initial_state_distrib`.
_TABLE_ENVS = (CliffWalkingEnv, FrozenLakeEnv, TaxiEnv)
_ADDED_BY_MAKE = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)
_RECORDING = (wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.RenderCollection)


class ModelEnv(gym.Env[int, int], Generic[Model]):
    """Observations and actions are positions in `mdp.states` and `mdp.actions`. A cost is a negative reward.

    `info["action_mask"]` flags the allowed actions. Any other is carried out as the state's first allowed
    one, so ignoring the mask gains nothing. A terminal state that is worth something takes one more step,
    with any action, to pay it: returns then equal the model's values at every discount. Without a start
    distribution, an episode starts in any state that is not terminal.
    """

    def __init__(self, mdp: Model, max_steps: int | None = None) -> None:
        if max_steps is not None and not (isinstance(max_steps, int | np.integer) and max_steps >= 1):
            raise InputError(f"max_steps must be a whole number of at least 1, not {max_steps!r}.")
        self.mdp, self.max_steps = mdp, max_steps
        self._dynamics, self._outcomes = mdp.dynamics, mdp.outcomes
        self.observation_space: Any = gym.spaces.Discrete(len(mdp.states))
        self.action_space: Any = gym.spaces.Discrete(max(len(mdp.actions), 1))
        acting = ~self._dynamics.is_terminal()
        self._ends_at_once = ~acting & (self._dynamics.terminal_value == 0)
        self._cumulative_start = np.cumsum(start_or_uniform(mdp))
        self._state: int | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """`options={"state": label}` starts there."""
        super().reset(seed=seed)
        if options and "state" in options:
            self._state = self.mdp.states.index(options["state"], "state")
        else:
            self._state = int(
                self._cumulative_start.searchsorted(
                    self.np_random.random() * self._cumulative_start[-1], "right"
                )
            )
        self._steps = 0
        return self._state, {"action_mask": self.action_masks()}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("call reset before step.")
        if not (hasattr(action, "__index__") and 0 <= action < self.action_space.n):
            raise InputError(f"an action is a position in {self.mdp.actions!r}, from 0, not {action!r}.")
        first, last = self._dynamics.state_start[self._state : self._state + 2].tolist()
        if first == last:
            reward, terminated = float(self._dynamics.terminal_value[self._state]), True
        else:
            row = first + int(self._dynamics.action[first:last].searchsorted(action))
            allowed = row < last and self._dynamics.action[row] == action
            self._state, reward, terminated = self._draw(row if allowed else first)
        self._steps += 1
        truncated = not terminated and self.max_steps is not None and bool(self._steps >= self.max_steps)
        return self._state, reward, terminated, truncated, {"action_mask": self.action_masks()}

    def action_masks(self) -> Array:
        first, last = self._dynamics.state_start[self._state or 0 :][:2].tolist()
        mask = np.full(self.action_space.n, first == last, np.int8)
        mask[self._dynamics.action[first:last]] = 1
        return mask

    def _draw(self, row: int) -> tuple[int, float, bool]:
        outcomes = self._outcomes
        k, end = outcomes.row_start[row : row + 2].tolist()
        if end - k > 1:
            k += int(
                outcomes.probability[k : end - 1].cumsum().searchsorted(self.np_random.random(), "right")
            )
        state = int(outcomes.next_state[k])
        reward = outcomes.reward[k] if len(outcomes.reward) else self._dynamics.reward[row]
        return (
            state,
            float(reward),
            bool(self._ends_at_once[state] or (len(outcomes.terminated) and outcomes.terminated[k])),
        )


def table_equals_step(env: object) -> bool:
    """Whether sampling `MDP.from_env(env)` is known to be the same as running `env`, time limits aside."""
    if not isinstance(env, gym.Env) or not isinstance(env.unwrapped, _TABLE_ENVS):
        return False
    return _outside_table(env, _ADDED_BY_MAKE) is None and not _overrides(env.unwrapped, "reset")


def _overrides(env: object, method: str) -> bool:
    """Whether a subclass, or the object itself, has its own version of a toy-text environment's method."""
    original = next((getattr(base, method) for base in _TABLE_ENVS if isinstance(env, base)), None)
    return original is not None and getattr(getattr(env, method), "__func__", None) is not original


def _outside_table(env: gym.Env[Any, Any], harmless: tuple[type, ...]) -> str | None:
    """What acts outside the table, if anything is known to."""
    while isinstance(env, gym.Wrapper):
        if type(env) not in harmless or {"step", "reset"} & vars(env).keys():
            return f"the wrapper {type(env).__name__}"
        env = env.env
    if getattr(env, "fickle_passenger", False):
        return "fickle_passenger"
    return f"the step of {type(env).__name__}" if _overrides(env, "step") else None


def check_table(env: object, trust_table: bool, options: Mapping[str, object]) -> gym.Env[Any, Any]:
    """The environment, if its table may be taken for its model."""
    if not isinstance(env, gym.Env) or options:
        raise InputError(f"from_env takes an environment, or an id with its options, not {short_repr(env)}.")
    if not isinstance(env.unwrapped, ModelEnv) and not hasattr(env.unwrapped, "P"):
        raise InputError(
            f"{name_of(env)} has no table P, so its model is not known. Use train to learn by trial."
        )
    if not trust_table and (cause := _outside_table(env, _ADDED_BY_MAKE + _RECORDING)):
        raise InputError(
            f"the table P of {name_of(env)} may be incomplete: {cause} may act outside it. "
            "Use train, or pass trust_table=True to take the table as it is."
        )
    return env


def name_of(env: gym.Env[Any, Any]) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def start_of(env: gym.Env[Any, Any]) -> object:
    core = env.unwrapped
    return None if _overrides(core, "reset") else getattr(core, "initial_state_distrib", None)


def drawing_of(env: gym.Env[Any, Any], raw: RawModel) -> Drawing:
    """The states are the cells of a map if the simulator has a `desc` or a `shape` with as many."""
    core, count = env.unwrapped, len(raw.states)
    letters = np.asarray(getattr(core, "desc", ()))
    shape = letters.shape if letters.size == count else getattr(core, "shape", None)
    if not (isinstance(shape, tuple) and len(shape) == 2 and shape[0] * shape[1] == count):
        return Drawing(numbered=isinstance(core, _TABLE_ENVS))
    sizes, steps = np.diff(raw.row_start), {"north": -shape[1], "east": 1, "south": shape[1], "west": -1}
    moved, action = raw.next_state - raw.state.repeat(sizes), raw.action.repeat(sizes)
    chances = np.array(
        [np.bincount(action, raw.probability * (moved == x), len(raw.actions)) for x in steps.values()]
    )
    # On ice an action is as likely to go to either side, so the way that it never goes tells its own.
    likeliest = (chances - np.roll(chances, 2, axis=0)).argmax(axis=0)
    ends = np.bincount(raw.next_state, raw.terminated, count) > 0
    signs = np.where(ends, letters.astype(str).ravel(), "").tolist() if letters.size == count else []
    directions = tuple(list(steps)[x] for x in likeliest)
    return Drawing(grid=(int(shape[0]), int(shape[1])), directions=directions, signs=tuple(signs))


def source_of(name: str, options: Mapping[str, object]) -> ModelSource:
    given = jsonable(dict(options))
    return ModelSource("env", name, given, given)


def make_env(name: str, options: Mapping[str, Any]) -> gym.Env[Any, Any]:
    try:
        return gym.make(name, **options)
    except (gym.error.Error, TypeError, KeyError, ImportError) as error:
        raise InputError(f"{name} cannot be made: {failure_reason(error)}") from error


def failure_reason(error: Exception) -> str:
    """Without the list of keywords that `gymnasium.make` appends."""
    return str(error).partition(" was raised from the environment creator")[0]


def _by_key(items: object) -> dict[Label, Any]:
    """In rising order where the keys are numbers, so that a position is an observation."""
    if not isinstance(items, Mapping):
        if not isinstance(items, Iterable):
            raise InputError("P[state][action] must list (probability, next_state, reward, terminated).")
        return dict(enumerate(items))
    if all(hasattr(key, "__index__") for key in items):
        return {int(key): items[key] for key in sorted(items)}
    return dict(items)


def read_model(env: gym.Env[Any, Any]) -> RawModel:
    """Termination belongs to the transition: a goal state keeps the rows that the table gives it."""
    name = name_of(env)
    table = {state: _by_key(row) for state, row in _by_key(env.unwrapped.get_wrapper_attr("P")).items()}
    explorer = StateExplorer(table.get, lambda state, action: table[state][action], MAX_STATES, cost=False)
    for action in _by_key({action: None for row in table.values() for action in row}):
        explorer.action_codes[action] = len(explorer.action_codes)
    raw = explorer.explore(table, terminal_value=None)
    assert raw.terminated is not None
    if (unlisted := (raw.next_state >= len(table)) & ~raw.terminated).any():
        outcome = int(unlisted.argmax())
        target = short_repr(raw.states[raw.next_state[outcome]])
        raise raw.refuse(raw.row_of(outcome), f"in {name}, {{}} leads to {target}, which P lacks.")
    return replace(raw, place=lambda outcomes: f"{name}: ")
