"""Models from the `P` table of a Gymnasium environment, which is not always the truth about its `step`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.mdp.assemble import Draft
from qrover.mdp.description import ModelSource
from qrover.mdp.env import ModelEnv
from qrover.mdp.explore import Explorer

if TYPE_CHECKING:
    from qrover.mdp.model import MDP

# Their `step` draws from `P`, and their `reset` from `initial_state_distrib`.
_FAITHFUL = (CliffWalkingEnv, FrozenLakeEnv, TaxiEnv)
_ADDED_BY_MAKE = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)
_WATCHING = (wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.RenderCollection)


def table_equals_step(env: Any) -> bool:
    """Whether sampling `MDP.from_env(env)` is known to be the same as running `env`, time limits aside."""
    if not isinstance(env, gym.Env) or not isinstance(env.unwrapped, _FAITHFUL):
        return False
    return _outside_table(env, _ADDED_BY_MAKE) is None and not _replaced(env.unwrapped, "reset")


def _replaced(env: Any, method: str) -> bool:
    """Whether a subclass, or the object itself, has its own version of a faithful environment's method."""
    original = next((getattr(base, method) for base in _FAITHFUL if isinstance(env, base)), None)
    return original is not None and getattr(getattr(env, method), "__func__", None) is not original


def _outside_table(env: Any, harmless: tuple[type, ...]) -> str | None:
    """What acts outside the table, if anything is known to."""
    while isinstance(env, gym.Wrapper):
        if type(env) not in harmless or {"step", "reset"} & vars(env).keys():
            return f"the wrapper {type(env).__name__}"
        env = env.env
    if getattr(env, "fickle_passenger", False):
        return "fickle_passenger"
    return f"the step of {type(env).__name__}" if _replaced(env, "step") else None


def env_model(build: "type[MDP]", env: Any, trust_table: bool, options: Mapping[str, Any]) -> "MDP":
    if isinstance(env, str):
        with _made(env, options) as made:
            mdp = env_model(build, made, trust_table, {})
        given = {name: _as_json(x) for name, x in options.items()}
        mdp.name, mdp.source = env, ModelSource("env", env, given, given)
        return mdp
    if not isinstance(env, gym.Env) or options:
        raise InputError(f"from_env takes an environment, or an id with its options, not {short_repr(env)}.")
    core = env.unwrapped
    name = env.spec.id if env.spec else type(core).__name__
    if not isinstance(core, ModelEnv) and not hasattr(core, "P"):
        raise InputError(f"{name} has no table P, so its model is not known. Use train to learn by trial.")
    if not trust_table and (cause := _outside_table(env, _ADDED_BY_MAKE + _WATCHING)):
        raise InputError(
            f"the table P of {name} is not the whole truth: {cause} may act outside it. "
            "Use train, or pass trust_table=True to take the table as it is."
        )
    if isinstance(core, ModelEnv):
        return core.mdp
    table = {state: _by_key(row) for state, row in _by_key(core.P).items()}
    start = None if _replaced(core, "reset") else getattr(core, "initial_state_distrib", None)
    return build(_draft(table, name), start, name)


def _made(name: str, options: Mapping[str, Any]) -> gym.Env[Any, Any]:
    try:
        return gym.make(name, **options)
    except (gym.error.Error, TypeError, KeyError, ImportError) as error:
        raise InputError(f"{name} cannot be made: {str(error).split(' was raised from')[0]}") from error


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _by_key(items: Any) -> dict[Any, Any]:
    """In rising order where the keys are numbers, so that a position is an observation."""
    if not isinstance(items, Mapping):
        if not hasattr(items, "__iter__"):
            raise InputError("P[state][action] must list (probability, next_state, reward, terminated).")
        return dict(enumerate(items))
    if all(hasattr(key, "__index__") for key in items):
        return {int(key): items[key] for key in sorted(items)}
    return dict(items)


def _draft(table: dict[Any, dict[Any, Any]], name: str) -> Draft:
    """Termination belongs to the transition: a goal state keeps the rows that the table gives it."""
    explorer = Explorer(table.get, lambda state, action: table[state][action], 2**31 - 1, cost=False)
    for action in _by_key({action: None for row in table.values() for action in row}):
        explorer.action_codes[action] = len(explorer.action_codes)
    draft = explorer.draft(table, None)
    if (stray := (draft.next_state >= len(table)) & ~draft.terminated).any():  # type: ignore[operator]
        target = short_repr(draft.states[draft.next_state[stray.argmax()]])
        raise draft.refuse(
            draft.row_of(int(stray.argmax())), f"in {name}, {{}} leads to {target}, which P lacks."
        )
    return replace(draft, place=lambda outcomes: f"{name}: ")
