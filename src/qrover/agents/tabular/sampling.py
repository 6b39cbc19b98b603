"""Experience that is sampled from a known model, in compiled code. The agent sees only the samples."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.agents.reward_offset import SAMPLE, RewardOffset
from qrover.agents.tabular.agent import learn
from qrover.agents.tabular.exploration import select_row
from qrover.agents.tabular.table import (
    TERMINATED,
    QTable,
    TabularAgent,
    TransitionBatch,
    borrowed_table,
    named_fields,
    nonnegative,
    restore_fields,
    rows_of,
)
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.jit import borrowed, inner_kernel, kernel
from qrover.core.labels import short_repr
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import KEPT_STARTS, Episodes
from qrover.envs.masks import MASK_METHOD
from qrover.envs.simulator import Simulator
from qrover.mdp.env import table_equals_step
from qrover.mdp.model import MDP
from qrover.planning.graph import distances
from qrover.planning.policy_evaluation import induced_chain
from qrover.policies.table import TablePolicy
from qrover.rl.temporal_difference import uniform

ABSORBED_AFTER = 16  # steps in one state
STEPS_PER_BATCH = 4_000_000  # of an evaluation
RECORDED_STEPS = 2_000_000

# The training episode under way, and the totals of those that have ended.
EPISODE_STATE = np.dtype(
    [
        ("random", "u8"),
        ("state", "i8"),  # TERMINATED between episodes
        ("length", "i8"),
        ("self_loops", "i8"),  # the latest steps that did not leave the state
        ("return", "f8"),
        ("episodes", "i8"),
        ("return_sum", "f8"),
    ]
)
STEP = np.dtype([("state", "i4"), ("next_state", "i4"), ("reward", "f8")])
EPISODE = np.dtype(
    [("start", "i8"), ("length", "i8"), ("last", "i8"), ("return", "f8"), ("discounted", "f8")]
)


class SamplingModel(NamedTuple):
    """An MDP, laid out for inverse-transform sampling. Probabilities are summed over a whole array."""

    state_start: Indices
    row_start: Indices
    cumulative: Floats  # of the outcomes
    next_state: Indices  # TERMINATED where the outcome ends the episode
    reward: Floats  # for each outcome, with the discounted value of a terminal state that it reaches
    undiscounted_reward: Floats  # the same without the discount, for scores
    starts: Indices
    start_cumulative: Floats
    terminal_value: Floats
    max_length: int  # of an episode


def known_model(simulator: Simulator) -> MDP | None:
    """The model, if sampling from it is known to be the same as stepping the simulator."""
    if simulator.mdp or not table_equals_step(env := simulator.env) or env.has_wrapper_attr(MASK_METHOD):
        return simulator.mdp
    mdp, states, actions = MDP.from_env(env), simulator.observations.count, simulator.actions.count
    same_labels = (mdp.states, mdp.actions) == (range(states), range(actions))
    return (
        mdp
        if same_labels and len(mdp.dynamics.action) == states * actions and mdp.start is not None
        else None
    )


def _sampling_model(mdp: MDP, discount: float, max_length: int) -> SamplingModel:
    dynamics, outcomes, terminal = mdp.dynamics, mdp.outcomes, mdp.dynamics.is_terminal()
    reward = outcomes.reward if len(outcomes.reward) else dynamics.reward.repeat(np.diff(outcomes.row_start))
    ends: Flags | bool = outcomes.terminated if len(outcomes.terminated) else False
    discounted = undiscounted = reward
    if dynamics.terminal_value.any():
        reached = np.where(ends, 0.0, dynamics.terminal_value[outcomes.next_state])
        discounted, undiscounted = reward + discount * reached, reward + reached
    ends = ends | terminal[outcomes.next_state] if terminal.any() else ends
    start = (terminal if terminal.all() else ~terminal) if mdp.start is None else mdp.start
    starts = np.flatnonzero(start)
    return SamplingModel(
        state_start=dynamics.state_start,
        row_start=outcomes.row_start,
        cumulative=_cumulative(outcomes.probability),
        next_state=np.where(ends, np.int32(TERMINATED), outcomes.next_state),
        reward=discounted,
        undiscounted_reward=undiscounted,
        starts=starts,
        start_cumulative=_cumulative(start[starts] / start.sum()),
        terminal_value=dynamics.terminal_value,
        max_length=max_length,
    )


def _cumulative(probabilities: Floats) -> Floats:
    totals = np.zeros(len(probabilities) + 1)
    np.cumsum(probabilities, out=totals[1:])
    return totals


def _new_episode_state(seed: int) -> Array:
    episode = np.zeros(1, EPISODE_STATE)
    episode["random"], episode["state"] = seed << 32, TERMINATED
    return episode


def row_probabilities(policy: TablePolicy) -> Floats:
    """For each row: 1 if it is the one chosen, and otherwise 0."""
    probabilities = np.zeros(len(policy.q))
    probabilities[policy.chosen[policy.chosen >= 0]] = 1
    return probabilities


class SampledExperience:
    """With `centre`, the agent is given the rewards less their offset."""

    def __init__(
        self, simulator: Simulator, mdp: MDP, discount: float, seed: int, centre: bool = False
    ) -> None:
        self.simulator, self.mdp, self.discount = simulator, mdp, discount
        self.state_start, self.action = mdp.dynamics.state_start, mdp.dynamics.action
        self.model = model = _sampling_model(mdp, discount, simulator.max_episode_steps)
        if mdp.dynamics.is_terminal()[model.starts].all():
            raise InputError(
                f"{mdp.name} starts in a terminal state, so nothing can be tried. Change its start."
            )
        self.offset = RewardOffset(discount, centre)
        # A reward of 0 may mark an absorbing state, which is a model's other way to write an ending.
        if (model.next_state != TERMINATED).all() and model.reward.all():
            drawn = random_stream(seed, "offset").integers(len(model.reward), size=SAMPLE**2)
            self.offset.update(model.reward[drawn])
        self._episode = _new_episode_state(derive_seed(seed, "training"))
        self._reported = self._totals()

    @property
    def episodes(self) -> int:
        return int(self._episode["episodes"][0])

    def known_masks(self) -> Flags | None:
        """A flag for each row, where the environment puts a mask in `info`, as Taxi does."""
        mask = getattr(self.simulator.env.unwrapped, "action_mask", None)
        return mask and np.concatenate([mask(state) for state in self.mdp.states]) > 0

    @functools.cached_property
    def _centred_model(self) -> SamplingModel:
        offset = self.offset.value
        return self.model._replace(reward=self.model.reward - offset) if offset else self.model

    def train(self, agent: TabularAgent, steps: int) -> None:
        _train(self._centred_model, agent.table, agent.td_rule, self._episode, steps)

    def steps_left(self) -> Floats:
        """The discounted number of steps that follow each state. An offset implies that no episode ends."""
        return np.full(len(self.mdp.states), self.offset.steps_left(0), float)

    def metrics(self) -> dict[str, float]:
        (episodes, returns), (all_episodes, all_returns) = self._reported, self._totals()
        self._reported = all_episodes, all_returns
        mean = (all_returns - returns) / (all_episodes - episodes) if all_episodes > episodes else math.nan
        return {"episodes": all_episodes, "return": mean}

    def _totals(self) -> tuple[int, float]:
        return self.episodes, float(self._episode["return_sum"][0])

    def state(self) -> Arrays:
        return self.offset.state() | named_fields(self._episode)

    def restore(self, state: Arrays) -> None:
        self.offset.restore(state)
        restore_fields(self._episode, state)
        self._reported = self._totals()

    def play(self, policy: TablePolicy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        """As `play_episodes`, for a policy with this model's rows."""
        cumulative, rng = _cumulative(row_probabilities(policy)), _new_episode_state(seed)
        outcomes = np.diff(self.mdp.dynamics.row_start)[policy.chosen[policy.chosen >= 0]]
        deterministic = (outcomes == 1).all()  # then the start fixes the whole episode
        played, size = np.empty(0, EPISODE), first
        while len(played) < count:
            batch = np.empty(min(size, count - len(played)), EPISODE)
            _roll_out(self.model, cumulative, self.discount, rng, batch, np.empty(0, STEP))
            played = np.concatenate([played.view(np.int64), batch.view(np.int64)]).view(EPISODE)
            size = max(1, min(len(played), int(STEPS_PER_BATCH / (1 + batch["length"].mean()))))
            kept = played[:KEPT_STARTS]
            yield Episodes(
                returns=played["return"],
                discounted=played["discounted"],
                lengths=played["length"],
                capped=self.simulator.capped(played["length"], played["last"] == TERMINATED),
                digests=played["start"] * (1.0 if deterministic else np.nan),
                starts=[(state, None) for state in kept["start"].tolist()] if kept["length"].all() else [],
            )

    def record(self, probabilities: Floats, episodes: int | None) -> Iterator[TransitionBatch]:
        """Whole episodes of a policy that takes each row with these probabilities: so many, or one batch."""
        self._check_complete(probabilities)
        cumulative, left = _cumulative(probabilities), episodes or RECORDED_STEPS
        buffer = np.empty(RECORDED_STEPS + self.model.max_length, STEP)
        while left:
            played = np.empty(min(left, RECORDED_STEPS), EPISODE)
            count = _roll_out(self.model, cumulative, self.discount, self._episode, played, buffer)
            ends, left = played["length"][:count].cumsum(), left - count if episodes else 0
            steps, done = buffer[: ends[-1]], np.zeros(ends[-1] + 1, bool)
            done[ends] = True
            terminated = steps["next_state"] == TERMINATED
            yield TransitionBatch.of(
                steps["state"], steps["reward"], steps["next_state"], terminated, done[1:]
            )

    def _check_complete(self, probabilities: Floats) -> None:
        chain = induced_chain(self.mdp.dynamics, probabilities)
        missing = chain.is_terminal() & ~self.mdp.dynamics.is_terminal()
        if missing.any() and (distances(chain, missing)[0][self.model.starts] >= 0).any():
            state = short_repr(self.mdp.states[missing.argmax()])
            raise InputError(
                f"the policy has no action in some states that it reaches. Give it one, as for {state}."
            )


