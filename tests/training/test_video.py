import io
import os
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import qrover as qr


class Dot(gym.Env):
    """A dot that crosses the picture in 30 steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 30, (1,)), gym.spaces.Discrete(2)
    drawn = 0

    def __init__(self, render_mode=None, fault=None):
        self.render_mode, self.fault = render_mode, fault

    def reset(self, *, seed=None, options=None):
        self.x = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x += 1
        return np.float32([self.x]), 1.0, self.x == 30, False, {}

    def render(self):
        Dot.drawn += 1
        print("drawing")
        {"raise": lambda: 1 / 0, "crash": os.abort, "slow": lambda: time.sleep(0.1)}.get(self.fault, int)()
        return picture(self.x)


def picture(x):
    pixels = np.zeros((9, 31, 3), np.uint8)
    pixels[x % 9, x] = 255, x, 0
    return pixels


def train(problem="Dot-v0", **keywords):
    return qr.train(problem, method="linear_q", steps=100, episodes=2, **keywords)


gym.register("Dot-v0", Dot)


def test_the_patches_make_up_the_pictures_that_were_drawn(tmp_path, capsys):
    train(out=tmp_path)
    arrays, canvas = qr.load(tmp_path).arrays, Image.new("RGB", (31, 9))
    content = io.BytesIO(arrays["pictures/bytes"])
    for step, x, y, size in arrays["pictures/patches"].tolist():
        canvas.paste(Image.open(io.BytesIO(content.read(size))), (x, y))
        assert np.array_equal(canvas, picture(step))
    assert step == arrays["pictures/returns"][-1] == 30
    assert "30 steps, return 30" in (tmp_path / "report.html").read_text()
    assert capsys.readouterr().out == ""


def test_nothing_is_drawn_until_it_is_wanted_and_never_by_the_users_env(tmp_path):
    Dot.drawn = 0
    run = train()
    train(film=False, out=tmp_path / "a")
    train(Dot("rgb_array"), out=tmp_path / "b")
    assert Dot.drawn == 0
    assert "The agent at work" in (run.save(tmp_path / "c") / "report.html").read_text()


def test_a_film_that_fails_is_noted(tmp_path):
    train(env_kwargs={"fault": "raise"}, out=tmp_path)
    assert qr.load(tmp_path).score.mean == 30
    assert "There is no film (ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_a_slow_simulator_gets_few_frames():
    assert len(train(env_kwargs={"fault": "slow"}).record_with_video().arrays["pictures/patches"]) <= 6


def test_a_crash_while_drawing_leaves_the_run_and_its_report(tmp_path):
    code = f"import runpy; runpy.run_path({__file__!r})['train'](env_kwargs={{'fault': 'crash'}}, out='run')"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode != 0
    assert qr.load(tmp_path / "run").score.mean == 30
    assert (tmp_path / "run" / "report.html").exists()


def test_pygame_is_left_as_it_was_found(monkeypatch):
    pygame = pytest.importorskip("pygame")
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    assert "pictures/bytes" in train("CartPole-v1").record_with_video().arrays
    assert not pygame.display.get_init()
    assert "SDL_VIDEODRIVER" not in os.environ
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame.display.init()
    assert "pictures/bytes" in train("CartPole-v1").record_with_video().arrays
    assert pygame.display.get_init()
    pygame.quit()


def test_a_checkpoint_is_never_beside_the_old_report(tmp_path):
    def interrupt(event):
        raise KeyboardInterrupt

    train(out=tmp_path)
    with pytest.raises(qr.Interrupted):
        qr.train("Dot-v0", steps=10**6, out=tmp_path, resume=True, callback=interrupt)
    assert (tmp_path / "report.html").exists()
    assert not (tmp_path / ".unfinished/report.html").exists()
    assert "unfinished" in qr.load(tmp_path / ".unfinished").report().html
