"""A rule for a known model. Every candidate is valued exactly.

By the performance difference lemma (Kakade and Langford, 2002), a rule π loses Σ d_π(s) (V(s) - Q(s, π(s)))
against a policy with the values V and Q, where d_π is the rule's own occupancy. So the search is repeated,
with the states weighted by the occupancies of the rules so far. Later rounds take the Q of the best rule, as
policy iteration does. Last, small changes of the best rules' thresholds and amounts are tried one by one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices, rows_of_states
from qrover.core.seeds import random_stream
from qrover.distillation.search import MOST_CELLS, best_rules, reaches_every_leaf, sample_states, sizes_up_to
from qrover.mdp.model import MDP
from qrover.planning.bellman import q_values
from qrover.planning.occupancy import discounted_visits
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.semi_markov import DiscreteTimeModel
from qrover.planning.solvers import policy_values
from qrover.policies.features import labelled_points
from qrover.policies.rules import RulePolicy, Split, Tree, UpTo, leaves_of

ROUNDS, ROUNDS_IF_LARGE, LARGE_MODEL = 6, 2, 5_000_000  # the last is in outcomes
GUIDING_DISCOUNT = 0.999  # the most at which the search is guided, as totals may be infinite at 1
UNIFORM_SHARE = 0.01  # of the weight is spread over all states, so that the rule makes sense in rare ones too
DISAGREEMENT = 1e-4  # of the typical loss of an action: what it costs at first to differ from the policy
MOST_NEIGHBOURS, NEIGHBOUR_WORK = 200, 30_000_000  # the second is in outcomes, over all that are valued
PRICE_FACTORS = (1.0, 1.2, 1.5, 2.0, 3.0, 6.0, 20.0)


class PolicyValue(NamedTuple):
    """What a policy earns from the start. It is to be maximised."""

    value: float
    error_bound: float
    excess: float = 0.0  # by which its measures pass their limits


class ModelRule(NamedTuple):
    rule: RulePolicy
    chances: Floats  # of the model's rows
    valued: PolicyValue

    @property
    def length(self) -> tuple[bool, int]:
        """A rule that needs substitutes for its actions says less than it seems to, and so is longer."""
        return len(self.rule.exceptions) > 0, self.rule.leaves

    @property
    def rank(self) -> tuple[float, float]:
        return -self.valued.excess, -math.inf if math.isnan(self.valued.value) else self.valued.value


class ModelDistiller:
    """`value_of` takes the chance of each row. `prices` has each constraint's shadow price and limit."""

    def __init__(
        self,
        mdp: MDP,
        model: DiscreteTimeModel,
        names: Sequence[str] | None,
        value_of: Callable[[Floats], PolicyValue],
        prices: Mapping[str, tuple[float, float]],
    ) -> None:
        self.mdp, self.model, self.value_of = mdp, model, value_of
        self.acting = np.flatnonzero(~mdp.dynamics.is_terminal())
        features, self.points = labelled_points(mdp.states, self.acting, mdp.drawing.state_columns)
        self.template = RulePolicy(
            features=features.renamed(names),
            actions=mdp.actions,
            action_name=mdp.drawing.action_name,
            cost=mdp.cost,
        )
        self.discount = min(model.discount, 1 - 1 / (model.horizon or math.inf))
        self.discount = GUIDING_DISCOUNT if self.discount == 1 else self.discount
        self.start = np.full(len(mdp.states), 1 / len(mdp.states)) if mdp.start is None else mdp.start
        self.charge = sum(price * model.measures[name] for name, (price, _) in prices.items())
        self.excess_price = sum(abs(price * limit) for price, limit in prices.values())
        self._values = functools.cache(lambda column: np.unique(self.points[:, column]))
        self.constrained = any(price for price, _ in prices.values())
        self.found: dict[tuple[bytes, bool], ModelRule] = {}  # by their actions, and if any is a substitute

    def rules(
        self, teacher: Floats, goal: PolicyValue, max_leaves: int, tick: Callable[[], object]
    ) -> list[ModelRule]:
        """The rules that were tried. The search stops at one that meets the `goal`."""
        self._iterate(teacher, goal, max_leaves, tick)
        self._local_search(goal, tick)
        return list(self.found.values())

    def _iterate(
        self, teacher: Floats, goal: PolicyValue, max_leaves: int, tick: Callable[[], object]
    ) -> None:
        rng, weight = random_stream(0, "distillation"), self._occupancy(teacher)
        rounds = ROUNDS if self.model.dynamics.size < LARGE_MODEL else ROUNDS_IF_LARGE
        for factor in PRICE_FACTORS if self.constrained else (1.0,):
            q = self._q(teacher, factor)
            for number in range(rounds if factor == 1 else 1):
                guide = self._capped_at(teacher, q) if factor == 1 and number < rounds / 2 else q
                self._search(guide, weight, max_leaves, rng, goal)
                tick()
                best = max(self.found.values(), key=lambda x: x.rank)
                if _is_as_good(best.valued, goal):
                    return
                weight = (weight + self._occupancy(best.chances)) / 2
                if number + 1 >= rounds / 2 and not self.constrained:
                    q = self._q(best.chances, factor)

    def _local_search(self, goal: PolicyValue, tick: Callable[[], object]) -> None:
        """Best-first search. It may pass through rules that break a constraint, at twice the shadow price."""
        budget, tried = (
            min(MOST_NEIGHBOURS, NEIGHBOUR_WORK // self.model.dynamics.size),
            set[tuple[bytes, bool]](),
        )
        while budget > 0 and not any(_is_as_good(x.valued, goal) for x in self.found.values()):
            if not (untried := [key for key in self.found if key not in tried]):
                return
            tried.add(key := max(untried, key=lambda x: self._priority(self.found[x], len(tried))))
            budget -= 1
            for rule in itertools.islice(self._neighbours(self.found[key].rule), budget):
                self._evaluate(rule)
                budget -= 1
            tick()

    def _priority(self, found: ModelRule, turn: int) -> tuple[float, ...]:
        """In turn, the best that keeps the constraints, and the best at their prices."""
        excess = found.valued.excess
        return (found.rank[1] - (excess and 2 * self.excess_price * excess),) if turn % 2 else found.rank

    def _neighbours(self, rule: RulePolicy) -> Iterator[RulePolicy]:
        """The rules in which one threshold or one amount is the next higher or lower."""
        count, amounts = len(rule.actions), rule.amounts
        step = 0.0 if amounts is None or count < 2 else float(np.diff(np.sort(amounts)).min())

        def changed(tree: Tree, by: int) -> Iterator[tuple[Tree, tuple[UpTo, ...]]]:
            if isinstance(tree, Split):
                values = self._values(tree.column)
                place = values.searchsorted(tree.threshold, "right") - 1 + by
                if not tree.labels and 0 <= place < len(values) - 1:
                    yield tree._replace(threshold=float(values[place])), ()
                yield from ((tree._replace(left=x), more) for x, more in changed(tree.left, by))
                yield from ((tree._replace(right=x), more) for x, more in changed(tree.right, by))
            elif tree >= count:
                columns, level = rule.up_to[tree - count]
                yield count + len(rule.up_to), (UpTo(columns, round(level + by * step, 12)),)
            elif amounts is not None:
                order = amounts.argsort().tolist()
                if 0 <= (place := order.index(tree) + by) < count:
                    yield order[place], ()

        for tree, more in itertools.chain(changed(rule.tree, -1), changed(rule.tree, 1)):
            if reaches_every_leaf(tree, self.points):
                yield replace(rule, tree=tree, up_to=rule.up_to + more)

    def best_single_action(self, teacher: Floats) -> ModelRule:
        """Of those that the teacher takes most."""
        dynamics, weight = self.mdp.dynamics, np.zeros(len(self.start))
        weight[self.acting] = self._occupancy(teacher)
        use = np.bincount(dynamics.action, dynamics.for_rows(weight) * teacher, len(self.mdp.actions))
        most = 32 if dynamics.size < LARGE_MODEL / 10 else 3
        rules = [replace(self.template, tree=x) for x in (-use).argsort(kind="stable")[:most].tolist()]
        return max(map(self._evaluate, rules), key=lambda x: x.rank)

    def _occupancy(self, chances: Floats) -> Floats:
        chain = induced_chain(self.model.dynamics, chances)
        visits = discounted_visits(chain, self.discount, self.start)[self.acting]
        return visits / (visits.sum() or 1) + UNIFORM_SHARE / len(visits)

    def _q(self, chances: Floats, price_factor: float) -> Floats:
        """Under constraints, it is the Q of the Lagrangian."""
        dynamics = self.model.dynamics
        dynamics = dynamics._replace(reward=dynamics.reward - price_factor * self.charge)
        return q_values(dynamics, self.discount, policy_values(dynamics, chances, self.discount))

    def _capped_at(self, teacher: Floats, q: Floats) -> Floats:
        """Q such that the teacher's actions are best, which under another criterion they might not be."""
        dynamics = self.mdp.dynamics
        values = dynamics.for_rows(np.bincount(dynamics.row_states(), teacher * q, dynamics.state_count))
        advantage = np.minimum(q - values, 0)
        return advantage - (teacher == 0) * DISAGREEMENT * (-advantage.mean() or 1)

    def _search(
        self, q: Floats, weight: Floats, max_leaves: int, rng: np.random.Generator, goal: PolicyValue
    ) -> None:
        sample, weight = sample_states(weight, len(self.mdp.actions), rng)
        rows = self._rows(sample)
        rules = best_rules(
            self.template, self.points[sample], weight, q[rows], max_leaves, allowed=rows >= 0, exact=True
        )
        small = self.model.dynamics.size < LARGE_MODEL / 10 and max_leaves <= 16
        for size in range(1, max_leaves + 1) if small else sizes_up_to(max_leaves):
            found = self._evaluate(rules[size - 1][0])
            if _is_as_good(found.valued, goal) and not len(found.rule.exceptions):
                break

    def _rows(self, places: Indices) -> Indices:
        """For some of the acting states, the row of each action, or -1."""
        dynamics, states = self.mdp.dynamics, self.acting[places]
        own, _, owner = rows_of_states(dynamics.state_start, states)
        rows = np.full((len(states), len(self.mdp.actions)), -1)
        rows[owner, dynamics.action[own]] = own
        return rows

    def _evaluate(self, rule: RulePolicy) -> ModelRule:
        asked = rule.leaf_actions(leaves_of(rule.tree, self.points), self.points)
        taken, chances = asked.copy(), np.zeros(self.mdp.dynamics.row_count)
        places = np.arange(len(asked))
        for part in np.array_split(places, 1 + len(asked) * len(rule.actions) // MOST_CELLS):
            rows = self._rows(part)
            taken[part] = rule.within(asked[part], rows >= 0)
            chances[rows[np.arange(len(part)), taken[part]]] = 1
        changed = taken != asked
        known = self.found.get(key := (taken.tobytes(), bool(changed.any())))
        if known is None or rule.leaves < known.rule.leaves:
            rule = replace(rule, exceptions=np.column_stack([self.points[changed], taken[changed]]))
            self.found[key] = ModelRule(rule, chances, known.valued if known else self.value_of(chances))
        return self.found[key]


def _is_as_good(one: PolicyValue, other: PolicyValue) -> bool:
    return one.excess <= other.excess and one.value >= other.value - one.error_bound - other.error_bound


def shortest_of_the_best(rules: list[ModelRule]) -> ModelRule:
    best = max(rules, key=lambda x: x.rank)
    return next(
        (x for x in sorted(rules, key=lambda x: x.length) if _is_as_good(x.valued, best.valued)), best
    )


def best_by_leaves(rules: list[ModelRule], chosen: ModelRule) -> dict[int, PolicyValue]:
    """Each size that beats the smaller ones, of the rules that keep the constraints as `chosen` does."""
    found, best = {}, -math.inf
    for each in sorted(rules, key=lambda x: (x.rule.leaves, -x.rank[1])):
        if each.valued.excess <= chosen.valued.excess and each.rank[1] > best:
            found[each.rule.leaves], best = each.valued, each.rank[1] + each.valued.error_bound
    return dict(sorted((found | {chosen.rule.leaves: chosen.valued}).items()))
