"""Remakes the README's pictures. It needs the test extra, and Chromium on PATH.

python docs/images/remake.py
"""

import io
import shutil
import sys
from pathlib import Path

import gymnasium as gym
from PIL import Image
from playwright.sync_api import sync_playwright

import qrover as qr

HERE = Path(__file__).parent


def lander():
    """The first episode of the agent that `qrover train LunarLander-v3` gives, at half size."""
    policy, frames, ended = qr.train("LunarLander-v3").policy, [], False
    with gym.make("LunarLander-v3", render_mode="rgb_array") as env:
        observation, _ = env.reset(seed=0)
        while not ended:
            frames.append(Image.fromarray(env.render()).reduce(2))
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            ended = terminated or truncated
    frames = frames[::3]
    palette = frames[len(frames) // 3].quantize(32)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    pauses = [50] * len(others) + [1_200]
    first.save(HERE / "lander.gif", save_all=True, append_images=others, duration=pauses, loop=0)


def report():
    html = qr.value_iteration(qr.problems.gridworld(), 0.9).report().html
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 800})
        page.set_content(html)
        page.wait_for_selector(".stage svg")
        card = page.locator(".player").bounding_box()
        area = {"x": 0, "y": 0, "width": 900, "height": card["y"] + card["height"] + 12}
        picture = Image.open(io.BytesIO(page.screenshot(clip=area, full_page=True)))
    picture.convert("RGB").quantize(128, dither=Image.Dither.NONE).save(HERE / "report.png", optimize=True)


if __name__ == "__main__":
    if not shutil.which("chromium"):
        sys.exit("Install Chromium, and put it on PATH.")
    lander()
    report()
