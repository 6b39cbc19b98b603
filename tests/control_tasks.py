"""Small simulators with continuous actions, actions of many parts, hidden state, goals and text."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Aim(gym.Env):
    """One step. The best action lies as far through its range as the observation, plus `shift`, does."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=-1.0, high=1.0, shift=0.0):
        self.action_space, self.shift = spaces.Box(low, high, (1,)), shift
        self.low, self.high = (low, high) if np.isfinite(high) else (-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.7, 0.7, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        miss = float(2 * (action[0] - self.low) / (self.high - self.low) - 1 - self.target[0] - self.shift)
        return self.target, -(miss**2), True, False, {"is_success": abs(miss) < 0.2, "miss": abs(miss)}


class FarGoal(gym.Env):
    """Every push costs a little, and a spring pulls back. Only a long push one way reaches the prize."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.zeros(1, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = 0.95 * self.place + 0.05 * action, self.time + 1
        won = bool(self.place[0] > 0.7)
        return self.place, 10.0 * won - 0.05 * float(action[0] ** 2), won, self.time == 100, {}


class Reach(gym.Env):
    """A point moves towards a goal by Gymnasium's goal convention, and pays 1 until it is there."""

    action_space = spaces.Box(-1, 1, (3,))
    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal", "observation"], spaces.Box(-1, 1, (3,)))
    )

    def __init__(self, batched=True):
        self.batched = batched

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1 if self.batched else None) > 0.12)

    def _observe(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal, "observation": self.place}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-0.5, 0.5, (2, 3)).astype(np.float32), 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + 0.1 * action, -1, 1).astype(np.float32), self.time + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self._observe(), reward, False, self.time == 20, {"is_success": np.float32(reward == 0)}


class Recall(gym.Env):
    """A cue of -1 or 1 is shown once. After `wait` steps of noise, the action must name it."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, wait=12, continuous=False):
        self.wait, self.action_space = wait, spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return np.array([self.cue, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        over, answer = self.time > self.wait, action[0] if np.ndim(action) else 2 * action - 1
        seen = np.array([self.np_random.uniform(-1, 1), self.time == self.wait], np.float32)
        return seen, float(over * answer * self.cue), over, False, {}


class Dials(gym.Env):
    """One step, which pays for each dial that is set to the number shown. `forbid` names a form of mask.

    With `mixed`, a lever must also be pulled to a half.
    """

    def __init__(self, sizes=(4,) * 12, forbid=None, mixed=False):
        self.sizes, self.forbid, self.mixed = np.array(sizes), forbid, mixed
        self.observation_space, dials = spaces.Box(0, 1, (1,)), spaces.MultiDiscrete(sizes)
        self.action_space = spaces.Dict(dials=dials, lever=spaces.Box(0, 2, (1,))) if mixed else dials

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(2))
        options = [np.arange(size) != (self.shown + 1) % size for size in self.sizes]
        masks = {
            "options": np.concatenate(options),
            "parts": {"dials": tuple(options)},
            "joint": None if self.forbid != "joint" else np.indices(self.sizes).sum(0).ravel() % 2 == 0,
        }
        return np.array([self.shown], np.float32), {"action_mask": masks[self.forbid]} if self.forbid else {}

    def step(self, action):
        assert self.action_space.contains(action)
        dials, lever = (action["dials"], action["lever"][0]) if self.mixed else (action, 0.5)
        allowed = (
            dials.sum() % 2 == 0 if self.forbid == "joint" else (dials != (self.shown + 1) % self.sizes).all()
        )
        assert allowed or not self.forbid, "a forbidden action was taken"
        reward = (dials == self.shown).mean() - abs(lever - 0.5)
        return np.zeros(1, np.float32), float(reward), True, False, {}


class Errand(gym.Env):
    """One step. A grid has a key (5) on one side and a ball (6) on the other. A text says which to fetch."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=7, texts=("fetch the key", "fetch the ball")):
        self.texts, grid = texts, spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.observation_space = spaces.Dict(image=grid, mission=spaces.Text(30))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key, self.asked = self.np_random.integers([2, len(self.texts)])
        image = np.ones(self.observation_space["image"].shape, np.uint8)
        image[3, -self.key, 0], image[3, self.key - 1, 0] = 5, 6
        self.seen = {"image": image, "mission": self.texts[self.asked]}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.key ^ self.asked), True, False, {}


gym.register("Aim-v0", Aim)
