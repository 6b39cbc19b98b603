"""Where a table's experience comes from: a model that is sampled, or a simulator that is stepped."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from qrover.agents.reward_offset import SAMPLE, RewardOffset
from qrover.agents.tabular.centring import Centring
from qrover.agents.tabular.sampling import (
    EPISODE,
    STEP,
    World,
    follow,
    new_walk,
    practise,
    running_total,
    world_of,
)
from qrover.agents.tabular.spaces import labels_of
from qrover.agents.tabular.student import Knowledge, Student
from qrover.agents.tabular.table import ENDED
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import KEPT_STARTS, Episodes
from qrover.envs.masks import MASK_METHOD
from qrover.envs.simulator import Simulator
from qrover.mdp.env import table_equals_step
from qrover.mdp.model import MDP
from qrover.policies.spaces import Discrete
from qrover.policies.table import CompoundActionPolicy, TablePolicy

STEPS_A_WAVE = 4_000_000


class Source(ABC):
    """It lays out the table's rows, and names its states and actions as the user does.

    With `centre`, the student is given rewards less their offset, and its policy gets that back.
    """

    state_start: Indices
    action: Indices

    def __init__(self, simulator: Simulator, discount: float, seed: int, centre: bool = False) -> None:
        self.simulator, self.discount, self.seed = simulator, discount, seed
        self.walk = new_walk(derive_seed(seed, "training"))
        if mdp := simulator.mdp:
            self.states, self.actions = mdp.states, mdp.actions
        else:
            self.states = labels_of(simulator.observations, "state")
            self.actions = labels_of(simulator.actions, "action")
        self.centring = Centring(RewardOffset(discount, centre), len(self.states))

    def forget(self) -> None:  # noqa: B027
        """Be ready for a new student."""

    @abstractmethod
    def allowed(self) -> Flags | None:
        """A flag for each row, where the masks are known in advance."""

    @abstractmethod
    def teach(self, student: Student, steps: int) -> None:
        """Let the student act and learn for some steps, and tally the episodes in `walk`."""

    @abstractmethod
    def play(self, policy: TablePolicy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        """As `envs.episodes.play`, for a policy that `policy` made."""

    def policy(self, knowledge: Knowledge) -> TablePolicy:
        if self.centring.offset.value:
            baseline = self.centring.baseline().repeat(np.diff(self.state_start))
            knowledge = knowledge._replace(q=knowledge.q + baseline)
        layout = self.states, self.actions, self.state_start, self.action
        if mdp := self.simulator.mdp:
            value, live = mdp.dynamics.terminal_value.copy(), knowledge.chosen >= 0
            value[live] = knowledge.q[knowledge.chosen[live]]
            return TablePolicy(*layout, *knowledge, value=value, cost=mdp.cost)
        if isinstance(space := self.simulator.actions, Discrete) and not space.shape:
            return TablePolicy(*layout, *knowledge)
        policy = CompoundActionPolicy(*layout, *knowledge)
        policy.space = space
        return policy


def sure_chances(policy: TablePolicy) -> Floats:
    """For each row: 1 if it is the one chosen, and otherwise 0."""
    chances = np.zeros(len(policy.q))
    chances[policy.chosen[policy.chosen >= 0]] = 1
    return chances


def known_model(simulator: Simulator) -> MDP | None:
    """The model, if drawing from it is known to be the same as stepping the simulator."""
    if simulator.mdp or not table_equals_step(env := simulator.env) or env.has_wrapper_attr(MASK_METHOD):
        return simulator.mdp
    mdp = MDP.from_env(env)
    sizes = simulator.observations.count, simulator.actions.count
    whole = (mdp.states, mdp.actions) == tuple(map(range, sizes)) and len(mdp.dynamics.action) == np.prod(
        sizes
    )
    return mdp if whole and mdp.start is not None else None


class Sampled(Source):
    def __init__(
        self, simulator: Simulator, mdp: MDP, discount: float, seed: int, centre: bool = False
    ) -> None:
        super().__init__(simulator, discount, seed, centre)
        self.mdp, self.state_start, self.action = mdp, mdp.dynamics.state_start, mdp.dynamics.action
        self.world = world_of(mdp, discount, simulator.max_episode_steps)
        if not np.diff(self.state_start)[self.world.starts].any():
            raise InputError(
                f"{mdp.name} starts in a terminal state, so nothing can be tried. Change its start."
            )
        # A reward of 0 may mark a state that is never left, which is a model's other way to write an ending.
        if (self.world.next_state != ENDED).all() and self.world.reward.all():
            drawn = random_stream(seed, "offset").integers(len(self.world.reward), size=SAMPLE**2)
            self.centring.offset.update(self.world.reward[drawn])

    def allowed(self) -> Flags | None:
        """Where the environment puts a mask in `info`, as Taxi does."""
        mask = getattr(self.simulator.env.unwrapped, "action_mask", None)
        return mask and np.concatenate([mask(state) for state in self.states]) > 0

    @functools.cached_property
    def _centred_world(self) -> World:
        offset = self.centring.offset.value
        return self.world._replace(reward=self.world.reward - offset) if offset else self.world

    def teach(self, student: Student, steps: int) -> None:
        practise(self._centred_world, student.table, student.rule, self.walk, steps)

    def play(self, policy: TablePolicy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        totals, walk, played = running_total(sure_chances(policy)), new_walk(seed), np.empty(0, EPISODE)
        wave = first
        outcomes = np.diff(self.mdp.dynamics.row_start)[policy.chosen[policy.chosen >= 0]]
        certain = 1.0 if (outcomes == 1).all() else np.nan  # then the start fixes the path
        while len(played) < count:
            episodes = np.empty(min(wave, count - len(played)), EPISODE)
            follow(self.world, totals, self.discount, walk, episodes, np.empty(0, STEP))
            played = np.concatenate([played.view(np.int64), episodes.view(np.int64)]).view(EPISODE)
            wave = max(1, min(len(played), int(STEPS_A_WAVE / (1 + episodes["length"].mean()))))
            capped = self.simulator.capped(played["length"], played["last"] == ENDED)
            returns, paths = (played["total"], played["discounted"]), certain * played["start"]
            yield Episodes(*returns, played["length"], capped, paths, self._starts(played))

    def record(self, chances: Floats, episodes: int | None, about: int) -> Iterator[tuple[Array, Flags]]:
        """Batches of a policy's steps, and which of those end an episode: `episodes`, or `about` steps."""
        totals, steps, left = (
            running_total(chances),
            np.empty(about + self.world.limit, STEP),
            episodes or about,
        )
        while left:
            played = np.empty(min(left, about), EPISODE)
            count = follow(self.world, totals, self.discount, self.walk, played, steps)
            ends, left = played["length"][:count].cumsum(), left - count if episodes else 0
            ended = np.zeros(ends[-1] + 1, bool)
            ended[ends] = True
            yield steps[: ends[-1]], ended[1:]

    def _starts(self, played: Array) -> list[tuple[Any, Flags | None]]:
        few = played[:KEPT_STARTS]
        return [(state, None) for state in few["start"].tolist()] if few["length"].all() else []
