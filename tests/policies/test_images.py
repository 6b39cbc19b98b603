import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from qrover.policies.network import Image, convolve
from qrover.policies.spaces import Box


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_convolution_matches_a_plain_loop(size, stride):
    rng = np.random.default_rng(0)
    frames, kernel = rng.normal(size=(2, 17, 13, 3)), rng.normal(size=(size, size, 3, 5))
    expected = [
        [np.tensordot(frames[:, y : y + size, x : x + size], kernel, 3) for x in range(0, 14 - size, stride)]
        for y in range(0, 18 - size, stride)
    ]
    np.testing.assert_allclose(convolve(frames, kernel, stride, np), np.transpose(expected, (2, 0, 1, 3)))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((10, 10, 4), (1, 10, 10, 4)),
        ((210, 160, 3), (1, 210, 160, 3)),
        ((4, 84, 84), (4, 84, 84, 1)),
        ((3, 40, 60), (3, 40, 60, 1)),
        ((84, 84), (1, 84, 84, 1)),
        ((4, 96, 96, 3), (4, 96, 96, 3)),
        ((128,), None),
        ((3, 3, 2), None),
    ],
)
def test_an_images_layout_is_read_from_its_shape(shape, layout):
    image = Image.of(Box(shape, (0,), (255,), "uint8"))
    assert (image and image.shape) == layout


class Dot(gym.Env):
    """Pays for naming the half of the picture that holds a dot."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8, 1), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, column = self.np_random.integers(8, size=2)
        self.picture = np.zeros((8, 8, 1), np.uint8)
        self.picture[self.row, column] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.row // 4), True, False, {}


def test_pixels_are_learned_by_convolution_from_bytes(tmp_path):
    kinds = set()

    def note(event):
        if event.current:
            kinds.add(event.current.replay.columns["observation"].dtype.name)

    run = qr.train(Dot, steps=2_500, out=tmp_path, callback=note)
    assert (run.settings["preset"], kinds) == ("pixels", {"uint8"})
    assert run.policy.weights["kernel0"].shape == (3, 3, 1, 16)
    assert qr.evaluate(qr.load(tmp_path).policy, Dot).mean == 1
