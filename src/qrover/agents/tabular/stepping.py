"""Experience from a simulator that has to be stepped as it is."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qrover.agents.tabular.sources import Source
from qrover.agents.tabular.spaces import Positions
from qrover.agents.tabular.student import Student
from qrover.agents.tabular.table import ENDED
from qrover.core.arrays import Flags
from qrover.core.seeds import derive_seed
from qrover.envs.evaluation import KEPT_STARTS, Episodes, play_episodes
from qrover.envs.masks import MASK_METHOD, mask_reader
from qrover.envs.rollout import OutOfTime
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import SerialVectorEnv, checked_reward, simulator_error
from qrover.policies.scoring import MASK_KEYS
from qrover.policies.table import TablePolicy

STEPS_A_LOOK = 8  # at the clock, under a time limit


class Stepped(Source):
    """The table has a row for every observation and action, in that order."""

    def __init__(self, simulator: Simulator, discount: float, seed: int, centre: bool = False) -> None:
        super().__init__(simulator, discount, seed, centre)
        self.width, self.positions = len(self.actions), Positions(self.states)
        self.state_start = np.arange(len(self.states) + 1) * self.width
        self.action = np.tile(np.arange(self.width, dtype=np.int32), len(self.states))
        self.lanes, self._resets = simulator.lanes("training", simulator.workers or 1), -1
        self._masks: dict[int, bytes] = {}  # the latest of each state, as the simulator gave it
        self._rows: list[int] = []  # that each lane takes next
        self._totals: list[float] = []
        self._episodes, self._returns = self.walk["episodes"], self.walk["returns"]

    def allowed(self) -> Flags | None:
        """Where the mask is a part of the observation, it also holds in states that are never met."""
        if not (observed := self.simulator.masking.observed):
            return None
        flags = observed.of_all(self.simulator.observations)
        return (flags | ~flags.any(1, keepdims=True)).ravel()

    def forget(self) -> None:
        self._masks, self._resets = {}, -1

    def teach(self, student: Student, steps: int) -> None:
        lanes, resets, self._resets = self.lanes, self._resets, -1  # after an error, episodes start anew
        deadline, self._centres = self.simulator.deadline, self.centring.offset.may_apply
        if lanes.resets != resets:
            lanes.reset(derive_seed(self.seed, "training", student.steps))
        with self._blaming_the_simulator():
            if lanes.resets != resets:
                self._totals = [0.0] * lanes.count
                self.centring.restart()
                self._rows = [self._first_row(student, lane) for lane in range(lanes.count)]
            if isinstance(lanes, SerialVectorEnv):
                part = steps if deadline.at == math.inf else STEPS_A_LOOK
                for left in range(steps, 0, -max(part, 1)):
                    self._teach_one(student, min(left, part), lanes)
                    if deadline.passed:
                        break
        if not isinstance(lanes, SerialVectorEnv):
            self._teach_many(student, student.steps + steps)
        self._resets = lanes.resets

    def _teach_one(self, student: Student, steps: int, lanes: SerialVectorEnv) -> None:
        """What `_teach_many` does, without `Lanes.step`, which costs half as much as a small simulator."""
        env, width, actions = lanes.envs[0], self.width, self.simulator.actions.values
        step, positions, read_mask = env.step, self.positions, mask_reader(env)
        react, always_masked = student.react, env.has_wrapper_attr(MASK_METHOD)
        row, total, (key, other_key) = self._rows[0], self._totals[0], MASK_KEYS
        centred = self.centring.centred if self._centres else None
        for _ in range(steps):
            observation, reward, terminated, truncated, info = step(actions[row % width])
            if type(reward) is not int and (type(reward) is not float or reward - reward):  # inf - inf is NaN
                reward = checked_reward(reward)
            total += reward
            if centred:
                reward = centred(0, row // width, reward, terminated, terminated or truncated)
            state = next_state = ENDED if terminated else positions.of(observation)
            if (always_masked or key in info or other_key in info) and not terminated:
                self._note_mask(student, state, read_mask(info), observation, truncated)
            if terminated or truncated:
                react(row, reward, next_state, ENDED)
                self._tally(total)
                observation, info = env.reset()
                row, total, state = -1, 0.0, positions.of(observation)
                self._note_mask(student, state, read_mask(info), observation, False)
            row = react(row, reward, next_state, state)
        self._rows[0], self._totals[0] = row, total

    def _teach_many(self, student: Student, until: int) -> None:
        lanes, actions = self.lanes, self.simulator.actions.values
        while student.steps < until and not self.simulator.deadline.passed:
            for lane, step in enumerate(lanes.step([actions[row % self.width] for row in self._rows])):
                if step is not None:
                    reached = ENDED if step.terminated else self._arrive(student, step.observation, step.mask)
                    row, reward = self._rows[lane], step.reward
                    if self._centres:
                        reward = self.centring.centred(
                            lane, row // self.width, reward, step.terminated, step.ended
                        )
                    if student.steps < until:
                        student.react(row, reward, reached, ENDED)
                    self._totals[lane] += step.reward
                    if step.ended:
                        self._tally(self._totals[lane])
                        self._totals[lane] = 0.0
                elif lane in lanes.broken:
                    self._totals[lane] = 0.0
                    self.centring.restart(lane)
                self._rows[lane] = self._first_row(student, lane, step is not None and step.terminated)

    def _first_row(self, student: Student, lane: int, maybe_final: bool = False) -> int:
        """A lane that is about to restart still shows its last observation, perhaps outside the space."""
        observation, mask = self.lanes.observations[lane], self.lanes.masks[lane]
        if maybe_final and observation not in self.states:
            return 0
        return student.react(-1, 0.0, ENDED, self._arrive(student, observation, mask))

    def _arrive(self, student: Student, observation: Any, mask: Flags | None) -> int:
        state = self.positions.of(observation)
        if mask is not None:
            student.allow(state * self.width, mask)
        return state

    def _note_mask(self, student: Student, state: int, mask: Any, observation: Any, ended: bool) -> None:
        if mask is None:
            return
        key = mask.tobytes() if type(mask) is np.ndarray else repr(mask).encode()
        if self._masks.get(state) == key:
            return
        flags = self.lanes.flags(0, mask, observation, ended)
        if flags is not None and flags is not self.lanes.masks[0]:  # or it was empty, at a time limit
            student.allow(state * self.width, flags)
            self._masks[state] = key

    def _tally(self, total: float) -> None:
        self._episodes[0] += 1
        self._returns[0] += total

    def play(self, policy: TablePolicy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        lanes = self.simulator.lanes("evaluation", 1)
        if not isinstance(lanes, SerialVectorEnv):
            yield from play_episodes(self.simulator, policy, seed, count, self.discount, first)
            return
        chosen, played, starts, steps = policy.action[policy.chosen].tolist(), [], [], 0
        lanes.reset(seed)
        observation, mask, read_mask = lanes.observations[0], lanes.masks[0], mask_reader(lanes.envs[0])
        for number in range(count):
            with self._blaming_the_simulator():
                if number:  # seeding each episode would take longer than playing a short one
                    observation, info = lanes.envs[0].reset()
                    mask = lanes.flags(0, read_mask(info), observation)
                state = self.positions.of(observation)
                starts += [(self.states[state], mask)] * (number < KEPT_STARTS)
                played.append(self._episode(lanes, policy, chosen, state, mask, read_mask))
            steps += played[-1][2]
            if not played[-1][-1]:
                if number:
                    yield self._as_episodes(played[:-1], starts)
                raise OutOfTime(self._as_episodes(played[-1:], starts)._replace(capped=np.ones(1, bool)))
            if number + 1 in (first, count) or steps >= 2_000:
                yield self._as_episodes(played, starts)
                steps = -len(played) // 4  # so that copying them all stays a small share

    def _as_episodes(self, played: list[tuple[Any, ...]], starts: list[Any]) -> Episodes:
        returns, discounted, lengths, terminated, paths, _ = map(np.array, zip(*played, strict=True))
        capped = self.simulator.capped(lengths, terminated)
        return Episodes(returns, discounted, lengths, capped, paths.astype(float), starts)

    def _episode(
        self,
        lanes: SerialVectorEnv,
        policy: TablePolicy,
        chosen: list[int],
        state: int,
        mask: Any,
        read_mask: Callable[..., Any],
    ) -> tuple[float, float, int, bool, int, bool]:
        """Its returns, length, termination and path, and whether it ended before the deadline."""
        env, actions, deadline = lanes.envs[0], self.simulator.actions.values, self.simulator.deadline
        total, discounted, length, path, timed = 0.0, 0.0, 0, 0, deadline.at < math.inf
        while True:
            if timed and deadline.passed:
                return total, discounted, length, False, path, False
            action, path = chosen[state], hash((path, state))
            if mask is not None and not mask[action]:
                allowed = np.flatnonzero(mask)
                action = allowed[policy.q[state * self.width + allowed].argmax()]
            observation, reward, terminated, truncated, info = env.step(actions[action])
            reward = checked_reward(reward)
            total, discounted, length = (
                total + reward,
                discounted + self.discount**length * reward,
                length + 1,
            )
            if terminated or truncated:
                return total, discounted, length, bool(terminated), path, True
            state, mask = self.positions.of(observation), lanes.flags(0, read_mask(info), observation)

    @contextlib.contextmanager
    def _blaming_the_simulator(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise simulator_error(self.simulator.name, error) from error
