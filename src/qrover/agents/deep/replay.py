"""The replay buffer, and the n-step transitions that fill it."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qrover.agents.deep.collector import Trajectories
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.rl import Tensor
from qrover.rl.returns import n_step_return

N_STEP_SHARE = 0.75  # of all experience, the newest, is replayed with its n-step return


class ReplayBatch(NamedTuple):
    """Transitions whose target is `reward + discount * value(next_observation)`."""

    observation: Array
    action: Array
    reward: Floats
    discount: Floats  # 0 after a termination
    next_observation: Array
    next_mask: Flags | None


class NStep(NamedTuple):
    """Each transition joined with those that followed it."""

    n_step_reward: Floats
    n_step_discount: Floats
    n_step_offset: Indices  # how many places later in replay the last of them comes


def one_step_transitions(trajectories: Trajectories, discount: float) -> ReplayBatch:
    valid = trajectories.valid
    return ReplayBatch(
        observation=trajectories.observation[valid],
        action=trajectories.action[valid],
        reward=trajectories.reward[valid],
        discount=discount * ~trajectories.terminated[valid],
        next_observation=trajectories.next_observation[valid],
        next_mask=None if trajectories.next_mask is None else trajectories.next_mask[valid],
    )


def n_step_transitions(
    trajectories: Trajectories, discount: float, n: int, explored: Flags, xp: ModuleType = np
) -> NStep:
    """Join up to n steps, for each time and env.

    A run of steps ends early with its episode, with the trajectories, and before an `explored` action,
    whose reward says nothing of the greedy policy.
    """
    length, n = len(trajectories.valid), min(n, len(trajectories.valid))

    def windows(column: Tensor, count: int) -> list[Tensor]:
        padded = xp.concatenate([column, xp.zeros((count, column.shape[1]), column.dtype)])
        return [padded[ahead : ahead + length] for ahead in range(count)]

    continues = ~trajectories.done & windows(trajectories.valid & ~explored, 2)[1]
    discounts = discount * ~trajectories.terminated
    reward, bootstrap, steps = n_step_return(
        windows(trajectories.reward, n), windows(discounts, n), windows(continues, n), xp
    )
    place = trajectories.valid.cumsum().reshape(trajectories.valid.shape)
    last = xp.take_along_axis(place, xp.arange(length)[:, None] + steps - 1, axis=0)
    return NStep(reward, bootstrap, last - place)


def column_shapes(width: int, actions: int, n_step: bool) -> dict[str, tuple[int, ...]]:
    """What replay keeps of a transition: the fields of `ReplayBatch`, and then those of `NStep`."""
    own = dict(zip(ReplayBatch._fields, [(width,), (), (), (), (width,), (actions,)], strict=True))
    return own | (dict.fromkeys(NStep._fields, ()) if n_step else {})


def batch_at(
    take: Callable[[str, Tensor], Tensor],
    age: Tensor,
    added: Tensor,
    capacity: int,
    n_step: bool,
    xp: ModuleType = np,
) -> ReplayBatch:
    """The transitions that are `age` places older than the newest. `take(name, rows)` reads a column.

    The oldest quarter of experience is replayed one step at a time. What was greedy long ago may be a
    mistake today, and its rewards would bias the values for as long as they were kept.
    """
    rows = last = (added - 1 - age) % capacity
    reward, discount = take("reward", rows), take("discount", rows)
    if n_step:
        new = age < added * N_STEP_SHARE
        last = (rows + new * take("n_step_offset", rows)) % capacity
        reward = xp.where(new, take("n_step_reward", rows), reward)
        discount = xp.where(new, take("n_step_discount", rows), discount)
    return ReplayBatch(
        observation=take("observation", rows),
        action=take("action", rows),
        reward=reward,
        discount=discount,
        next_observation=take("next_observation", last),
        next_mask=take("next_mask", last),
    )


class ReplayBuffer:
    """The latest `capacity` transitions, sampled uniformly (Lin, 1992). Memory is used only as it fills.

    An action is the position of one of the `actions`, or else a row of `continuous` entries. A `linked`
    buffer knows which transition follows each, and so can work out its n-step returns again.
    """

    def __init__(
        self,
        capacity: int,
        width: int,
        dtype: DTypeLike,
        actions: int,
        n_step: bool,
        continuous: int = 0,
        linked: bool = False,
    ) -> None:
        self.capacity, self.added, self.n_step = capacity, 0, n_step
        types: dict[str, DTypeLike] = {
            "observation": dtype,
            "next_observation": dtype,
            "action": "f4" if continuous else "i4",
            "n_step_offset": "i4",
            "link": "i4",
            "next_mask": bool,
        }
        shapes = column_shapes(width, actions, n_step) | ({"action": (continuous,)} if continuous else {})
        shapes |= {"link": ()} if linked and n_step else {}
        self.columns: Arrays = {
            name: np.empty((capacity, *shape), types.get(name, "f4")) for name, shape in shapes.items()
        }

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: ReplayBatch, n_step: NStep | None = None) -> None:
        """Without `n_step`, each transition is replayed alone."""
        count = len(transitions.action)
        if self.n_step and n_step is None:
            n_step = NStep(transitions.reward, transitions.discount, np.zeros(count, int))
        rows = np.arange(self.added, self.added + count) % self.capacity
        for name, new in (transitions._asdict() | (n_step._asdict() if n_step else {})).items():
            self.columns[name][rows] = True if new is None else new
        self.added += count

    def link(self, offsets: Indices) -> None:
        """For the transitions that are added next: how many places later the following step of each comes."""
        self.columns["link"][np.arange(self.added, self.added + len(offsets)) % self.capacity] = offsets

    def relabel(self, rewards_of: Callable[[ReplayBatch], Floats], discount: float) -> Floats:
        """Replace every reward, and give the new ones."""
        columns = {name: column[: len(self)] for name, column in self.columns.items()}
        reward = columns["reward"]
        reward[:] = rewards_of(ReplayBatch._make(columns[name] for name in ReplayBatch._fields))
        if self.n_step:
            total, weight = columns["n_step_reward"], 1.0
            total[:], rows = reward, np.flatnonzero(columns["n_step_offset"])
            ahead, last = rows, (rows + columns["n_step_offset"][rows]) % self.capacity
            while len(rows):
                ahead, weight = (ahead + columns["link"][ahead]) % self.capacity, weight * discount
                total[rows] += weight * reward[ahead]
                rows, ahead, last = (x[ahead != last] for x in (rows, ahead, last))
        return reward

    def shift_rewards(self, amount: float) -> None:
        """Add to every reward. An n-step return does not tell its n, so it falls back to one step."""
        columns = {name: column[: len(self)] for name, column in self.columns.items()}
        columns["reward"][:] = columns["reward"].astype(float) + amount
        if self.n_step:
            columns["n_step_reward"][:], columns["n_step_discount"][:] = (
                columns["reward"],
                columns["discount"],
            )
            columns["n_step_offset"][:] = 0

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> ReplayBatch:
        def take(name: str, rows: Indices) -> Array:
            return self.columns[name].take(rows, axis=0)

        return batch_at(take, rng.integers(len(self), size=shape), self.added, self.capacity, self.n_step)

    def state(self) -> Arrays:
        filled = {name: column[: len(self)] for name, column in self.columns.items()}
        return filled | {"added": np.array(self.added)}

    def restore(self, state: Arrays) -> None:
        self.added = int(state["added"])
        for name, column in self.columns.items():
            column[: len(self)] = state[name]
