"""Hindsight experience replay (HER; Andrychowicz et al., 2017), for Gymnasium's goal convention.

A sparse reward teaches nothing until the goal is met. So each step is stored again with goals that its
episode did achieve later, and with the reward that the simulator's `compute_reward` gives for those.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from qrover.agents.deep.collector import Trajectories, concatenated
from qrover.agents.deep.replay import ReplayBatch, one_step_transitions
from qrover.core.arrays import Array, Floats
from qrover.envs.inspection import Env, inner_envs
from qrover.envs.simulator import Simulator
from qrover.policies.spaces import Box, Composite, Discrete

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
LONGEST_WAIT = 200  # steps; a longer episode is relabelled in parts
MOST_DISAGREEMENT = 0.25  # the share of an episode's rewards that may differ from those of `compute_reward`


class Hindsight:
    """Each transition gets `copies` goals from later in its episode: the paper's "future" strategy."""

    def __init__(self, simulator: Simulator, env: Env, copies: int, discount: float) -> None:
        space = simulator.encoding
        assert isinstance(space, Composite)
        ends = np.cumsum([0, *(part.width for part in space.parts)]).tolist()
        self.columns = dict(
            zip(space.keys or (), itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )
        self.goal = space.parts[list(self.columns).index(ACHIEVED)]
        self.name, self.env, self.copies, self.discount = simulator.name, env, copies, discount
        self._waiting: dict[int, list[Trajectories]] = {}  # each env's episode so far

    @classmethod
    def of(cls, simulator: Simulator, copies: int, discount: float) -> Self | None:
        """None unless the simulator follows the convention."""
        space = simulator.encoding
        if not (copies and isinstance(space, Composite) and space.keys):
            return None
        goals = [
            part for key, part in zip(space.keys, space.parts, strict=True) if key in (ACHIEVED, DESIRED)
        ]
        if [isinstance(x, Box | Discrete) for x in goals] != [True, True] or goals[0].width != goals[1].width:
            return None
        with inner_envs(simulator.env) as inside:
            env = inside[0] if inside else simulator.env
        has_reward = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("compute_reward")
        return cls(simulator, env, copies, discount) if has_reward else None

    def forget(self) -> None:
        """The episodes under way were cut."""
        self._waiting.clear()

    def relabelled(
        self, trajectories: Trajectories, origin: Floats | None, rng: np.random.Generator
    ) -> Iterator[ReplayBatch]:
        """Copies of the episodes that have now ended. Features were taken from `origin`, if there is one."""
        origin = np.zeros(trajectories.observation.shape[-1]) if origin is None else origin
        for episode in self._ended(trajectories):
            real = one_step_transitions(episode, self.discount)
            if self.copies and (copies := self._relabel(real, origin, rng)):
                yield copies

    def _ended(self, trajectories: Trajectories) -> Iterator[Trajectories]:
        for env, (valid, done) in enumerate(zip(trajectories.valid.T, trajectories.done.T, strict=True)):
            waiting, steps = self._waiting.setdefault(env, []), np.flatnonzero(valid)
            for part in np.split(steps, np.flatnonzero(done[steps]) + 1):
                if len(part):
                    waiting.append(
                        Trajectories._make(None if x is None else x[part, env] for x in trajectories)
                    )
                    if done[part[-1]] or sum(len(each.done) for each in waiting) >= LONGEST_WAIT:
                        yield concatenated(waiting)
                        waiting.clear()

    def _relabel(self, real: ReplayBatch, origin: Floats, rng: np.random.Generator) -> ReplayBatch | None:
        length, desired = len(real.reward), self.columns[DESIRED]
        achieved, own_goal = (
            real.next_observation[:, x] + origin[x] for x in (self.columns[ACHIEVED], desired)
        )
        steps = np.tile(np.arange(length), self.copies)
        goal = achieved[rng.integers(steps, length)]
        try:
            own_reward = self._rewards(achieved, own_goal)
            reward = self._rewards(achieved[steps], goal)
            # An ending that the real goal caused does not hold for another.
            ended = (real.discount == 0) & (own_reward != self._rewards(achieved, achieved))
        except Exception as error:
            self._give_up(f"its compute_reward raised {type(error).__name__} ({error})")
            return None
        agrees = np.isclose(own_reward, real.reward, rtol=1e-3, atol=1e-3 * np.abs(real.reward).max())
        if np.count_nonzero(~agrees) > max(1, MOST_DISAGREEMENT * length):
            self._give_up("its compute_reward does not give the rewards that its step does")
            return None
        copies = ReplayBatch._make(None if column is None else column[steps] for column in real)
        copies.observation[:, desired] = copies.next_observation[:, desired] = goal - origin[desired]
        return copies._replace(reward=reward, discount=self.discount * ~ended[steps])

    def _rewards(self, achieved: Array, desired: Array) -> Floats:
        """The convention takes batches, but some simulators take only single goals."""
        function: Callable[..., Array] = self.env.get_wrapper_attr("compute_reward")
        achieved, desired = self._goals(achieved), self._goals(desired)
        infos = np.array([{} for _ in achieved])
        with contextlib.suppress(Exception):
            if (
                np.shape(answers := function(achieved, desired, infos))
                == (len(achieved),)
                != achieved.shape[1:]
            ):
                return np.asarray(answers, np.float32)
        return np.array(list(map(function, achieved, desired, infos)), np.float32).reshape(len(achieved))

    def _goals(self, features: Array) -> Array:
        """As the simulator shows them."""
        goal = self.goal
        if isinstance(goal, Discrete):
            digits = [x.argmax(1) for x in np.split(features, np.cumsum(goal.options)[:-1], axis=1)]
            features = np.transpose(digits) + goal.start
        assert isinstance(goal, Box | Discrete)
        return features.reshape(len(features), *goal.shape).astype(goal.type)

    def _give_up(self, reason: str) -> None:
        self.copies = 0
        warnings.warn(f"{self.name} is learned without hindsight goals, as {reason}.", stacklevel=2)
