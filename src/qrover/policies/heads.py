"""From a network's outputs to actions, with a head for each part of an action."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.policies.spaces import Action, Box, Discrete, Space, Values, as_rows
from qrover.rl import Tensor
from qrover.rl.exploration import greedy

LARGEST_EXPONENT = 40.0
GROWTH = 3.0  # a policy gradient moves its outputs by only a few units, and these must span many magnitudes


def log_softmax(logits: Tensor, mask: Tensor, xp: ModuleType = np) -> Tensor:
    """A forbidden action gets a large finite penalty: -inf would turn gradients into NaN."""
    logits = logits if mask is None else xp.where(mask, logits, -1e9)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


class ActionScale(NamedTuple):
    """An output x is the action `centre + radius * x + up * g - down / g`, where g = exp(GROWTH * x).

    From -1 to 1, x spans a bounded range. Towards a missing bound the action grows exponentially, since
    nothing tells its unit.
    """

    box: Box
    centre: Floats
    radius: Floats
    growth: tuple[Floats, Floats] | None  # up and down

    @classmethod
    def of(cls, box: Box, any_unit: bool = True) -> Self:
        """Without `any_unit`, as in early run folders, a range over a million wide is taken as -1 to 1."""
        low, high = box.bounds
        bounded = np.isfinite(high - low) if any_unit else high - low <= 1e6
        start, end = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        centre, radius = (start + end) / 2, (end - start) / 2
        if bounded.all() or not any_unit:
            return cls(box, centre, radius, None)
        up, down = np.isinf(high), np.isinf(low)
        centre = np.select([up & ~down, down & ~up], [low, high], centre)
        share = np.where(up & down, 1 / (2 * GROWTH), 1.0)  # with no bound at all, it is x while x is small
        return cls(box, centre, radius * bounded, (up * share, down * share))

    def __call__(self, outputs: Floats, xp: ModuleType = np) -> Array:
        """Rows of outputs as actions, clipped to their bounds."""
        box, actions = self.box, self.centre + self.radius * outputs
        if self.growth is not None:
            up, down = self.growth
            grown = xp.exp(xp.minimum(xp.maximum(GROWTH * outputs, -LARGEST_EXPONENT), LARGEST_EXPONENT))
            actions = actions + up * grown - down / grown
        actions = xp.minimum(xp.maximum(actions, np.array(box.low)), np.array(box.high))
        return actions.astype(box.type).reshape(len(outputs), *box.shape)

    def inverse(self, actions: Floats) -> Floats:
        """The outputs that give these rows of actions."""
        distance = actions - self.centre
        outputs = distance / np.where(self.radius > 0, self.radius, np.inf)
        if self.growth is None:
            return outputs
        up, down = self.growth
        one_sided = np.sign(up - down) * np.log(np.maximum(np.abs(distance), np.exp(-3 * GROWTH)))
        exponent = np.where(up == down, np.arcsinh(GROWTH * distance), one_sided)
        return np.where(up + down > 0, exponent / GROWTH, outputs)


@dataclass(frozen=True)
class ActionHeads:
    """The outputs are one for each continuous entry, and then a logit for each option of each choice.

    So their number grows with the sum of the parts' sizes, and not with their product. A `joint` head
    instead has one choice, among all the actions of a listed space.
    """

    space: Space
    joint: bool = False
    any_unit: bool = True  # see `ActionScale.of`

    @functools.cached_property
    def continuous(self) -> int:
        return sum(leaf.width for leaf in self.space.leaves if isinstance(leaf, Box))

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        return (self.space.count,) if self.joint else self.space.choices

    @property
    def outputs(self) -> int:
        return self.continuous + sum(self.choices)

    def by_choice(self, options: Tensor) -> Tensor:
        """Logits or flags by row, choice and option. A choice with fewer options repeats its last."""
        if len(set(self.choices)) == 1:
            return options.reshape(len(options), len(self.choices), self.choices[0])
        sizes = np.array(self.choices)[:, None]
        return options[:, sizes.cumsum(0) - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)]

    @functools.cached_property
    def exists(self) -> Flags:
        """Which entries of `by_choice` are options, and not padding."""
        return np.arange(max(self.choices, default=0)) < np.array(self.choices, int)[:, None]

    def choose(self, logits: Floats, mask: Flags | None) -> tuple[Indices, Flags | None]:
        """The best allowed option of each choice, and the options that were allowed, as `by_choice`.

        A mask of joint actions is followed choice by choice: an option is allowed if some allowed action
        has it, together with the options chosen so far.
        """
        if not self.choices:
            return np.empty((len(logits), 0), int), None
        scores = self.by_choice(logits)
        if mask is None or self.joint or not self.space.listed:
            allowed = None if mask is None else self.by_choice(mask)
            return greedy(scores, allowed), allowed
        rows, digits, options, remaining, first = len(mask), [], [], mask.astype(np.float32), 0
        for size in self.choices:
            remaining = remaining.reshape(rows, size, -1)
            options.append(remaining.sum(-1) > 0)
            digits.append(greedy(logits[:, first : first + size], options[-1]).reshape(rows, 1))
            remaining = (digits[-1] == np.arange(size)).astype(np.float32).reshape(rows, 1, size) @ remaining
            first += size
        return np.concatenate(digits, axis=1), self.by_choice(np.concatenate(options, axis=1))

    def joint_probabilities(self, logits: Floats, mask: Flags | None) -> Floats:
        """For one row, the chance of each action of a listed space, where `choose` draws by softmax."""
        allowed, logs = (
            (np.ones(self.choices, bool) if mask is None else mask.reshape(self.choices)),
            np.zeros(()),
        )
        for choice, own in enumerate(np.split(logits, np.cumsum(self.choices)[:-1])):
            options = allowed.any(tuple(range(choice + 1, allowed.ndim)))
            logs = logs[..., None] + log_softmax(own, options)
        return np.exp(logs).ravel()

    def parts(self, continuous: Floats, digits: Indices) -> list[Array]:
        """For each leaf of the space, its part of each action. The heads must not be `joint`."""
        parts, entry, choice = [], 0, 0
        for leaf in self.space.leaves:
            if isinstance(leaf, Discrete):
                own = digits[:, choice : choice + len(leaf.options)] + np.array(leaf.start)
                parts.append(own.reshape(len(own), *leaf.shape))
                choice += len(leaf.options)
            else:
                parts.append(self._scales[leaf](continuous[:, entry : entry + leaf.width]))
                entry += leaf.width
        return parts

    def actions(self, continuous: Floats, digits: Indices) -> list[Action]:
        """As the simulator takes them."""
        if self.joint:
            return [self.space.values[index] for index in digits[:, 0].tolist()]
        columns: list[Values] = []
        for leaf, part in zip(self.space.leaves, self.parts(continuous, digits), strict=True):
            if isinstance(leaf, Discrete):
                columns.append(part.astype(leaf.type) if leaf.shape else part.tolist())
            else:
                columns.append(part)
        if isinstance(self.space, Box | Discrete):
            return list(columns[0])
        return [self.space.from_leaves(iter(row)) for row in zip(*columns, strict=True)]

    def of_actions(self, actions: Values) -> Array:
        """A row for each action: the outputs that give its continuous entries, and then its digits."""
        if self.joint:
            return self.space.indices(actions)[:, None].astype(np.float32)
        continuous, digits = [], []
        for leaf, column in zip(self.space.leaves, self.space.by_leaf(actions), strict=True):
            if isinstance(leaf, Box):
                continuous.append(self._scales[leaf].inverse(as_rows(column, leaf.shape, float)))
            else:
                digits.append(leaf.digits(column))
        return np.hstack([*continuous, *digits], dtype=np.float32)

    def random_actions(self, count: int, mask: Flags | None, rng: np.random.Generator) -> list[Action]:
        digits, _ = self.choose(rng.random((count, sum(self.choices))), mask)
        return self.actions(rng.uniform(-1, 1, (count, self.continuous)), digits)

    @functools.cached_property
    def _scales(self) -> dict[Space, ActionScale]:
        return {
            leaf: ActionScale.of(leaf, self.any_unit) for leaf in self.space.leaves if isinstance(leaf, Box)
        }
