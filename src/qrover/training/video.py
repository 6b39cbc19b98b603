"""A video of one episode, drawn by a new copy of the simulator."""

import contextlib
import functools
import io
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Arrays, nest
from qrover.core.concurrency import environment_variables
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import batch_policy, new_episode
from qrover.envs.inspection import Env
from qrover.envs.rollout import Rollout
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import SerialVectorEnv
from qrover.mdp.description import Drawing, VideoDrawing
from qrover.policies.base import Policy

FRAMES = 60
SECONDS = 0.15  # a simulator that draws slowly gets fewer frames
MOST_SECONDS = 0.7  # and then the episode is cut short
MOST_STEPS, MOST_BYTES, LONGEST_SIDE = 2_000, 3_000_000, 800
BACKLOG = 8  # frames that may wait to be packed
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


def video_recorder(
    simulator: Simulator, policy: Policy, seed: int, usual_length: float
) -> Callable[[], tuple[Drawing, Arrays]] | None:
    """A function that records when it is first called, and never raises.

    There is none unless the simulator has an id, as nothing else makes a faithful copy that draws, or it
    supplies a drawing of its own through `episode_recorder`.
    """
    record: Callable[[], tuple[Drawing, Arrays]]
    if own := getattr(simulator.env.unwrapped, "episode_recorder", None):
        record = own(policy, seed)
    elif simulator.id and "rgb_array" in simulator.env.metadata.get("render_modes", ()):
        reopen = functools.partial(Simulator, simulator.id, simulator.keywords, simulator.max_episode_steps)
        record = functools.partial(_record_video, reopen, policy, seed, usual_length)
    else:
        return None
    return _Recording(record)


@dataclass
class _Recording:
    """Keeps what was recorded. Unlike a closure, it can be pickled with its run."""

    record: Callable[[], tuple[Drawing, Arrays]]
    recorded: tuple[Drawing, Arrays] | None = None

    def __call__(self) -> tuple[Drawing, Arrays]:
        try:
            self.recorded = self.recorded or self.record()
        except Exception as error:
            self.recorded = VideoDrawing(failure=f"{type(error).__name__}: {error}"[:300]), {}
        return self.recorded


def _record_video(
    reopen: Callable[[], Simulator], policy: Policy, seed: int, usual_length: float
) -> tuple[Drawing, Arrays]:
    with _quietly(), headless() as may_close, reopen() as simulator, new_episode(policy):
        env = simulator.drawing_copy()
        assert env is not None
        with contextlib.closing(env) if may_close else contextlib.nullcontext():
            frames, whole = _render_episode(simulator, env, policy, seed, usual_length)
    fps = float(env.metadata.get("render_fps") or 30)
    return VideoDrawing(fps=fps, whole=whole), nest("pictures", frames.arrays())


def _render_episode(
    simulator: Simulator, env: Env, policy: Policy, seed: int, usual_length: float
) -> tuple["Frames", bool]:
    """Frames that are spread over the episode, and whether they reach its end."""
    envs, frames = SerialVectorEnv(simulator.name, simulator.masking, [env]), Frames()
    rollout = Rollout(envs, simulator.deadline, autoreset=False, max_length=simulator.max_episode_steps)
    act = batch_policy(policy, simulator, random_stream(seed, "film"))
    rollout.reset(derive_seed(seed, "film"))
    frames.add(env.render(), 0, 0.0)  # the first is slow, as it loads the drawing library
    started, due, drawing_seconds = _clock(), 1, 0.0
    for _ in rollout.run(rollout.acting_by(act)):
        step, now = rollout.lengths[0], _clock()
        last = (
            not rollout.running
            or step == MOST_STEPS
            or now > started + MOST_SECONDS
            or frames.size > MOST_BYTES
        )
        if last or step >= due:
            frames.add(env.render(), step, rollout.returns[0])
            drawing_seconds += _clock() - now
            affordable = min(FRAMES, SECONDS * (len(frames) - 1) / max(drawing_seconds, 1e-9))
            due = step + max(1, round(min(max(usual_length, step), MOST_STEPS) / affordable))
        if last:
            break
    return frames, not rollout.running


class Frames:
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
def _quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def headless() -> Iterator[bool]:
    """No window and no sound. Says whether the env may be closed, which quits pygame for everyone."""
    unused = not _has_display()
    try:
        with environment_variables(_HEADLESS):
            yield unused
    finally:
        if unused and _has_display():  # or the user's next window would be a dummy
            sys.modules["pygame"].display.quit()


def _has_display() -> bool:
    return "pygame" in sys.modules and sys.modules["pygame"].display.get_init()


def _clock() -> float:
    """Seconds, in which waiting counts half, so that a busy machine still gets a whole video."""
    return (time.monotonic() + time.thread_time()) / 2
