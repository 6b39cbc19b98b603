"""A replay with a play button and a slider."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrover.core.arrays import Array
from qrover.report.blocks import Block
from qrover.report.markup import data_script, tag


@dataclass(kw_only=True)
class Player(Block):
    """assets/SCRIPT.js sets `scenes.SCRIPT = (stage, data) => (frame) => caption`, which draws a frame.

    The stage is an empty element. Frames are evenly spaced in time, unless `times` gives each one's second.
    """

    script: str
    data: dict[str, Any]
    frames: int
    frames_a_second: float = 4.0
    times: list[float] | None = None
    autoplay: bool = False  # otherwise it opens on the last frame

    def __bool__(self) -> bool:
        return self.frames > 0

    def scripts(self) -> list[str]:
        return ["player.js", f"{self.script}.js"]

    def content(self) -> list[Any]:
        timing = {"rate": self.frames_a_second, "times": self.times, "autoplay": self.autoplay}
        last = self.frames - 1
        controls = [
            tag("button", "Play", type="button", name="play"),
            tag("input", type="range", min=0, max=last, value=last, aria_label=f"Position: {self.title}"),
            tag("button", "Full screen", type="button", name="enlarge"),
        ]
        return [
            tag("div", class_="stage"),
            tag("output"),
            tag("div", controls, class_="controls"),
            data_script({"scene": self.script, "data": self.data, **timing}),
        ]


def packed(array: Array, dtype: str) -> str:
    """An array for `unpacked(text, Type)` in player.js. `dtype` is little-endian, as browsers are."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.ascontiguousarray(array, dtype).tobytes()).decode()
