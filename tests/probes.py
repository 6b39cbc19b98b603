"""Tiny simulators whose Q-values are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """`rule(state, action, rng)` gives (next state, reward, terminated). States are counted from 0."""

    def __init__(self, rule, states=1, actions=2, time_limit=None, mask=None, discrete=False):
        self.rule, self.time_limit, self.mask, self.discrete = rule, time_limit, mask, discrete
        self.observation_space = spaces.Discrete(states) if discrete else spaces.Box(0, 1, (states,))
        self.action_space = spaces.Discrete(actions)
        self.buffer = np.zeros(states, np.float32)  # reused, as real simulators do
        self.steps_taken = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self._observe(), self._info()

    def step(self, action):
        assert self.mask is None or self.mask(self.state)[action], "a forbidden action was taken"
        self.state, reward, terminated = self.rule(self.state, action, self.np_random)
        self.time += 1
        self.steps_taken += 1
        return self._observe(), reward, terminated, self.time == self.time_limit, self._info()

    def _observe(self):
        self.buffer[:] = np.arange(len(self.buffer)) == self.state
        return self.state if self.discrete else self.buffer

    def _info(self):
        return {} if self.mask is None else {"action_mask": np.array(self.mask(self.state), np.int8)}


def seen(state, states):
    return np.eye(states, dtype=np.float32)[state]


def self_loop(reward=1.0, time_limit=1):
    return Probe(lambda state, action, rng: (0, reward, False), time_limit=time_limit)


def one_choice(*rewards, noise=0.0, **options):
    def rule(state, action, rng):
        return 0, rewards[action] + noise * rng.normal(), True

    return Probe(rule, actions=len(rewards), **options)


def fork(**options):
    """Action 0 pays 1 and ends. Action 1 leads on to a choice between -4 and 4."""

    def rule(state, action, rng):
        return ((0, 1.0, True), (1, 0.0, False), (0, -4.0, True), (0, 4.0, True))[2 * state + action]

    return Probe(rule, states=2, **options)


def failing(after, fault):
    """A noisy choice whose reward comes from `fault()` once this copy has taken `after` steps."""

    def rule(state, action, rng):
        return 0, fault() if env.steps_taken >= after else action + rng.normal(), True

    env = Probe(rule)
    return env


gym.register("Fork-v0", fork, reward_threshold=3.5)
gym.register("Noisy-v0", lambda best=1.0: one_choice(0.0, best, noise=1.0))
