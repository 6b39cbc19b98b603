"""A film of one episode, drawn by a new copy of the simulator."""

import contextlib
import functools
import io
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, nest
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.episodes import batch_policy
from qrover.envs.lanes import SerialEnvs
from qrover.envs.simulator import Env, Simulator
from qrover.policies.base import Policy

FRAMES = 60
SECONDS = 0.15  # a simulator that draws slowly gets fewer frames
MOST_SECONDS = 0.7  # and then the episode is cut short
MOST_STEPS, MOST_BYTES, LONGEST_SIDE = 2_000, 3_000_000, 800
BACKLOG = 8  # frames that may wait to be packed
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


@dataclass(frozen=True)
class Camera:
    """All that filming needs, so that a run which is never saved or shown pays nothing for it."""

    id: str
    keywords: dict[str, Any]
    max_episode_steps: int
    policy: Policy
    seed: int
    usual_length: float

    @classmethod
    def of(cls, simulator: Simulator, policy: Policy, seed: int, usual_length: float) -> Self | None:
        """None unless the simulator has an id: nothing else makes a faithful copy that draws."""
        if own := getattr(simulator.env.unwrapped, "own_camera", None):  # anything with a `film`
            return own(policy, seed)
        if simulator.id is None or "rgb_array" not in simulator.env.metadata.get("render_modes", ()):
            return None
        return cls(simulator.id, simulator.keywords, simulator.max_episode_steps, policy, seed, usual_length)

    @functools.cached_property
    def film(self) -> tuple[dict[str, Any], Arrays]:
        """A record's details and arrays. A failure is noted in the details, and never raised."""
        try:
            with (
                _headless() as may_close,
                Simulator(self.id, self.keywords, self.max_episode_steps) as simulator,
            ):
                if (env := simulator.drawing_env()) is None:
                    return {}, {}
                with contextlib.closing(env) if may_close else contextlib.nullcontext():
                    reel, whole = self._shoot(simulator, env)
            fps = float(env.metadata.get("render_fps") or 30)
            return {"film": {"fps": fps, "whole": whole}}, nest("pictures", reel.arrays())
        except Exception as error:
            return {"film": {"failure": f"{type(error).__name__}: {error}"[:300]}}, {}

    def _shoot(self, simulator: Simulator, env: Env) -> tuple["Reel", bool]:
        lanes, reel = SerialEnvs(simulator.name, simulator.masking, [env]), Reel()
        act = batch_policy(self.policy, simulator, random_stream(self.seed, "film"))
        lanes.reset(derive_seed(self.seed, "film"))
        reel.add(env.render(), 0, 0.0)  # the first is slow, as it loads the drawing library
        started, total, due, drawing = _clock(), 0.0, 1, 0.0
        for number in range(1, MOST_STEPS + 1):
            (step,) = lanes.step(act(lanes.observations, lanes.stack(lanes.masks)), restart=False)
            assert step is not None
            total, now = total + step.reward, _clock()
            whole = step.ended or number == simulator.max_episode_steps
            last = whole or number == MOST_STEPS or now > started + MOST_SECONDS or reel.size > MOST_BYTES
            if last or number >= due:
                reel.add(env.render(), number, total)
                drawing += _clock() - now
                frames = min(FRAMES, SECONDS * (len(reel) - 1) / max(drawing, 1e-9))
                due = number + max(1, round(min(max(self.usual_length, number), MOST_STEPS) / frames))
            if last:
                break
        return reel, whole


class Reel:
    """Each frame is a PNG of the part that changed. Another core packs it while the next is drawn."""

    def __init__(self) -> None:
        self._content = io.BytesIO()
        self._packer = ThreadPoolExecutor(1)
        self._patches: list[Future[tuple[int, int, int, int]]] = []  # step, x, y, bytes
        self._returns: list[float] = []
        self._last: Array | None = None

    def __len__(self) -> int:
        return len(self._patches)

    @property
    def size(self) -> int:
        return self._content.tell()

    def add(self, picture: Any, step: int, total: float) -> None:
        if np.ndim(picture) not in (2, 3):
            raise ValueError("render() gave no picture")
        every = math.ceil(max(np.shape(picture)[:2]) / LONGEST_SIDE)
        copy = np.array(
            np.asarray(picture)[::every, ::every], np.uint8
        )  # the simulator may draw over its own
        if len(self._patches) >= BACKLOG:
            self._patches[-BACKLOG].result()
        self._patches.append(self._packer.submit(self._pack, copy, step))
        self._returns.append(total)

    def arrays(self) -> Arrays:
        self._packer.shutdown()
        patches = np.array([patch.result() for patch in self._patches])
        content = np.frombuffer(self._content.getvalue(), np.uint8)
        return {"bytes": content, "patches": patches, "returns": np.array(self._returns)}

    def _pack(self, picture: Array, step: int) -> tuple[int, int, int, int]:
        from PIL import Image

        rows, columns = self._changed(picture)
        before, self._last = self.size, picture
        Image.fromarray(picture[rows, columns]).convert("RGB").save(self._content, "PNG", compress_level=3)
        return step, columns.start, rows.start, self.size - before

    def _changed(self, picture: Array) -> tuple[slice, slice]:
        if self._last is None or self._last.shape != picture.shape:
            return slice(0, None), slice(0, None)
        changed = (picture != self._last).reshape(len(picture), -1)
        rows = np.flatnonzero(changed.any(1)).tolist() or [0]
        columns = (np.flatnonzero(changed.any(0)) // picture[0, 0].size).tolist() or [0]
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


@contextlib.contextmanager
def _headless() -> Iterator[bool]:
    """No window, sound or printing. Says whether the env may be closed, which quits pygame for everyone."""
    unused, before = not _has_display(), {name: os.environ.get(name) for name in _HEADLESS}
    os.environ.update(_HEADLESS)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield unused
    finally:
        if unused and _has_display():  # or the user's next window would be a dummy
            sys.modules["pygame"].display.quit()
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _has_display() -> bool:
    return "pygame" in sys.modules and sys.modules["pygame"].display.get_init()


def _clock() -> float:
    """Seconds, in which waiting counts half, so that a busy machine still gets a whole film."""
    return (time.monotonic() + time.thread_time()) / 2
