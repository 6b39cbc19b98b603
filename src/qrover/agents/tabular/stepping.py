"""Experience from a simulator that has to be stepped as it is."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator

import numpy as np

from qrover.agents.reward_offset import RewardOffset
from qrover.agents.tabular.agent import StepFunction, step_function
from qrover.agents.tabular.table import NO_ROW, TERMINATED, TabularAgent, TransitionBatch
from qrover.core.arrays import Arrays, Flags, Floats
from qrover.core.labels import Labels
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import KEPT_STARTS, Episodes, EpisodesCutShort, batch_policy, play_episodes
from qrover.envs.inspection import Info
from qrover.envs.masks import MASK_METHOD, mask_reader
from qrover.envs.metrics import Metrics, metrics_in
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import SerialVectorEnv, checked_reward, simulator_error
from qrover.policies.base import Policy
from qrover.policies.scoring import MASK_KEYS
from qrover.policies.spaces import Composite, Discrete, Observation, Space, hashable
from qrover.policies.table import TablePolicy

STEPS_PER_YIELD = 2_000  # of an evaluation
RECORDED_STEPS, STEPS_PER_BATCH = 200_000, 5_000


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


class SingleEnvLoop:
    """Steps one env, which has just been reset, for a table: in training, and in evaluation.

    It is the one exception to `Rollout.run`, with which a run on a small simulator takes twice as long.
    """

    def __init__(
        self,
        simulator: Simulator,
        envs: SerialVectorEnv,
        index: StateIndex,
        set_mask: Callable[[int, Flags], None],
        update_and_act: StepFunction,
    ) -> None:
        self.envs, self.index, self.set_mask, self.update_and_act = envs, index, set_mask, update_and_act
        self.env, self.actions, self.deadline = envs.envs[0], simulator.actions.values, simulator.deadline
        self._read_mask, self._has_mask_method = mask_reader(self.env), self.env.has_wrapper_attr(MASK_METHOD)
        self._masks: dict[int, bytes] = {}  # the latest of each state, as the simulator gave it
        state = index.of(envs.observations[0])
        if (mask := envs.masks[0]) is not None:
            set_mask(state * len(mask), mask)
        self._begin(state)

    def restart(self) -> None:
        observation, info = self.env.reset()
        self._note_mask(state := self.index.of(observation), info, observation, False)
        self._begin(state)

    def _begin(self, state: int) -> None:
        self.total, self.length, self.terminated, self.done = 0.0, 0, False, False
        self.row = self.update_and_act(NO_ROW, 0.0, TERMINATED, state)

    def run(self, steps: int, centred: Callable[[float, int, int], float] | None = None) -> int:
        """Go on for `steps`, or until the episode ends or the deadline passes. Gives the steps taken.

        `centred` gives the reward to learn from, for a reward, its row and the steps that came before.
        """
        step, actions, width, state_of = self.env.step, self.actions, len(self.actions), self.index.of
        row, total, length, update_and_act = self.row, self.total, self.length, self.update_and_act
        timed, has_method, (key, other_key) = self.deadline.at < math.inf, self._has_mask_method, MASK_KEYS
        last, terminated, done, info = length + steps, False, False, Info()
        while length < last and not done and not (timed and self.deadline.passed):
            observation, reward, terminated, truncated, info = step(actions[row % width])
            reward, done = checked_reward(reward), terminated or truncated
            total += reward
            reached = TERMINATED if terminated else state_of(observation)
            if (has_method or key in info or other_key in info) and not terminated:
                self._note_mask(reached, info, observation, truncated)
            learned = centred(reward, row, length) if centred else reward
            row = update_and_act(row, learned, reached, TERMINATED if done else reached)
            length += 1
        taken, self.terminated, self.done = length - self.length, bool(terminated), bool(done)
        self.row, self.total, self.length, self.info = row, total, length, info
        return taken

    def _note_mask(self, state: int, info: Info, observation: Observation, done: bool) -> None:
        """A mask is checked and passed on only if it is not the one that its state last came with."""
        if (mask := self._read_mask(info)) is None:
            return
        key = mask.tobytes() if isinstance(mask, np.ndarray) else repr(mask).encode()
        if self._masks.get(state) == key:
            return
        flags = self.envs.flags(0, mask, observation, done)
        if flags is not None and flags is not self.envs.masks[0]:  # or it was empty, at a time limit
            self.set_mask(state * len(flags), flags)
            self._masks[state] = key


class SteppedExperience:
    """The table has a row for every observation and action, in that order.

    With `centre`, the agent is given the rewards less their offset, which is estimated as they come.
    """

    def __init__(
        self, simulator: Simulator, states: Labels, discount: float, seed: int, centre: bool
    ) -> None:
        self.simulator, self.discount, self.seed = simulator, discount, seed
        # A model's simulator shows the positions of its states.
        self.index, self.width = (
            StateIndex(Labels.of(len(states)) if simulator.mdp else states),
            simulator.actions.count,
        )
        self.seen_masks: dict[int, Flags] = {}  # by the first row of their state
        self.state_start = np.arange(len(states) + 1) * self.width
        self.action = np.tile(np.arange(self.width, dtype=np.int32), len(states))
        self.offset = RewardOffset(discount, centre)
        self.rollout = simulator.training_rollout(simulator.workers or 1, self.offset.reached)
        self._started = False  # whether the episodes under way are the present agent's
        self._single: SingleEnvLoop | None = None
        self._rows: list[int] = []  # that each of several envs takes next
        # For the offset: the latest rewards; and the latest states, each with the steps that came before it.
        self._rewards: list[float] = []
        self._visited: list[tuple[int, int]] = []
        self._visits, self._steps_left_sum = np.zeros((2, 0))  # for each state, once an episode has ended

    @property
    def episodes(self) -> int:
        return self.rollout.episodes

    def known_masks(self) -> Flags | None:
        """A flag for each row. A mask that is a part of the observation also holds in states never met."""
        if mdp := self.simulator.mdp:
            flags = np.zeros((len(mdp.states), self.width), bool)
            flags[mdp.dynamics.row_states(), mdp.dynamics.action] = True
        elif observed := self.simulator.masking.observed:
            flags = observed.of_all(self.simulator.observations)
        else:
            return None
        return (flags | ~flags.any(1, keepdims=True)).ravel()

    def train(self, agent: TabularAgent, steps: int) -> None:
        if self.rollout.needs_reset or not self._started:
            self._start(agent)
        if self._single:
            self._train_on_single_env(self._single, steps)
        else:
            self._train_on_rollout(agent, agent.steps + steps)

    def change_agent(self) -> None:
        """The next steps are a new agent's, and so begin new episodes."""
        self._started = False

    def _start(self, agent: TabularAgent) -> None:
        """Begin an episode in each env."""
        envs, self._update_and_act = self.rollout.envs, step_function(agent)
        self.rollout.reset(derive_seed(self.seed, "training", agent.steps))

        def set_mask(first: int, mask: Flags) -> None:
            self.seen_masks[first] = mask
            agent.set_mask(first, mask)

        with _as_simulator_error(self.simulator):
            if isinstance(envs, SerialVectorEnv):
                self._single = SingleEnvLoop(self.simulator, envs, self.index, set_mask, self._update_and_act)
            else:
                self._rows = [self._select_row(agent, env) for env in range(envs.num_envs)]
        self._started = True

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

    def _train_on_single_env(self, loop: SingleEnvLoop, steps: int) -> None:
        """The rollout takes no step here, but still keeps count of the episodes."""
        rollout, centred = self.rollout, self._centred if self.offset.may_apply else None
        with _as_simulator_error(self.simulator):
            while steps > 0 and not rollout.deadline.passed:
                steps -= loop.run(steps, centred)
                rollout.returns[0], rollout.lengths[0] = loop.total, loop.length
                if loop.done:
                    rollout.end_episode(0, loop.terminated)
                    loop.restart()

    def _centred(self, reward: float, row: int, steps_before: int) -> float:
        if self.offset.sampling:
            self._rewards.append(reward)
        elif self.offset.value:
            self._visited.append((row // self.width, steps_before))
        return reward - self.offset.value

    def update_offset(self) -> bool:
        """Whether the offset has changed, and with it every value. The next steps are then a new agent's."""
        self.offset.reached(max(self.rollout.lengths) if self._started else 0)
        changed = bool(self.offset.update(np.array(self._rewards, float)))
        visited, self._rewards, self._visited = self._visited, [], []
        if changed:
            self._started, (self._visits, self._steps_left_sum) = False, np.zeros((2, 0))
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
        envs = self.simulator.vector_env("evaluation", 1)
        if not isinstance(envs, SerialVectorEnv):
            yield from play_episodes(self.simulator, policy, seed, count, self.discount, first)
            return
        envs.reset(seed, 1)  # to seed every episode would take longer than to play a short one
        metrics: list[Metrics] = []
        actor, played, starts, steps = _GreedyActor(policy, self.discount), [], [], 0
        with _as_simulator_error(self.simulator):
            loop = SingleEnvLoop(self.simulator, envs, self.index, actor.set_mask, actor.step)
        for number in range(count):
            with _as_simulator_error(self.simulator):
                if number:
                    loop.restart()
                if number < KEPT_STARTS:
                    state = loop.row // self.width
                    starts.append((self.index.labels[state], actor.masks.get(state)))
                steps += loop.run(sys.maxsize)
            played.append((loop.total, actor.discounted, loop.length, loop.terminated, float(actor.digest)))
            metrics.append(metrics_in(loop.info))
            if not loop.done:
                if number:
                    yield self._as_episodes(played[:-1], starts)._replace(metrics=metrics[:-1])
                raise EpisodesCutShort(
                    self._as_episodes(played[-1:], starts)._replace(capped=np.ones(1, bool))
                )
            if number + 1 in (first, count) or steps >= STEPS_PER_YIELD:
                yield self._as_episodes(played, starts)._replace(metrics=metrics.copy())
                steps = -len(played) // 4  # so that copying them all stays a small share of the time

    def _as_episodes(
        self,
        played: list[tuple[float, float, int, bool, float]],
        starts: list[tuple[Observation, Flags | None]],
    ) -> Episodes:
        returns, discounted, lengths, terminated, digests = map(np.array, zip(*played, strict=True))
        capped = self.simulator.capped(lengths, terminated)
        return Episodes(
            returns=returns,
            discounted=discounted,
            lengths=lengths,
            capped=capped,
            digests=digests,
            starts=starts,
        )


class _GreedyActor:
    """A fixed policy in the place of an agent. It notes the episode's discounted return, and its states."""

    def __init__(self, policy: TablePolicy, discount: float) -> None:
        self.policy, self.discount, self.rows = policy, discount, policy.chosen.tolist()
        self.masks: dict[int, Flags] = {}
        self.discounted, self.weight, self.digest = 0.0, 1.0, 0

    def set_mask(self, first: int, mask: Flags) -> None:
        state = first // len(mask)
        self.masks[state], self.rows[state] = mask, int(self.policy.chosen[state])
        if not mask[self.rows[state] - first]:
            allowed = first + np.flatnonzero(mask)
            self.rows[state] = int(allowed[self.policy.q[allowed].argmax()])

    def step(self, row: int, reward: float, next_state: int, state: int) -> int:
        if row == NO_ROW:
            self.discounted, self.weight, self.digest = 0.0, 1.0, 0
        else:
            self.discounted += self.weight * reward
            self.weight *= self.discount
        self.digest = hash((self.digest, state))
        return self.rows[state]


@contextlib.contextmanager
def _as_simulator_error(simulator: Simulator) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise simulator_error(simulator.name, error) from error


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
        if finished or len(transitions) >= STEPS_PER_BATCH:
            yield TransitionBatch.of(*zip(*transitions, strict=True))
            transitions = []