@kernel
def _train(
    model: SamplingModel, table: QTable, td_rule: int | None, episode_state: Array, steps: int
) -> float:
    """Act and learn for some steps. Some start must not be terminal.

    In a large model each step waits on memory. It is a quarter quicker if what comes next is read early, so
    that the waits overlap. The sum of those reads is returned only so that the compiler keeps them.
    """
    model, table, episode = _borrowed_model(model), borrowed_table(table), episode_state[0]
    state, read_early = episode["state"], 0.0
    for _ in range(steps):
        while state == TERMINATED or model.state_start[state] == model.state_start[state + 1]:
            state = model.starts[_draw(model.start_cumulative, 0, len(model.starts), episode)]
        row = nonnegative(select_row(table, state))
        first = nonnegative(model.row_start[row])
        read_early += model.next_state[first] + model.reward[first]
        outcome = _draw(model.cumulative, first, model.row_start[row + 1], episode)
        next_state = int(np.int64(model.next_state[outcome]))
        read_early += model.row_start[rows_of(model.state_start, next_state)[0]]
        learn(table, td_rule, row, model.reward[outcome], next_state)
        episode["return"] += model.undiscounted_reward[outcome]
        episode["length"] += 1
        episode["self_loops"] = (episode["self_loops"] + 1) * (next_state == state)
        absorbed = episode["self_loops"] >= ABSORBED_AFTER and _is_absorbing(
            table.entries[table.state_start[state] : table.state_start[state + 1]]
        )
        state = next_state
        if state == TERMINATED or episode["length"] >= model.max_length or absorbed:
            episode["episodes"] += 1
            episode["return_sum"] += episode["return"]
            state, episode["return"], episode["length"], episode["self_loops"] = TERMINATED, 0.0, 0, 0
    episode["state"] = state
    return read_early


