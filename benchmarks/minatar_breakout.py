"""Registers MinAtar's Breakout, and gives SB3 the network that qrover builds for it."""

import gymnasium as gym

gym.register(
    "Breakout-v0", "minatar.gym:BaseEnv", kwargs={"game": "breakout", "use_minimal_action_set": True}
)


def sb3_network():
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, features_dim=16 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(space.shape[-1], 16, 3), nn.ReLU(), nn.Flatten())

        def forward(self, frames):
            return self.layers(frames.permute(0, 3, 1, 2))

    return Convolution
