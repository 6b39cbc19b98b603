"""The decision tree of each size whose leaves earn the most: Σ weight(s) Q(s, the leaf of s).

Greedy growth does badly on this sum, since a split often pays only together with the next one. So each node
tries a few splits, and dynamic programming shares the leaves between the sides (Kohler, Akrour and Preux,
"Breiman meets Bellman", 2025). Each split is then chosen again with its subtrees held fixed
(Carreira-Perpiñán and Tavallali, "Alternating optimization of decision trees", 2018), and is rounded.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Flags, Floats, Indices
from qrover.policies.rules import RulePolicy, Split, Tree, UpTo, leaf_count, leaves_of, map_leaves

MOST_STATES, MOST_CELLS = 20_000, 4_000_000  # that a search takes; a cell is a state with an action
NUMBER_BINS, LABEL_BINS = 48, 256  # rarer labels share a bin
BEAM, BEAM_IF_LARGE, LARGE_TREE = (4, 2), (2,), 16  # the splits to try, by depth; deeper nodes try one
COMPARED_LEAVES = 5  # in the choice of a node's splits
MOST_ACTIONS, MOST_LEVELS, MOST_STOCKS = 64, 24, 2  # that a leaf may choose from
REFINEMENTS = 3
ROUNDING = 1e-9  # of the loss of the best single leaf
THRESHOLD_TOLERANCE = (
    0.002  # of the same: what a rounder threshold may cost, where the values are only estimates
)


def sizes_up_to(max_leaves: int) -> list[int]:
    """The numbers of leaves that are compared."""
    return [*(x for x in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128) if x < max_leaves), max_leaves]


def sample_states(weight: Floats, actions: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """As many states as a search takes, by priority sampling, and weights that keep every sum unbiased."""
    most, states = max(min(MOST_STATES, MOST_CELLS // actions), 100), np.flatnonzero(weight)
    if len(states) <= most:
        return states, weight[states]
    priority = weight[states] / (1 - rng.random(len(states)))
    order = np.argpartition(-priority, most)
    kept = np.sort(states[order[:most]])
    return kept, np.maximum(weight[kept], priority[order[most]])


def reaches_every_leaf(tree: Tree, points: Floats) -> bool:
    numbered = map_leaves(tree, functools.partial(next, itertools.count()))
    return len(np.unique(leaves_of(numbered, points))) == leaf_count(tree)


def best_rules(
    template: RulePolicy,
    points: Floats,
    weight: Floats,
    q: Floats,
    max_leaves: int,
    *,
    allowed: Flags | None = None,
    exact: bool = False,
) -> list[tuple[RulePolicy, float]]:
    """For each number of leaves from 1, the best rule with at most so many, and its weighted mean of `q`.

    `q` has a row for each point and a column for each action. The rules are like the `template`. Where `q` is
    `exact`, no value is given up for a rounder threshold.
    """
    best = (q if allowed is None else np.where(allowed, q, -np.inf)).argmax(axis=1)
    weight, states = weight / weight.sum(), np.arange(len(q))
    loss = q[states, best][:, None] - q
    popularity = np.bincount(best, weight, q.shape[1])
    blanks = tuple(np.flatnonzero(np.isnan(points).any(axis=0)).tolist())
    whole = tuple(np.flatnonzero(~(points % 1 > 0).any(axis=0)).tolist())
    order = (-popularity).argsort(kind="stable")
    rule = replace(template, up_to=_levels(template, points, weight, best), blanks=blanks, whole=whole)
    rule = replace(rule, preference=tuple(order.tolist()) if allowed is not None else ())
    leaves = np.append(np.sort(order[:MOST_ACTIONS]), np.arange(len(rule.up_to)) + q.shape[1])

    def losses(leaf: int) -> Floats:
        asked = rule.leaf_actions(np.full(len(q), leaf), points)
        taken = asked if allowed is None else rule.within(asked, allowed)
        # Of leaves that earn the same, one that needs no substitutes is the easier to read.
        return loss[states, taken] + (taken != asked) * slight

    slight = 1e-6 * float(weight @ np.where(True if allowed is None else allowed, loss, 0).mean(axis=1))
    earned = -weight[:, None] * np.column_stack([losses(leaf) for leaf in leaves.tolist()])
    search = _Search(rule, points, weight, earned, ROUNDING if exact else THRESHOLD_TOLERANCE)
    most = float(weight @ q[states, best])
    return [
        (replace(rule, tree=map_leaves(x.tree, leaves.item)), most + x.value)
        for x in search.trees(max_leaves)
    ]


def _levels(rule: RulePolicy, points: Floats, weight: Floats, best: Indices) -> tuple[UpTo, ...]:
    """Order-up-to levels, for the columns that the best amounts seem to fill up."""
    if (amounts := rule.amounts) is None or len(amounts) < 3:
        return ()
    if np.count_nonzero(ordering := amounts[best] > amounts.min()) < 2:
        return ()
    cells, amount, weight = np.nan_to_num(points[ordering]), amounts[best[ordering]], weight[ordering]
    numbers = [j for j, labels in enumerate(rule.features.labels) if labels is None and np.ptp(cells[:, j])]

    def reached(columns: tuple[int, ...]) -> Floats:
        return amount + cells[:, list(columns)].sum(axis=1)

    def variance(columns: tuple[int, ...]) -> float:
        return float(np.cov(reached(columns), aweights=weight, ddof=0))

    stocks: list[tuple[int, ...]] = [()]
    while more := [(*stocks[-1], j) for j in numbers if j not in stocks[-1]]:  # forward selection
        if not variance(columns := min(more, key=variance)) < variance(stocks[-1]):
            break
        stocks.append(columns)
    found, unit = [], 10.0 ** math.floor(math.log10(np.diff(np.unique(amounts)).min()) + 1e-9)
    for columns in dict.fromkeys([*stocks[1:MOST_STOCKS], *stocks[1:][-1:]]):
        levels, code = np.unique((reached(columns) / unit).round(), return_inverse=True)
        usual = levels[(-np.bincount(code, weight)).argsort(kind="stable")[:MOST_LEVELS]]
        near = list(dict.fromkeys([*usual[:1], usual[0] - 1, usual[0] + 1, *usual]))
        found += [UpTo(tuple(sorted(columns)), round(float(x * unit), 12)) for x in near]
    return tuple(found)


class _Found(NamedTuple):
    value: float
    tree: Tree


class _Column(NamedTuple):
    """The last of its `bins` is for blanks, or for the rare labels."""

    bins: Indices
    edges: Floats | None  # for numbers: the highest of each bin but the last two
    labels: Indices | None  # the label of each bin but the last


class _Search:
    """`earned` is 0 or less, for each point and each choice of a leaf. Its columns stand for the leaves."""

    def __init__(
        self, rule: RulePolicy, points: Floats, weight: Floats, earned: Floats, slack: float
    ) -> None:
        self.points, self.weight, self.earned = points, weight, earned
        self.single_loss = float(earned.max(axis=1).sum() - earned.sum(axis=0).max())
        self.rounding, self.slack = ROUNDING * self.single_loss, slack * self.single_loss
        self.columns, self.codes, self.bins = list[_Column](), np.empty(points.shape, np.int32), 0
        for column, (cells, labels) in enumerate(zip(points.T, rule.features.labels, strict=True)):
            edges = common = None
            if labels:
                known = cells >= 0
                shares = np.bincount(cells[known].astype(int), weight[known])
                common = (-shares).argsort(kind="stable")[:LABEL_BINS]
                code = np.full(len(labels) + 1, count := len(common))  # the last is for an unknown label
                code[common] = np.arange(count)
                code = code[cells.astype(int)]
            else:
                edges = _edges(cells, weight)
                code = np.where(np.isnan(cells), count := len(edges) + 1, edges.searchsorted(cells))
            self.codes[:, column] = code + self.bins
            self.columns.append(_Column(np.arange(count + 1) + self.bins, edges, common))
            self.bins += count + 1
        # A split cuts an order of a column's bins in two. Blanks may come last or first.
        self.number_orders = [
            (column, np.roll(own.bins, shift))
            for column, own in enumerate(self.columns)
            if own.edges is not None
            for shift in range(1 + (column in rule.blanks))
        ]

    def trees(self, max_leaves: int) -> list[_Found]:
        """A first search without a beam tells which losses are too small to be worth a leaf."""
        rows = np.arange(len(self.points))
        found = self._grown(rows, max_leaves, (), self.single_loss / (20 * max_leaves))
        left = float(self.earned.max(axis=1).sum()) - found[-1].value
        if left > self.rounding or len(found) > 2:
            beam = BEAM if max_leaves <= LARGE_TREE else BEAM_IF_LARGE
            found = self._grown(rows, max_leaves, beam, left / (4 * max_leaves))
        by_size, compared = (
            [found[0]] * max_leaves,
            {*sizes_up_to(max_leaves), *range(LARGE_TREE), len(found)},
        )
        for size, (_, tree) in enumerate(found[1:], 2):
            for _ in range(REFINEMENTS * (size in compared)):
                tree, earlier = self._refined(tree, rows), tree
                if tree == earlier:
                    break
            refined = _Found(float(self._earned_by(tree, rows).sum()), tree)
            for place in range(leaf_count(tree) - 1, max_leaves):
                if refined.value > by_size[place].value + self.rounding:
                    by_size[place] = refined
        return by_size

    def _grown(self, rows: Indices, leaves: int, beam: Sequence[int], least_loss: float) -> list[_Found]:
        """The best tree of these rows for each number of leaves from 1, for as long as more of them help."""
        earned = self.earned[rows]
        totals = earned.sum(axis=0)
        found = [_Found(float(totals.max()), int(totals.argmax()))]
        if leaves == 1 or earned.max(axis=1).sum() - found[0].value <= max(least_loss, self.rounding):
            return found
        compared = earned[:, _complementary(earned, int(totals.argmax()))]
        for split in self._splits(rows, compared, beam[0] if beam and leaves > 2 else 1):
            right = split.goes_right(self.points[rows, split.column])
            sides = (self._grown(rows[side], leaves - 1, beam[1:], least_loss) for side in (~right, right))
            lefts, rights = sides
            found += found[-1:] * (min(len(lefts) + len(rights), leaves) - len(found))
            for i, one in enumerate(lefts):
                for j, other in enumerate(rights[: leaves - i - 1]):
                    if (value := one.value + other.value) > found[i + j + 1].value + self.rounding:
                        found[i + j + 1] = _Found(value, split._replace(left=one.tree, right=other.tree))
        for size in range(1, len(found)):
            found[size] = max(found[size - 1], found[size], key=lambda x: x.value)
        return found

    def _splits(self, rows: Indices, earned: Floats, count: int) -> list[Split]:
        """In turn, the splits that earn the most at once, and those that best gather what is left to gain.

        The first column of `earned` is for the present leaf, and the second for the most promising other.
        """
        width, codes = earned.shape[1], self.codes[rows]
        starts = np.arange(0, codes.size + 1, codes.shape[1], dtype=np.int32)
        members = sparse.csc_array((np.ones(codes.size), codes.ravel(), starts), (self.bins, len(rows)))
        gain = earned[:, 1:] - earned[:, :1]
        sums = members @ np.column_stack([gain, np.maximum(gain, 0), self.weight[rows], np.ones(len(rows))])
        orders = [*self.number_orders, *self._label_orders(sums)]
        sizes = [len(order) for _, order in orders]
        first, total = np.cumsum([0, *sizes]), sums[orders[0][1]].sum(axis=0)
        left = sums[np.concatenate([order for _, order in orders])].cumsum(axis=0)
        left -= np.arange(len(orders)).repeat(sizes)[:, None] * total
        both, k = np.stack([left, total - left]), width - 1
        immediate_gain = both[..., :k].max(axis=2, initial=0).sum(axis=0)
        variance_reduction = (
            (both[..., k:-2] ** 2).sum(axis=2) / np.maximum(both[..., -2], 1e-12 * total[-2])
        ).sum(0)
        usable = (both[..., -1] > 0.5).all(axis=0)

        def ranked(score: Floats, least: float) -> Iterator[Split]:
            score, seen = np.where(usable, score, -1.0), set()
            tops = np.maximum.reduceat(score, first[:-1])
            for scan in (-tops).argsort(kind="stable")[: np.count_nonzero(tops > least)].tolist():
                if (column := orders[scan][0]) not in seen:
                    seen.add(column)
                    cut = int(score[first[scan] : first[scan + 1]].argmax()) + 1
                    yield self._split_at(column, orders[scan][1], cut, sums[:, -1] > 0)

        found: dict[Split, None] = {}
        criteria = [
            ranked(immediate_gain, max(total[:k].max(initial=0), 0) + self.rounding),
            ranked(variance_reduction, -0.5),
        ]
        for turn in range(2 * count):
            if len(found) < count and (split := next(criteria[turn % 2], None)):
                found[split] = None
        return list(found)

    def _label_orders(self, sums: Floats) -> Iterator[tuple[int, Indices]]:
        """By what the most promising other leaf gains, which is the best order for two leaves."""
        for column, own in enumerate(self.columns):
            if own.labels is not None:
                gain, weight = sums[own.bins, 0], sums[own.bins, -2]
                yield column, own.bins[(gain / np.maximum(weight, 1e-300)).argsort(kind="stable")]

    def _split_at(self, column: int, order: Indices, cut: int, filled: Flags) -> Split:
        bins, edges, labels = self.columns[column]
        if edges is not None:
            blank_right = bool(order[0] == bins[0])
            threshold = np.concatenate([[-math.inf], edges, [math.inf]])[cut - (not blank_right)]
            if threshold == -math.inf:  # blanks against numbers, the other way round
                return Split(column, math.inf, blank_right=True)
            return Split(column, float(threshold), blank_right=blank_right)
        assert labels is not None
        sides = [side[filled[side]] for side in (order[cut:], order[:cut])]
        listed = min(sides, key=lambda side: math.inf if bins[-1] in side else len(side))
        return Split(column, labels=tuple(sorted(labels[listed - bins[0]].tolist())))

    def _earned_by(self, tree: Tree, rows: Indices) -> Floats:
        return self.earned[rows, leaves_of(tree, self.points[rows])]

    def _refined(self, tree: Tree, rows: Indices) -> Tree:
        if not isinstance(tree, Split):
            return int(self.earned[rows].sum(axis=0).argmax())
        by_side = np.column_stack([self._earned_by(side, rows) for side in (tree.left, tree.right)])
        gain = by_side[:, 1] - by_side[:, 0]

        def rightward(split: Split) -> Flags:
            return split.goes_right(self.points[rows, split.column])

        for other in self._splits(rows, by_side, 1):
            new, now = gain @ rightward(other), gain @ rightward(tree) + self.rounding
            if new > max(now, gain.sum() - new):
                tree = other._replace(left=tree.left, right=tree.right)
            elif gain.sum() - new > now:
                tree, gain = other._replace(left=tree.right, right=tree.left), -gain
        if not tree.labels and tree.threshold < math.inf:
            tree = self._with_round_threshold(tree, self.points[rows, tree.column], gain)
        if (to_right := rightward(tree)).all() or not to_right.any():
            return self._refined(tree.right if to_right[0] else tree.left, rows)
        left, right = self._refined(tree.left, rows[~to_right]), self._refined(tree.right, rows[to_right])
        return left if left == right else tree._replace(left=left, right=right)

    def _with_round_threshold(self, split: Split, cells: Floats, gain: Floats) -> Split:
        """The number with the fewest digits that gains as much as the best threshold, but for the slack."""
        known = ~np.isnan(cells)
        values, code = np.unique(cells[known], return_inverse=True)
        if len(values) < 2:
            return split
        lost = np.bincount(code, gain[known]).cumsum()[:-1]  # by sending all up to each value to the left
        best = float(values[lost.argmin()])
        coarsest = math.ceil(math.log10(max(abs(values[0]), abs(values[-1]))))
        for power in range(coarsest, coarsest - 17, -1):
            near = [
                round(whole(best / 10.0**power) * 10.0**power, -power) for whole in (math.floor, math.ceil)
            ]
            places = values.searchsorted(near, "right") - 1
            # The 0.4 of a float32 column is a little above 0.4, and that must not decide its side.
            inside = [
                (lost[at], x)
                for x, at in zip(near, places, strict=True)
                if 0 <= at < len(lost) and np.float32(x) != np.float32(values[at + 1])
            ]
            if inside and min(inside)[0] <= lost.min() + self.slack:
                best = min(inside)[1]
                break
        if known.all():  # a blank that comes later goes with the greater part
            split = split._replace(blank_right=bool(np.mean(cells > best) > 0.5))
        return split._replace(threshold=float(best))


def _edges(cells: Floats, weight: Floats) -> Floats:
    """Between all values if they are few. Otherwise half of them go by weight, and half by rank."""
    values, code = np.unique(cells[~np.isnan(cells)], return_inverse=True)
    if len(values) <= NUMBER_BINS:
        return values[:-1]
    shares = np.arange(1, NUMBER_BINS // 2) / (NUMBER_BINS // 2)
    below = np.bincount(code, weight[~np.isnan(cells)]).cumsum()
    places = np.append(below.searchsorted(shares * below[-1]), ((shares - 0.5 * shares[0]) * len(values)))
    return values[np.unique(places.astype(int).clip(max=len(values) - 2))]


def _complementary(earned: Floats, first: int) -> list[int]:
    """Columns of which each adds the most to the best of those before it."""
    chosen, best = [first], earned[:, first]
    while len(chosen) < min(COMPARED_LEAVES, earned.shape[1]):
        added = np.maximum(earned - best[:, None], 0).sum(axis=0)
        if not added.any():
            break
        chosen.append(int(added.argmax()))
        best = np.maximum(best, earned[:, chosen[-1]])
    return chosen
