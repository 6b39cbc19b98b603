"""Experience from a simulator that has to be stepped as it is."""

import contextlib
import math
import os
from collections.abc import Iterator

import numpy as np

from qrover.agents.reward_offset import RewardOffset
from qrover.agents.tabular.agent import step_function
from qrover.agents.tabular.table import NO_ROW, TERMINATED, TabularAgent, TransitionBatch
from qrover.core.arrays import Arrays, Flags, Floats
from qrover.core.labels import Labels
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import Episodes, batch_policy, play_episodes
from qrover.envs.masks import MASK_METHOD, mask_reader
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import SerialVectorEnv, checked_reward, simulator_error
from qrover.policies.base import Policy
from qrover.policies.scoring import MASK_KEYS
from qrover.policies.spaces import Composite, Discrete, Mask, Observation, Space, Values, hashable
from qrover.policies.table import TablePolicy

STEPS_A_DEADLINE_CHECK = 8
RECORDED_STEPS, STEPS_A_BATCH = 200_000, 5_000


def state_labels(simulator: Simulator) -> Labels:
    return simulator.mdp.states if simulator.mdp else labels_of(simulator.observations, "state")


def labels_of(space: Space, name: str) -> Labels:
    """A finite space, in the order of `space.indices`. A tuple is also found by its array or dict."""
    if isinstance(space, Composite):
        parts, keys = list(space.parts), space.keys
    else:
        assert isinstance(space, Discrete)
        if not space.shape:
            return Labels(range(space.start[0], space.start[0] + space.options[0]))
        options, starts = (np.reshape(x, (space.shape[0], -1)).tolist() for x in (space.options, space.start))
        parts = [Discrete(tuple(n), tuple(x), space.shape[1:]) for n, x in zip(options, starts, strict=True)]
        keys = None
    names = list(map(str, keys)) if keys else [f"{name}_{place}" for place in range(len(parts))]
    columns = {name: labels_of(part, name) for name, part in zip(names, parts, strict=True)}
    codes = np.indices([len(column) for column in columns.values()], np.int32).reshape(len(parts), -1)
    return Labels.of_columns(columns, codes.T)


