"""The replay buffer, and the multi-step transitions that fill it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.envs.rollout import Rollout

LOOKAHEAD_SHARE = 0.75


class Transitions(NamedTuple):
    """A target for each is `reward + discount * value(next_observation)`."""

    observation: Array
    action: Array
    reward: Floats
    discount: Floats  # 0 after a termination
    next_observation: Array
    next_mask: Flags | None


class Lookahead(NamedTuple):
    """Each transition joined with the ones that followed it."""

    reward: Floats
    discount: Floats
    last: Indices  # how many transitions later the final one comes


def transitions_of(rollout: Rollout, discount: float) -> Transitions:
    live = rollout.live
    return Transitions(
        rollout.observation[live],
        rollout.action[live],
        rollout.reward[live],
        discount * ~rollout.terminated[live],
        rollout.next_observation[live],
        None if rollout.next_mask is None else rollout.next_mask[live],
    )


def look_ahead(rollout: Rollout, discount: float, n: int, explored: Flags, xp: Any = np) -> Lookahead:
    """Join up to n steps, for each round and lane.

    A run of steps ends early with its episode, with the rollout, and before an `explored` action, whose
    reward says nothing of the greedy policy.
    """

    def following(x: Any) -> Any:
        return xp.concatenate([x[1:], xp.zeros_like(x[:1])])

    goes_on = ~rollout.ended & following(rollout.live & ~explored)
    place = rollout.live.cumsum().reshape(rollout.live.shape)
    total, carried, last = rollout.reward, discount * ~rollout.terminated, place
    for _ in range(min(n, len(place)) - 1):
        total = rollout.reward + discount * goes_on * following(total)
        carried = xp.where(goes_on, discount * following(carried), carried)
        last = xp.where(goes_on, following(last), last)
    return Lookahead(total, carried, last - place)


def column_shapes(width: int, actions: int, lookahead: bool) -> dict[str, tuple[int, ...]]:
    """What replay keeps of a transition: its own fields, and then those of its lookahead."""
    own = dict(zip(Transitions._fields, [(width,), (), (), (), (width,), (actions,)], strict=True))
    return own | (dict.fromkeys(("total", "carried", "last"), ()) if lookahead else {})


def draw(
    take: Callable[[str, Any], Any], age: Any, added: Any, capacity: int, lookahead: bool, xp: Any = np
) -> Transitions:
    """The transitions that are `age` places older than the newest. `take(name, rows)` reads a column.

    The oldest quarter of experience is replayed without its lookahead. What was greedy long ago may be a
    mistake today, and its rewards would bias the values for as long as they were kept.
    """
    rows = last = (added - 1 - age) % capacity
    reward, discount = take("reward", rows), take("discount", rows)
    if lookahead:
        new = age < added * LOOKAHEAD_SHARE
        last = (rows + new * take("last", rows)) % capacity
        reward = xp.where(new, take("total", rows), reward)
        discount = xp.where(new, take("carried", rows), discount)
    here = take("observation", rows), take("action", rows)
    return Transitions(*here, reward, discount, take("next_observation", last), take("next_mask", last))


class Replay:
    """The latest `capacity` transitions. Memory is used only as it fills."""

    def __init__(self, capacity: int, width: int, dtype: type, actions: int, lookahead: bool) -> None:
        self.capacity, self.added, self.lookahead = capacity, 0, lookahead
        kinds: dict[str, Any] = {
            "observation": dtype,
            "next_observation": dtype,
            "action": "i4",
            "last": "i4",
            "next_mask": bool,
        }
        self.columns: Arrays = {
            name: np.empty((capacity, *shape), kinds.get(name, "f4"))
            for name, shape in column_shapes(width, actions, lookahead).items()
        }

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions, lookahead: Lookahead | None) -> None:
        count = len(transitions.action)
        rows = np.arange(self.added, self.added + count) % self.capacity
        for column, new in zip(self.columns.values(), (*transitions, *(lookahead or ())), strict=True):
            column[rows] = True if new is None else new
        self.added += count

    def shift_rewards(self, amount: float) -> None:
        """Add to every reward. A lookahead does not tell how many it holds, so it falls back to one step."""
        columns = {name: column[: len(self)] for name, column in self.columns.items()}
        columns["reward"][:] = columns["reward"].astype(float) + amount
        if self.lookahead:
            columns["total"][:], columns["carried"][:] = columns["reward"], columns["discount"]
            columns["last"][:] = 0

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        def take(name: str, rows: Indices) -> Array:
            return self.columns[name].take(rows, axis=0)

        return draw(take, rng.integers(len(self), size=shape), self.added, self.capacity, self.lookahead)

    def state(self) -> Arrays:
        filled = {name: column[: len(self)] for name, column in self.columns.items()}
        return filled | {"added": np.array(self.added)}

    def restore(self, state: Arrays) -> None:
        self.added = int(state["added"])
        for name, column in self.columns.items():
            column[: len(self)] = state[name]