@inner_kernel
def _is_absorbing(entries: Array) -> bool:
    """Many models write an ending as a state that is never left. To cut an episode there loses nothing."""
    for entry in entries:  # noqa: SIM110 (Numba has no generator expressions)
        if entry["has_effect"] or (entry["allowed"] and not entry["visits"]):
            return False
    return True


@kernel
def _roll_out(
    model: SamplingModel, policy: Floats, discount: float, rng_state: Array, episodes: Array, steps: Array
) -> int:
    """Play a fixed policy, given as the cumulative probabilities of its rows. Gives the episodes played.

    If there are `steps`, they are recorded there, and play stops when they might not hold another episode.
    """
    model, policy, rng, used = _borrowed_model(model), borrowed(policy), rng_state[0], 0
    for number in range(len(episodes)):
        if len(steps) and used + model.max_length > len(steps):
            return number
        episode, weight, length = episodes[number], 1.0, 0
        state = episode["start"] = model.starts[_draw(model.start_cumulative, 0, len(model.starts), rng)]
        total = discounted = model.terminal_value[state]
        if model.state_start[state] == model.state_start[state + 1]:
            state = TERMINATED
        while state != TERMINATED and length < model.max_length:
            row = _draw(policy, model.state_start[state], model.state_start[state + 1], rng)
            outcome = _draw(model.cumulative, model.row_start[row], model.row_start[row + 1], rng)
            if len(steps):
                step = steps[used + length]
                step["state"], step["next_state"] = state, model.next_state[outcome]
                step["reward"] = model.reward[outcome]
            total += model.undiscounted_reward[outcome]
            discounted += weight * model.reward[outcome]
            weight = weight * discount if weight > 1e-100 else 0.0  # subnormal numbers are slow
            state, length = np.int64(model.next_state[outcome]), length + 1
        episode["return"], episode["discounted"] = total, discounted
        episode["length"], episode["last"] = length, state
        used += length
    return len(episodes)


@inner_kernel
def _draw(cumulative: Floats, first: int, last: int, rng: np.void) -> int:
    """One of `first` up to `last`, whose probabilities add up to 1, by a binary search without branches."""
    count = last - first
    if count > 1:
        point = cumulative[nonnegative(first)] + uniform(rng)
        while count > 1:
            half = count >> 1
            first += half * (cumulative[nonnegative(first + half)] <= point)
            count -= half
    return nonnegative(first)


@inner_kernel
def _borrowed_model(model: SamplingModel) -> SamplingModel:
    return SamplingModel(
        state_start=borrowed(model.state_start),
        row_start=borrowed(model.row_start),
        cumulative=borrowed(model.cumulative),
        next_state=borrowed(model.next_state),
        reward=borrowed(model.reward),
        undiscounted_reward=borrowed(model.undiscounted_reward),
        starts=borrowed(model.starts),
        start_cumulative=borrowed(model.start_cumulative),
        terminal_value=borrowed(model.terminal_value),
        max_length=model.max_length,
    )
