"""Lanes whose simulators run in worker processes, so that slow ones step at the same time.

Lane i is seeded as it would be in this process and lives in worker i modulo their number, so the number
of workers changes nothing but the time.
"""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from qrover.core.errors import QroverError, SimulatorError
from qrover.core.seeds import derive_seed
from qrover.envs.cluster import place_for
from qrover.envs.masks import Masking
from qrover.envs.parcel import PickledProblem
from qrover.envs.processes import Worker, WorkerDied, close_all
from qrover.envs.settings import WorkerSettings
from qrover.envs.vector_env import Step, VectorEnv

MOST_DEATHS_IN_A_ROW = 6


class Station:
    """What a worker holds: a copy of the simulator for each of its lanes, by purpose."""

    def __init__(self, parcel: PickledProblem) -> None:
        problem, reopen, name = parcel.open()
        self.simulator = reopen(problem)
        self.simulator.name = name
        self._lane = functools.cache(lambda *name: self.simulator.vector_env(str(name), 1))

    def reset(self, purpose: str, seeds: Mapping[int, int]) -> list[Any]:
        replies = []
        for number, seed in seeds.items():
            lane = self._lane(purpose, number)
            lane.reset(seed)
            replies.append((None, lane.observations[0], lane.masks[0]))
        return replies

    def step(self, purpose: str, actions: Mapping[int, Any], restart: bool) -> list[Any]:
        replies = []
        for number, action in actions.items():
            lane = self._lane(purpose, number)
            (step,) = lane.step([action], restart)
            replies.append((tuple(step), lane.observations[0], lane.masks[0]))
        return replies

    def close(self) -> None:
        self.simulator.__exit__()


class Crew(contextlib.AbstractContextManager["Crew"]):
    """The workers of one simulator. They start when first needed: a known model is sampled without them."""

    def __init__(self, parcel: PickledProblem, working: WorkerSettings) -> None:
        self.size, self._parcel = working.workers, parcel
        self.workers: dict[int, Worker] = {}
        self._cleanup = contextlib.ExitStack()
        self._place = self._cleanup.enter_context(place_for(working.ray, reserve=False))
        self._cleanup.callback(lambda: close_all(list(self.workers.values())))

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def ask(self, action: str, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Each worker's reply, or its `WorkerDied`. A worker that is missing is started first."""
        if missing := [seat for seat in requests if seat not in self.workers]:
            self.workers |= {seat: self._place.start() for seat in missing}
            born = self._exchange(Station, dict.fromkeys(missing, (self._parcel,)))
            if stillborn := {seat: reply for seat, reply in born.items() if isinstance(reply, WorkerDied)}:
                alive = {seat: request for seat, request in requests.items() if seat not in stillborn}
                return stillborn | self._exchange(action, alive)
        return self._exchange(action, requests)

    def _exchange(self, action: str | type, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        for seat, request in requests.items():
            self.workers[seat].send(action, *request)
        replies, errors = {}, []
        for seat in requests:
            try:
                replies[seat] = self.workers[seat].receive()
            except WorkerDied as death:
                replies[seat] = death
                del self.workers[seat]
            except QroverError as error:  # the other replies are still read, to keep the pipes in step
                errors.append(error)
        if errors:
            raise errors[0]
        return replies


class WorkerVectorEnv(VectorEnv):
    """When a worker dies, another takes its place, and its lanes start again and are listed in `broken`."""

    def __init__(self, name: str, masking: Masking, count: int, crew: Crew, purpose: str) -> None:
        super().__init__(name, masking, count)
        self.crew, self.purpose = crew, purpose
        self._seeds: dict[int, int] = {}  # of the lanes in use, at their last seeded start
        self._homes: dict[int, Worker] = {}  # the worker that holds each seat's episodes
        self._deaths = [0] * crew.size  # since the seat last made progress

    def _reset(self, seed: int, count: int) -> None:
        self._seeds, self._homes = {lane: seed + lane for lane in range(count)}, {}
        self._start(dict(self._seeds))

    def _start(self, seeds: dict[int, int]) -> None:
        while seeds:
            self._ask("reset", seeds)
            self._homes = dict(self.crew.workers)
            seeds = {lane: seed for lane, seed in seeds.items() if lane % self.crew.size not in self._homes}

    def _step(self, actions: Sequence[Any], restart: bool) -> list[Step | None]:
        lost = self._lost()  # to a death while the workers served another purpose
        moving = {lane: x for lane, x in enumerate(actions) if x is not None and lane not in lost}
        steps = self._ask("step", moving, restart)
        for lane, step in steps.items():
            if restart or step.done:
                self._deaths[lane % self.crew.size] = 0
        self.crashed = self._lost()
        if self.crashed:
            self._start({lane: self._seed_again(lane, restart) for lane in self.crashed})
        return [steps.get(lane) for lane in range(len(actions))]

    def _lost(self) -> list[int]:
        workers, size = self.crew.workers, self.crew.size
        if self._homes == workers:
            return []
        return [lane for lane in self._seeds if workers.get(lane % size) is not self._homes[lane % size]]

    def _seed_again(self, lane: int, training: bool) -> int:
        """A scored episode is played again as it was, unless it seems to be what kills the worker."""
        if training or self._deaths[lane % self.crew.size] > 1:
            self._seeds[lane] = derive_seed(self._seeds[lane], "replaced")
        return self._seeds[lane]

    def _ask(self, action: str, by_lane: Mapping[int, Any], *more: Any) -> dict[int, Step]:
        shares: dict[int, dict[int, Any]] = {}
        for lane, item in by_lane.items():
            shares.setdefault(lane % self.crew.size, {})[lane] = item
        requests = {seat: (self.purpose, share, *more) for seat, share in shares.items()}
        steps = {}
        for seat, reply in self.crew.ask(action, requests).items():
            if isinstance(reply, WorkerDied):
                self._mourn(seat, reply)
                continue
            for lane, (step, observation, mask) in zip(shares[seat], reply, strict=True):
                self.observations[lane], self.masks[lane] = observation, mask
                if step:
                    steps[lane] = Step(*step)
        return steps

    def _mourn(self, seat: int, death: WorkerDied) -> None:
        self._deaths[seat] += 1
        if self._deaths[seat] >= MOST_DEATHS_IN_A_ROW:
            raise SimulatorError(
                f"{self.name} failed {MOST_DEATHS_IN_A_ROW} times in a row: {death}. "
                "Run it without workers to see why."
            )
        warnings.warn(f"A copy of {self.name} was replaced, as {death}.", stacklevel=2)
