"""A rule: a small decision tree on the user's own columns, and its sentences."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices, unnest
from qrover.core.labels import Label, Labels
from qrover.core.serialization import as_text
from qrover.policies.base import StoredPolicy, named_actions
from qrover.policies.encodings import space_from_json
from qrover.policies.features import Features
from qrover.policies.measured import FitOrigin, MeasuredPolicy
from qrover.policies.spaces import Box, Mask, Space, Values
from qrover.rl.exploration import greedy

MOST_LISTED_AMOUNTS = 8  # in a sentence


class Split(NamedTuple):
    """A state goes right if it has one of the `labels` or, without any, a number above the `threshold`."""

    column: int
    threshold: float = 0.0
    labels: tuple[int, ...] = ()
    blank_right: bool = False
    left: Any = 0  # each side is a `Tree`
    right: Any = 0

    def goes_right(self, cells: Floats) -> Flags:
        if self.labels:
            return np.isin(cells, self.labels)
        return np.where(np.isnan(cells), self.blank_right, cells > self.threshold)


Tree = Split | int  # a leaf is the position of an action, or counts on from those into the `up_to` levels


def map_leaves(tree: Tree, change: Callable[[int], int]) -> Tree:
    """The same splits with other leaves, which are asked for from left to right."""
    if isinstance(tree, Split):
        return tree._replace(left=map_leaves(tree.left, change), right=map_leaves(tree.right, change))
    return change(tree)


def leaves_of(tree: Tree, points: Floats) -> Indices:
    """The leaf that each point reaches."""
    reached, waiting = np.empty(len(points), int), [(tree, np.arange(len(points)))]
    while waiting:
        node, rows = waiting.pop()
        if not isinstance(node, Split):
            reached[rows] = node
        elif len(rows):
            right = node.goes_right(points[rows, node.column])
            waiting += [(node.left, rows[~right]), (node.right, rows[right])]
    return reached


def leaf_count(tree: Tree) -> int:
    return leaf_count(tree.left) + leaf_count(tree.right) if isinstance(tree, Split) else 1


class UpTo(NamedTuple):
    """An order-up-to, or base-stock, level: the amount is what brings the sum of some columns to it."""

    columns: tuple[int, ...]
    level: float


class Condition(NamedTuple):
    """All that the way to a leaf asks of one column."""

    above: float = -math.inf
    at_most: float = math.inf
    blank: bool = True  # whether a blank number meets it
    among: tuple[int, ...] = ()  # if there are none, any label meets it but those `excluded`
    excluded: tuple[int, ...] = ()

    def and_side(self, split: Split, right: bool) -> "Condition":
        if not split.labels:
            return Condition(
                above=max(self.above, split.threshold) if right else self.above,
                at_most=self.at_most if right else min(self.at_most, split.threshold),
                blank=self.blank and split.blank_right == right,
            )
        if not (right or self.among):
            return Condition(excluded=tuple(sorted({*self.excluded, *split.labels})))
        possible = self.among or [x for x in split.labels if x not in self.excluded]
        return Condition(among=tuple(x for x in possible if (x in split.labels) == right))


class Clause(NamedTuple):
    leaf: int
    conditions: dict[int, Condition]  # by column


def _clauses(tree: Tree, conditions: dict[int, Condition]) -> Iterator[Clause]:
    if not isinstance(tree, Split):
        yield Clause(tree, conditions)
        return
    so_far = conditions.get(tree.column, Condition())
    for right, side in ((False, tree.left), (True, tree.right)):
        yield from _clauses(side, conditions | {tree.column: so_far.and_side(tree, right)})


@dataclass(eq=False, repr=False, kw_only=True)
class RulePolicy(MeasuredPolicy):
    """A decision tree. Printing it gives its sentences.

    In place of an action that a mask forbids, it takes the nearest amount, or else the first in its
    `preference`. The `exceptions` are the states of a model in which that happens, so they need no mask.
    """

    kind = "rule"

    features: Features
    actions: Labels
    tree: Tree = 0
    up_to: tuple[UpTo, ...] = ()
    preference: tuple[int, ...] = ()  # all of the actions; by default in their own order
    exceptions: Floats = field(
        default_factory=lambda: np.empty((0, 0))
    )  # points, each followed by its action
    blanks: tuple[int, ...] = ()  # the columns in which blanks were seen, so that the sentences name them
    whole: tuple[int, ...] = ()  # and those that had only whole numbers
    action_name: str = ""  # for actions that are amounts, such as "order"
    space: Space | None = None  # a simulator's, where its actions are more than numbers
    masked: bool = False  # it is for a simulator that gives masks
    cost: bool = False
    origin: FitOrigin | None = None

    @property
    def leaves(self) -> int:
        return leaf_count(self.tree)

    @property
    def substitutes(self) -> bool:
        """Whether its own action is known to be forbidden at times."""
        return self.masked or len(self.exceptions) > 0

    @functools.cached_property
    def amounts(self) -> Floats | None:
        """The actions as numbers, if that is what they are."""
        amounts = None if self.space else self.actions.as_numbers()
        return None if amounts is None or np.isnan(amounts).any() else amounts

    def batch(self, states: Sequence[Label] | Array, mask: Mask = None) -> Values:
        chosen = self.choose(self.features.points(states), self._mask(mask, len(states)))
        if isinstance(self.space, Box):
            return np.array(self.actions.take(chosen), self.space.type).reshape(-1, *self.space.shape)
        return [self.space.values[x] for x in chosen] if self.space else named_actions(self.actions, chosen)

    def sample(self, states: Sequence[Label] | Array, rng: np.random.Generator, mask: Mask = None) -> Values:
        return self.batch(states, mask)

    def chances(self, states: Sequence[Label] | Array, mask: Mask = None) -> Floats:
        chosen = self.choose(self.features.points(states), self._mask(mask, len(states)))
        return (chosen[:, None] == np.arange(len(self.actions))).astype(float)

    def choose(self, points: Floats, mask: Flags | None = None) -> Indices:
        """The position of the action at each point."""
        chosen = self.leaf_actions(leaves_of(self.tree, points), points)
        if len(self.exceptions):
            keys, actions = self._sorted_exceptions
            place = keys.searchsorted(wanted := _row_keys(points)).clip(max=len(keys) - 1)
            chosen = np.where(keys[place] == wanted, actions[place], chosen)
        return chosen if mask is None else self.within(chosen, mask)

    def leaf_actions(self, leaves: Indices, points: Floats) -> Indices:
        """What each point's leaf asks for. An amount is the nearest action, and a blank counts as 0 in it."""
        chosen = leaves.copy()
        for leaf in np.unique(leaves[leaves >= len(self.actions)]).tolist():
            assert self.amounts is not None
            (columns, level), order = self.up_to[leaf - len(self.actions)], self.amounts.argsort()
            wanted = level - np.nansum(points[leaves == leaf][:, list(columns)], axis=1)
            midpoints = (self.amounts[order][1:] + self.amounts[order][:-1]) / 2
            chosen[leaves == leaf] = order[midpoints.searchsorted(wanted, "right")]
        return chosen

    def within(self, chosen: Indices, mask: Flags) -> Indices:
        """The same actions, with substitutes for those that the mask forbids."""
        chosen, forbidden = chosen.copy(), ~mask[np.arange(len(chosen)), chosen]
        if self.amounts is not None:
            distance = abs(self.amounts - self.amounts[chosen[forbidden], None])
        else:
            rank = np.argsort(self.preference or range(len(self.actions)))
            distance = np.tile(rank.astype(float), (int(forbidden.sum()), 1))
        chosen[forbidden] = greedy(-distance, mask[forbidden])
        return chosen

    @functools.cached_property
    def _sorted_exceptions(self) -> tuple[Array, Indices]:
        order = (keys := _row_keys(self.exceptions[:, :-1])).argsort()
        return keys[order], self.exceptions[order, -1].astype(int)

    def clauses(self) -> tuple[list[Clause], int]:
        """Clauses that exclude each other, and the leaf that holds otherwise, which has the most of them."""
        clauses = list(_clauses(self.tree, {}))
        counts = collections.Counter[int]()
        for leaf, asked in clauses:  # a list of what a label is not is the hardest to read
            counts[leaf] += 2 + any(each.excluded for each in asked.values())
        usual = max(sorted(counts), key=counts.__getitem__)
        return sorted((x for x in clauses if x.leaf != usual), key=lambda x: x.leaf), usual

    def sentences(self) -> list[str]:
        """The rule in words, with a line for each clause."""
        clauses, usual = self.clauses()
        lines = [
            f"{self.leaf_text(leaf)} if {' and '.join(map(self._condition_text, asked, asked.values()))}"
            for leaf, asked in clauses
        ]
        lines.append(f"{'otherwise' if clauses else 'always'} {self.leaf_text(usual)}")
        if self._rounds([*(leaf for leaf, _ in clauses), usual]):
            assert self.amounts is not None
            amounts = [f"{x:z.12g}" for x in np.sort(self.amounts)]
            listed = amounts if len(amounts) <= MOST_LISTED_AMOUNTS else [*amounts[:3], "...", amounts[-1]]
            lines.append(f"to reach a level, take the nearest amount of {', '.join(listed)}")
        if self.substitutes:
            order = ", ".join(map(self.leaf_text, self.preference or range(len(self.actions))))
            instead = (
                f"the first that is, of {order}" if self.amounts is None else "the nearest amount that is"
            )
            lines.append(f"where that is not allowed, take {instead}")
        return lines

    def _rounds(self, leaves: list[int]) -> bool:
        """Whether a leaf that fills up to a level may want an amount that is no action."""
        levels = [self.up_to[x - len(self.actions)] for x in leaves if x >= len(self.actions)]
        if self.amounts is None or not levels:
            return False
        gaps, most = (np.diff(np.sort(self.amounts)) != 1).any(), self.amounts.max()
        return any(gaps or level > most or not set(columns) <= set(self.whole) for columns, level in levels)

    def leaf_text(self, leaf: Any) -> str:
        if leaf < len(self.actions):
            action = self.actions[leaf]
            if self.actions.columns:
                return " with ".join(
                    f"{x} {as_text(y)}" for x, y in zip(self.actions.columns, action, strict=True)
                )
            text = as_text(action[0] if isinstance(action, tuple) and len(action) == 1 else action)
            named = self.amounts is not None or self.space or isinstance(action, bool)
            return f"{self.action_name or 'action'} {text}" if named else text
        columns, level = self.up_to[leaf - len(self.actions)]
        total = " + ".join(self.features.names[column] for column in columns)
        if not self.action_name:
            return f"bring {total} up to {level:z.12g}"
        return f"{self.action_name} up to {level:z.12g}" + f" in {total}" * (len(self.features.names) > 1)

    def _condition_text(self, column: int, condition: Condition) -> str:
        name, labels = self.features.names[column], self.features.labels[column]
        if labels:
            listed = labels.take(np.array(condition.among or condition.excluded, int))
            if listed in ([True], [False]) and set(labels) == {True, False}:
                return f"{name} is {bool(listed[0]) == bool(condition.among)}"
            *others, last = ("blank" if x is None else as_text(x) for x in listed)
            options = f"({', '.join(others)} or {last})" if others else last
            return f"{name} is {'not ' * (not condition.among)}{options}"
        above, at_most = condition.above, condition.at_most
        if above >= at_most:
            return f"{name} is blank"
        if above == -math.inf and at_most == math.inf:
            return f"{name} is not blank"
        text = f"{name} > {above:z.15g}"
        if at_most < math.inf:
            text = f"{above:z.15g} < " * (above > -math.inf) + f"{name} <= {at_most:z.15g}"
        if column in self.whole and at_most - above == 1 and at_most.is_integer():
            text = f"{name} is {at_most:z.15g}"
        return f"({text} or blank)" if condition.blank and column in self.blanks else text

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    def __repr__(self) -> str:
        return f"<RulePolicy: {'; '.join(self.sentences())}>"

    def to_stored(self) -> StoredPolicy:
        spec, arrays = self._stored_labels()
        spec |= {name: getattr(self, name) for name in _PLAIN_FIELDS}
        spec |= {"tree": self.tree, "up_to": self.up_to, "space": self.space and self.space.to_json()}
        return StoredPolicy(spec, arrays | {"exceptions": self.exceptions})

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        plain: dict[str, Any] = {x: tuple(y) if isinstance(y := spec[x], list) else y for x in _PLAIN_FIELDS}
        return cls(
            features=Features.from_stored(spec["features"], unnest("features", arrays)),
            actions=Labels.from_stored(spec["actions"], unnest("actions", arrays)),
            tree=_tree_from_json(spec["tree"]),
            up_to=tuple(UpTo(tuple(columns), level) for columns, level in spec["up_to"]),
            exceptions=arrays["exceptions"],
            space=spec["space"] and space_from_json(spec["space"]),
            **plain,
        )


_PLAIN_FIELDS = ("preference", "blanks", "whole", "action_name", "masked", "cost", "origin")


def _tree_from_json(saved: Any) -> Tree:
    if isinstance(saved, int):
        return saved
    column, threshold, labels, blank_right, *sides = saved
    return Split(column, threshold, tuple(labels), blank_right, *map(_tree_from_json, sides))


def _row_keys(points: Floats) -> Array:
    """One sortable value for each row. Adding 0.0 turns -0.0 into 0.0."""
    return np.ascontiguousarray(points + 0.0).view(f"V{8 * points.shape[1]}")[:, 0]
