"""A table that keeps its steps, so that it can learn from them again when the reward changes."""

import collections
import functools

import numpy as np

from qrover.agents.tabular.agent import step_function
from qrover.agents.tabular.learner import TabularLearner
from qrover.agents.tabular.stepping import SteppedExperience
from qrover.agents.tabular.table import TERMINATED
from qrover.core.arrays import Arrays, Floats, Indices
from qrover.policies.spaces import Action, Observation, hashable
from qrover.training.learner import RowReward, StepReward

MOST_REPLAYED = 200_000  # steps
STEPS_PER_BLOCK = 1_000


class RelabellingTabularLearner(TabularLearner):
    """Each new reward gets a new agent, which replays the steps so far in their order."""

    experience: SteppedExperience

    @functools.cached_property
    def _replay(self) -> collections.deque[tuple[int, int, int]]:
        """The row, the next state, and whether the episode terminated there."""
        return collections.deque(maxlen=MOST_REPLAYED)

    def relabel(self, reward: RowReward) -> StepReward:
        experience, simulator = self.experience, self.simulator
        observations, state_of = simulator.observations, experience.index.of
        action_of = {hashable(action): place for place, action in enumerate(simulator.actions.values)}

        def rewards_of(steps: Indices) -> Floats:
            states, actions = np.divmod(steps[:, 0], experience.width)
            before, after = (
                observations.encode([observations.values[x] for x in own]) for own in (states, steps[:, 1])
            )
            return reward(before, actions[:, None], after, steps[:, 2] > 0)

        distinct = list(set(self._replay))
        known: dict[tuple[int, int, int], float] = {}
        for first in range(0, len(distinct), STEPS_PER_BLOCK):
            block = distinct[first : first + STEPS_PER_BLOCK]
            known |= zip(block, rewards_of(np.array(block)).tolist(), strict=True)
        self._learn_again(known)

        def paid(observation: Observation, action: Action, reached: Observation, terminated: bool) -> float:
            state = state_of(observation)
            # The last observation of an episode may be no state.
            next_state = state if terminated and reached not in experience.index.labels else state_of(reached)
            self._replay.append(
                step := (state * experience.width + action_of[hashable(action)], next_state, terminated)
            )
            if step not in known:
                known[step] = float(rewards_of(np.array([step]))[0])
            return known[step]

        return paid

    def _learn_again(self, rewards: dict[tuple[int, int, int], float]) -> None:
        masks = self.experience.seen_masks
        self._start_agent()
        for first, mask in masks.items():
            self.agent.set_mask(first, mask)
        update = step_function(self.agent)
        for step in self._replay:
            update(step[0], rewards[step], TERMINATED if step[2] else step[1], TERMINATED)
        self.agent.replan()
        self._agent_start = self.steps - self.agent.steps
        self.experience.change_agent()

    def state(self) -> Arrays:
        return super().state() | {"replay": np.array(self._replay, np.int64).reshape(-1, 3)}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self._replay.extend(map(tuple, state["replay"].tolist()))
