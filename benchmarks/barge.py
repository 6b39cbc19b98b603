"""A simulator that no default was tuned on."""

import gymnasium as gym
import numpy as np


class Barge(gym.Env):
    """Hold a barge at its mooring in a gusty current. It is seen by two gauges, or on a `coarse` grid."""

    def __init__(self, coarse=False, continuous=False):
        self.coarse = coarse
        self.action_space = gym.spaces.Box(0, 2, (1,)) if continuous else gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.MultiDiscrete([11, 11]) if coarse else gym.spaces.Box(-5, 5, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed = self.np_random.uniform(-3, 3), 0.0
        return self.seen(), {}

    def step(self, action):
        action = action[0] if isinstance(action, np.ndarray) and action.ndim else action
        self.speed = 0.8 * self.speed + 0.5 * (action - 1) + self.np_random.uniform(-0.2, 0.4)
        self.place = min(max(self.place + 0.3 * self.speed, -5), 5)
        return self.seen(), 1 - abs(self.place) / 5, bool(abs(self.place) == 5), False, {}

    def seen(self):
        if self.coarse:
            return np.array([round(self.place) + 5, round(self.speed) + 5])
        return np.array([self.place, self.speed], np.float32)


gym.register("Barge-v0", Barge, max_episode_steps=100)
gym.register("CoarseBarge-v0", Barge, max_episode_steps=100, kwargs={"coarse": True})
gym.register("ThrottleBarge-v0", Barge, max_episode_steps=100, kwargs={"continuous": True})