class StateIndex(dict[Observation, int]):
    """From an observation to its place among the labels, cached because that is far quicker."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def __missing__(self, observation: Observation) -> int:
        self[observation] = position = self.labels.index(observation, "observation")
        return position

    def of(self, observation: Observation) -> int:
        try:
            return self[observation]
        except TypeError:
            return self[hashable(observation)]


class SteppedExperience:
    """The table has a row for every observation and action, in that order.

    With `centre`, the agent is given the rewards less their offset, which is estimated as they come.
    """

    def __init__(
        self, simulator: Simulator, states: Labels, discount: float, seed: int, centre: bool
    ) -> None:
        self.simulator, self.discount, self.seed = simulator, discount, seed
        self.index, self.width = StateIndex(states), simulator.actions.count
        self.state_start = np.arange(len(states) + 1) * self.width
        self.action = np.tile(np.arange(self.width, dtype=np.int32), len(states))
        self.offset = RewardOffset(discount, centre)
        self.rollout = simulator.training_rollout(simulator.workers or 1, self.offset.reached)
        self._rows: list[int] = []  # that each env takes next; empty if episodes are to start anew
        self._masks: dict[int, bytes] = {}  # the latest of each state, as the simulator gave it
        # For the offset: the latest rewards; and the latest states, each with the steps that came before it.
        self._rewards: list[float] = []
        self._visited: list[tuple[int, int]] = []
        self._visits, self._steps_left_sum = np.zeros((2, 0))  # for each state, once an episode has ended

    @property
    def episodes(self) -> int:
        return self.rollout.episodes

    def known_masks(self) -> Flags | None:
        """A flag for each row. A mask that is a part of the observation also holds in states never met."""
        if not (observed := self.simulator.masking.observed):
            return None
        flags = observed.of_all(self.simulator.observations)
        return (flags | ~flags.any(1, keepdims=True)).ravel()

    def train(self, agent: TabularAgent, steps: int) -> None:
        rollout, envs, self._update_and_act = self.rollout, self.rollout.envs, step_function(agent)
        if rollout.needs_reset or not self._rows:
            rollout.reset(derive_seed(self.seed, "training", agent.steps))
            with self._blaming_the_simulator():
                self._rows = [self._select_row(agent, env) for env in range(envs.num_envs)]
        if not isinstance(envs, SerialVectorEnv) or os.environ.get("SLOW"):
            self._train_on_rollout(agent, agent.steps + steps)
            return
        chunk = max(steps, 1) if rollout.deadline.at == math.inf else STEPS_A_DEADLINE_CHECK
        for left in range(steps, 0, -chunk):
            with self._blaming_the_simulator():
                self._train_on_one_env(agent, min(left, chunk), envs)
            rollout.deadline.check()

    @contextlib.contextmanager
    def _blaming_the_simulator(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise simulator_error(self.simulator.name, error) from error

    def _train_on_rollout(self, agent: TabularAgent, until: int) -> None:
        """Transitions past step `until`, of which there is less than one round, are not learned."""
        rollout, rows, width, actions = self.rollout, self._rows, self.width, self.simulator.actions.values
        centring, lengths = self.offset.may_apply, list(rollout.lengths)
        for results in rollout.run(lambda moving: [actions[rows[env] % width] for env in moving]):
            for env, step in enumerate(results):
                if step is not None:
                    reached = (
                        TERMINATED if step.terminated else self._arrive(agent, step.observation, step.mask)
                    )
                    reward = self._centred(step.reward, rows[env], lengths[env]) if centring else step.reward
                    if agent.steps < until:
                        self._update_and_act(rows[env], reward, reached, TERMINATED)
                # An env that is about to restart still shows its last observation, which may be no state.
                final = step is not None and step.terminated
                stateless = final and rollout.envs.observations[env] not in self.index.labels
                rows[env], lengths[env] = (
                    0 if stateless else self._select_row(agent, env),
                    rollout.lengths[env],
                )
            if agent.steps >= until:
                break

    def _select_row(self, agent: TabularAgent, env: int) -> int:
        state = self._arrive(agent, self.rollout.envs.observations[env], self.rollout.envs.masks[env])
        return self._update_and_act(NO_ROW, 0.0, TERMINATED, state)

    def _arrive(self, agent: TabularAgent, observation: Observation, mask: Flags | None) -> int:
        """The state of an observation, whose mask the agent is told."""
        state = self.index.of(observation)
        if mask is not None:
            agent.set_mask(state * self.width, mask)
        return state

    def _train_on_one_env(self, agent: TabularAgent, steps: int, envs: SerialVectorEnv) -> None:
        """The same without `Rollout.run`, which takes half as long as a step of a small simulator."""
        rollout, env, width, actions = self.rollout, envs.envs[0], self.width, self.simulator.actions.values
        state_of, read_mask, update_and_act = self.index.of, mask_reader(env), self._update_and_act
        always_masked, (key, other_key) = env.has_wrapper_attr(MASK_METHOD), MASK_KEYS
        row, total, length, centring = (
            self._rows[0],
            rollout.returns[0],
            rollout.lengths[0],
            self.offset.may_apply,
        )
        for _ in range(steps):
            observation, reward, terminated, truncated, info = env.step(actions[row % width])
            reward = checked_reward(reward)
            total += reward
            reward = self._centred(reward, row, length) if centring else reward
            length += 1
            state = reached = TERMINATED if terminated else state_of(observation)
            if (always_masked or key in info or other_key in info) and not terminated:
                self._note_mask(agent, state, read_mask(info), observation, truncated)
            if terminated or truncated:
                update_and_act(row, reward, reached, TERMINATED)
                rollout.returns[0], rollout.lengths[0] = total, length
                rollout.end_episode(0, bool(terminated))
                observation, info = env.reset()
                row, total, length, state = NO_ROW, 0.0, 0, state_of(observation)
                self._note_mask(agent, state, read_mask(info), observation, False)
            row = update_and_act(row, reward, reached, state)
        self._rows[0], rollout.returns[0], rollout.lengths[0] = row, total, length

    def _note_mask(
        self, agent: TabularAgent, state: int, mask: Mask, observation: Observation, done: bool
    ) -> None:
        """A mask is checked and passed on only if it is not the one that its state last came with."""
        if mask is None:
            return
        key = mask.tobytes() if isinstance(mask, np.ndarray) else repr(mask).encode()
        if self._masks.get(state) == key:
            return
        flags = self.rollout.envs.flags(0, mask, observation, done)
        if flags is not None and flags is not self.rollout.envs.masks[0]:  # or it was empty, at a time limit
            agent.set_mask(state * self.width, flags)
            self._masks[state] = key

    def _centred(self, reward: float, row: int, steps_before: int) -> float:
        if self.offset.sampling:
            self._rewards.append(reward)
        elif self.offset.value:
            self._visited.append((row // self.width, steps_before))
        return reward - self.offset.value

    def update_offset(self) -> bool:
        """Whether the offset has changed, and with it every value. The next steps are then a new agent's."""
        self.offset.reached(max(self.rollout.lengths) if self._rows else 0)
        changed = bool(self.offset.update(np.array(self._rewards, float)))
        visited, self._rewards, self._visited = self._visited, [], []
        if changed:
            self._rows, self._masks, (self._visits, self._steps_left_sum) = [], {}, np.zeros((2, 0))
        elif visited and self.offset.ending < np.inf:
            if not len(self._visits):
                self._visits, self._steps_left_sum = np.zeros((2, len(self.index.labels)))
            states, steps_before = np.transpose(visited)
            np.add.at(self._visits, states, 1)
            np.add.at(self._steps_left_sum, states, self.offset.steps_left(steps_before))
        return changed

    def steps_left(self) -> Floats:
        """The mean discounted number of steps that follow each state."""
        steps = np.full(len(self.index.labels), self.offset.steps_left(0), float)
        if len(self._visits):
            np.divide(self._steps_left_sum, self._visits, out=steps, where=self._visits > 0)
        return steps

    def metrics(self) -> dict[str, float]:
        return self.rollout.metrics()

    def state(self) -> Arrays:
        sums = {"visits": self._visits, "steps_left_sum": self._steps_left_sum}
        return self.offset.state() | sums | {"episodes": np.array(self.episodes)}

    def restore(self, state: Arrays) -> None:
        self.offset.restore(state)
        self._visits, self._steps_left_sum = state["visits"].copy(), state["steps_left_sum"].copy()
        self.rollout.episodes = state["episodes"].item()

    def play(self, policy: TablePolicy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        """As `play_episodes`, for a policy with this table's rows."""
        lookup = _GreedyLookup(policy, self.index, self.simulator.actions.values)
        return play_episodes(self.simulator, lookup, seed, count, self.discount, first)


class _GreedyLookup(Policy):
    """A table's policy without NumPy, whose calls take longer than a step of a small simulator."""

    def __init__(self, policy: TablePolicy, index: StateIndex, actions: Values) -> None:
        self._index, self._actions = index, actions
        self._q, self._chosen = policy.q.reshape(-1, len(actions)), policy.action[policy.chosen].tolist()

    def batch(self, states: Values, mask: Mask = None) -> Values:
        actions = []
        for place, state in enumerate(map(self._index.of, states)):
            action = self._chosen[state]
            if mask is not None and not mask[place, action]:
                allowed = np.flatnonzero(mask[place])
                action = allowed[self._q[state, allowed].argmax()]
            actions.append(self._actions[action])
        return actions


def record_episodes(
    simulator: Simulator, policy: Policy, seed: int, episodes: int | None
) -> Iterator[TransitionBatch]:
    """Whole episodes of a policy: so many, or those of RECORDED_STEPS."""
    act, index = (
        batch_policy(policy, simulator, random_stream(seed, "policy")),
        StateIndex(state_labels(simulator)),
    )
    transitions: list[tuple[int, float, int, bool, bool]] = []
    played, steps, first_seed, finished = 0, 0, derive_seed(seed, "prediction"), False
    while not finished:
        rollout = simulator.evaluation_rollout(first_seed + played, 1)
        policy.reset()
        state = index.of(rollout.envs.observations[0])
        for step, *_ in rollout.run(rollout.acting_by(act)):
            assert step is not None
            reached = TERMINATED if step.terminated else index.of(step.observation)
            transitions.append((state, step.reward, reached, step.terminated, not rollout.running))
            state = reached
        played, steps = played + 1, steps + rollout.lengths[0]
        finished = played == episodes if episodes else steps >= RECORDED_STEPS
        if finished or len(transitions) >= STEPS_A_BATCH:
            yield TransitionBatch.of(*zip(*transitions, strict=True))
            transitions = []
