"""A tiny simulator written in JAX, whose Q-values are known."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from gymnasium import spaces


class Params(NamedTuple):
    pay: float = 1.0
    max_steps_in_episode: int = 3


class State(NamedTuple):
    time: Any
    left: Any


class Stay:
    """Staying pays 1 and goes on; leaving pays 3 and ends. As in gymnax 0.0.9, `done` includes the limit."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.ones(1), State(0, False)

    def step_env(self, key, state, action, params):
        state = State(state.time + 1, action == 1)
        return jnp.ones(1), state, params.pay * (1 + 2 * action), self.is_terminal(state, params), {}

    def is_terminal(self, state, params):
        return state.left | (state.time >= params.max_steps_in_episode)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)
