"""A person as the judge, through one page that is served to this machine alone.

The page's address holds a random secret, which every request must have. Requests must also name this server
as their host, and an answer must come from the page's own origin, so no other site can read or answer.
"""

import collections
import contextlib
import hmac
import io
import json
import math
import secrets
import sys
import threading
import time
import webbrowser
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from qrover.core.errors import InputError, QroverError
from qrover.core.serialization import JsonObject
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import simulator_error
from qrover.feedback.comparisons import FINAL, TIE
from qrover.feedback.experience import Excerpt, RecordedEpisode
from qrover.feedback.inputs import SimulatorInputs
from qrover.feedback.judges import AnswerBook, Judge, Question
from qrover.feedback.settings import PreferenceSettings
from qrover.training.video import headless

ASSETS = Path(__file__).parent / "assets"
FILES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}
SECURITY_POLICY = "default-src 'self'; frame-ancestors 'none'"
CHOICES = {"left": 0.0, "right": 1.0, "tie": TIE}
MOST_REQUEST_BYTES = 1_000

MOST_FRAMES, LONGEST_SIDE = 30, 480
SHORTEST_PLAY, LONGEST_PLAY, LAST_FRAME = 2.0, 6.0, 0.7  # seconds for a whole clip, and to hold its end
AGENT_SECONDS = 8.0  # between two clips of the present agent
UNDONE_AT_MOST = 20


class Shown(NamedTuple):
    """A question with its clips, as animated pictures in the order of the page."""

    number: int
    question: Question
    pictures: tuple[bytes, bytes]


class BrowserJudge(Judge):
    """The server's threads take the answers. The clips are drawn by the thread that trains."""

    lookahead = 4

    def __init__(
        self, book: AnswerBook, inputs: SimulatorInputs, simulator: Simulator, settings: PreferenceSettings
    ) -> None:
        super().__init__(book, inputs)
        self._simulator, self._settings, self._cleanup = simulator, settings, contextlib.ExitStack()
        self._lock, self._asked = threading.Lock(), 0
        self._queue: collections.deque[Shown] = collections.deque()
        self._answered: collections.deque[Shown] = collections.deque(maxlen=UNDONE_AT_MOST)
        self._agent, self._agent_due = (0, b""), 0.0  # the steps of the agent on show, and its clip
        self._status, self._steps = "asking", 0
        self._seen_finished = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            may_close = stack.enter_context(headless())
            if (env := self._simulator.drawing_copy()) is None:
                raise InputError(
                    f"{self._simulator.name} cannot be drawn for the page. Give its id, or make it with "
                    'render_mode="rgb_array", and leave out vary.'
                )
            self._env = stack.enter_context(contextlib.closing(env)) if may_close else env
            self._secret = secrets.token_urlsafe(16)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _handler(self)))
            self.host = f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            self._cleanup = stack.pop_all()
        print(f"Judge the clips at {self.address}", file=sys.stderr, flush=True)
        if sys.stderr.isatty():
            threading.Thread(target=webbrowser.open, args=[self.address], daemon=True).start()
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._status = "stopped" if error else "finished"
        self._seen_finished.wait(1.0)
        self._cleanup.close()

    @property
    def address(self) -> str:
        return f"http://{self.host}/{self._secret}/"

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def ask(self, question: Question) -> None:
        longest = max(x.end - x.start for x in (question.first, question.second))
        (first, left), (second, right) = (self._draw(x, longest) for x in (question.first, question.second))
        pictures = (right, left) if question.reversed else (left, right)
        with self._lock:
            self._asked += 1
            self._queue.append(Shown(self._asked, question._replace(first=first, second=second), pictures))

    def show(self, status: str, steps: int, latest: Callable[[], Excerpt] | None = None) -> None:
        self._status, self._steps = status, steps
        if latest and time.monotonic() >= self._agent_due and (status != "asking" or self.waiting > 1):
            episode = latest()
            self._agent, self._agent_due = (
                (steps, self._draw(episode, episode.end)[1]),
                time.monotonic() + AGENT_SECONDS,
            )

    def withdraw(self) -> None:
        with self._lock:
            self._queue.clear()
            self._answered.clear()

    def _draw(self, excerpt: Excerpt, longest: int) -> tuple[Excerpt, bytes]:
        """Play the episode's actions again. What is learned from is what was shown, even if that differs."""
        from PIL import Image

        (recorded, start, end), env = excerpt, self._env
        every, frames = math.ceil(longest / MOST_FRAMES), []

        def add_frame() -> None:
            frames.append(picture := Image.fromarray(np.asarray(env.render(), np.uint8)).convert("RGB"))
            picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BILINEAR)

        try:
            episode = RecordedEpisode.starting(recorded.seed, env.reset(seed=recorded.seed)[0])
            for step, action in enumerate(recorded.actions[:end]):
                if step >= start and (step - start) % every == 0:
                    add_frame()
                episode.add(action, env.step(action))
                if episode.terminated:
                    break
            add_frame()
        except Exception as error:
            raise simulator_error(self._simulator.name, error) from error
        if (
            end := len(episode.actions)
        ) <= start:  # the simulator ignores its seed, and ended sooner this time
            return self._draw(Excerpt(recorded, 0, excerpt.end - start), longest)
        seconds = np.clip(longest / (env.metadata.get("render_fps") or 30), SHORTEST_PLAY, LONGEST_PLAY)
        times = [round(1000 * seconds * every / longest)] * (len(frames) - 1) + [round(1000 * LAST_FRAME)]
        content = io.BytesIO()
        frames[0].save(content, "WEBP", save_all=True, append_images=frames[1:], duration=times, method=0)
        return Excerpt(episode, start, end), content.getvalue()

    def has_secret(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(), self._secret.encode())

    def state(self) -> JsonObject:
        with self._lock:
            now = self._queue[0] if self._queue else None
            status, questions = self._status, [x.number for x in self._queue]
        if status in ("finished", "stopped"):
            self._seen_finished.set()
        return {
            "status": status,
            "questions": questions,
            "whole": bool(now and now.question.purpose == FINAL),
            "ends": [x.terminated for x in now.question[:2]][:: -1 if now.question.reversed else 1]
            if now
            else [],
            "answered": self.book.own_count,
            "comparisons": self._settings.comparisons,
            "can_undo": bool(self._answered),
            "steps": self._steps,
            "agent": self._agent[0] if self._agent[1] else None,
            "problem": self._simulator.name,
        }

    def picture(self, name: str) -> bytes | None:
        with self._lock:
            known = {f"{x.number}-{side}.webp": x.pictures[side] for x in self._queue for side in (0, 1)}
        return self._agent[1] if name.startswith("agent-") else known.get(name)

    def take(self, number: object, choice: float | None) -> None:
        """An answer, or with None its undoing. One for any question but the present is ignored."""
        with self._lock:
            if choice is None and self._answered and number == self.book.own_count:
                self.book.remove_last()
                self._queue.appendleft(self._answered.pop())
            elif choice is not None and self._queue and number == self._queue[0].number:
                self.book.add(self.answer_to(self._queue[0].question, choice))
                self._answered.append(self._queue.popleft())


