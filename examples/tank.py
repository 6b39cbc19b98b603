"""When should a water tower's pump run? From a simulator of your own to an ONNX model.

    python examples/tank.py

It needs the `onnx` extra and `onnxruntime`. The command does the same, from this folder:

    qrover train tank:Tank-v0 --steps 20000 --out runs/tank
    qrover export runs/tank tank.onnx
"""

import gymnasium as gym
import numpy as np

import qrover as qr


class Tank(gym.Env):
    """Each hour, pump or not. Power is dear by day, and running dry is dearer."""

    observation_space = gym.spaces.Box(np.float32([0, 0]), np.float32([100, 23]))  # per cent full, hour
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.hour = self.np_random.uniform(20, 80), 0
        return np.float32([self.level, self.hour]), {}

    def step(self, pump):
        day = 7 <= self.hour < 22
        level = self.level + 12 * pump - self.np_random.uniform(0, 14 if day else 4)
        cost = pump * (3 if day else 1) + 20 * (level < 0)
        self.level, self.hour = min(max(level, 0), 100), (self.hour + 1) % 24
        return np.float32([self.level, self.hour]), -cost, False, False, {}


gym.register("Tank-v0", Tank, max_episode_steps=72)

if __name__ == "__main__":
    import onnxruntime

    run = qr.train("Tank-v0", steps=20_000, progress=True)
    float_switch = qr.evaluate(lambda seen: int(seen[0] < 50), "Tank-v0")
    print(run)
    print(f"Pumping whenever the tank is under half full scores {float_switch}")

    qr.export(run, "tank.onnx", overwrite=True)
    moments = np.float32([[60, 3], [60, 12], [5, 12]])
    (pumps,) = onnxruntime.InferenceSession("tank.onnx").run(["action"], {"observation": moments})
    for (level, hour), pump in zip(moments, pumps, strict=True):
        print(f"{level:3.0f}% full at {hour:02.0f}:00: {'pump' if pump else 'wait'}")