def _handler(judge: BrowserJudge) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if (name := self._permitted()) is None:
                return
            if name in FILES:
                self._send(FILES[name], (ASSETS / (name or "page.html")).read_bytes())
            elif name == "state":
                self._send_state()
            elif picture := judge.picture(name):
                self._send("image/webp", picture)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def do_POST(self) -> None:
            if (name := self._permitted(origin=f"http://{judge.host}")) is None:
                return
            try:
                size = min(max(int(self.headers["Content-Length"]), 0), MOST_REQUEST_BYTES)
                given = json.loads(self.rfile.read(size))
                judge.take(given["number"], None if name == "undo" else CHOICES[given["choice"]])
            except (QroverError, OSError) as error:  # the page stays at its question, and says why
                self._send_state(error=f"That was not saved. {error}")
            except (ValueError, TypeError, KeyError, RecursionError):
                self.send_error(HTTPStatus.BAD_REQUEST)
            else:
                self._send_state()

        def _permitted(self, origin: str | None = None) -> str | None:
            """The name that is asked for, or None once the request has been refused."""
            secret, _, name = self.path.removeprefix("/").partition("/")
            own = self.headers["Host"] == judge.host and origin in (None, self.headers["Origin"])
            if own and judge.has_secret(secret):
                return name
            self.send_error(HTTPStatus.FORBIDDEN)
            return None

        def _send_state(self, **more: str) -> None:
            self._send("application/json", json.dumps(judge.state() | more).encode())

        def _send(self, kind: str, content: bytes) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Content-Security-Policy", SECURITY_POLICY)
            self.send_header("Cache-Control", "private, max-age=600" if kind == "image/webp" else "no-store")
            with contextlib.suppress(ConnectionError):  # the tab was closed
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    return Handler
