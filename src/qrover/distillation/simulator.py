"""A rule for a simulator, by VIPER (Bastani, Pu and Solar-Lezama, 2018).

The rules play, and the policy says what it would have done in the states that they reach. Each state counts
for what a wrong action loses there by the policy's own Q-values. While the rules earn less than the policy,
random changes of their thresholds are then tried. The rule is chosen by its returns.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.objective import signed
from qrover.core.seeds import derive_seed, random_stream
from qrover.distillation.search import best_rules, reaches_every_leaf, sample_states, sizes_up_to
from qrover.envs.evaluation import batch_policy, new_episode, play_episodes
from qrover.envs.rollout import copied
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.features import observed_features
from qrover.policies.neural import ActorPolicy, FactoredPolicy
from qrover.policies.rules import RulePolicy, Split, Tree, leaf_count
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Action, Box, Observation, hashable
from qrover.policies.table import TablePolicy

ROUNDS, STEPS_PER_ROUND, EPISODES_AT_ONCE = 8, 4_000, 8
TRIAL_EPISODES, FINAL_EPISODES, FINALISTS = 8, 48, 2  # the finalists are of each size
MOST_COLUMNS, MOST_LISTED_ACTIONS = 1_000, 2_000
CONTINUOUS_ACTIONS = 16  # that leaves choose from
DISAGREEMENT = 0.2  # of the mean loss of a wrong action is added to each, as learned Q-values are noisy
LOCAL_TRIALS, PARENTS = 80, 3  # so many changes are tried, each to one of the best few rules
THRESHOLD_STEP = 0.1  # the share of a node's states that a change typically sends the other way
ENOUGH_AS_GOOD = 4  # rules that match the policy in their trials, since some do so by luck
RETURN_TOLERANCE = 0.005  # of the range of the rules' returns


class Experience(NamedTuple):
    """States that were reached, and the policy's action in each."""

    observations: list[Observation]
    masks: list[Flags]
    actions: list[Action]


class SimulatorDistiller:
    def __init__(
        self, simulator: Simulator, teacher: Policy, names: Sequence[str] | None, seed: int, discount: float
    ) -> None:
        space = simulator.actions
        if not (isinstance(space, Box) or 0 < space.count <= MOST_LISTED_ACTIONS):
            raise InputError(
                f"A rule needs up to {MOST_LISTED_ACTIONS:,} actions or one array of continuous ones, and "
                f"{simulator.name} has neither. Export the policy itself."
            )
        if sum(x.width for x in simulator.observations.leaves if isinstance(x, Box)) > MOST_COLUMNS:
            raise InputError(
                f"An observation of {simulator.name} has over {MOST_COLUMNS:,} numbers, of which a "
                "rule would "
                "read a few. Wrap it to give measurements that a person can name."
            )
        if names is not None and getattr(simulator.observations, "keys", None):
            raise InputError(
                f"The parts of an observation of {simulator.name} have names already. Leave out names."
            )
        self.simulator, self.teacher, self.seed, self.discount = simulator, teacher, seed, discount
        self.rng = random_stream(seed, "distillation")
        self.ask = batch_policy(teacher, simulator, self.rng)
        self.episodes = 0
        self.trials: dict[str, tuple[float, RulePolicy]] = {}  # with their mean returns, by their text
        first = self._play(None)
        self.template = RulePolicy(
            features=observed_features(first.observations, named_parts=True).renamed(names),
            actions=self._actions(first.actions),
            space=space if isinstance(space, Box) or not isinstance(space.values[0], int) else None,
        )
        self.batches = [self._as_arrays(first)]

    def rules(self, max_leaves: int, tick: Callable[[], object]) -> tuple[list[RulePolicy], RulePolicy]:
        """The best rule of each size from one leaf, and the smallest of them that is as good as any."""
        for rule in self._single_actions():
            self._trial(rule)
        goal = self._returns(self.teacher, "trials", TRIAL_EPISODES).mean()
        self._imitate(max_leaves, goal, tick)
        self._local_search(goal, tick)
        best: dict[int, tuple[float, RulePolicy]] = {}
        for leaves in sorted({rule.leaves for _, rule in self.trials.values()}):
            own = sorted(
                (x for x in reversed(self.trials.values()) if x[1].leaves == leaves), key=lambda x: -x[0]
            )
            scored = [(self._returns(x, "choice", FINAL_EPISODES).mean(), x) for _, x in own[:FINALISTS]]
            best[leaves] = max(scored, key=lambda x: x[0])
            tick()
        means = np.array([mean for mean, _ in best.values()])
        rules = [rule for _, rule in best.values()]
        return rules, rules[int(np.argmax(means >= means.max() - RETURN_TOLERANCE * np.ptp(means)))]

    def _trial(self, rule: RulePolicy) -> float:
        if str(rule) not in self.trials:
            self.trials[str(rule)] = self._returns(rule, "trials", TRIAL_EPISODES).mean(), rule
        return self.trials[str(rule)][0]

    def _has_met(self, goal: float) -> bool:
        return sum(x >= goal for x, _ in self.trials.values()) >= ENOUGH_AS_GOOD

    def _imitate(self, max_leaves: int, goal: float, tick: Callable[[], object]) -> None:
        sizes = sizes_up_to(max_leaves)
        for number in range(ROUNDS):
            found = self._search(max_leaves)
            for size in sizes:
                if self._trial(found[size - 1]) >= goal and number % 2:
                    break  # larger ones are tried every other round
            tick()
            if number >= ROUNDS // 2 - 1 and self._has_met(goal):
                return
            player = found[sizes[-1 - number % min(len(sizes), 3)] - 1]
            self.batches.append(self._as_arrays(self._play(player)))

    def _local_search(self, goal: float, tick: Callable[[], object]) -> None:
        points = np.concatenate([points for points, _, _ in self.batches])
        for _ in range(LOCAL_TRIALS):
            ranked = sorted((x for x in self.trials.values() if x[1].leaves > 1), key=lambda x: -x[0])
            if not ranked or self._has_met(goal):
                return
            _, rule = ranked[self.rng.integers(min(len(ranked), PARENTS))]
            if reaches_every_leaf(tree := self._perturbed(rule.tree, points), points):
                self._trial(replace(rule, tree=tree))
            tick()

    def _perturbed(self, tree: Tree, points: Floats) -> Tree:
        """With the threshold of one random split moved. The `points` are those that reach the tree."""
        assert isinstance(tree, Split)
        cells, place = points[:, tree.column], self.rng.integers(1, leaf_count(tree)) - leaf_count(tree.left)
        if place < 0:
            return tree._replace(left=self._perturbed(tree.left, points[~tree.goes_right(cells)]))
        if place > 0:
            return tree._replace(right=self._perturbed(tree.right, points[tree.goes_right(cells)]))
        if tree.labels or not len(cells := cells[np.isfinite(cells)]) or not cells.std():
            return tree
        share = np.clip(np.mean(cells <= tree.threshold) + THRESHOLD_STEP * self.rng.normal(), 0, 1)
        digits = 1 - int(np.floor(np.log10(cells.std())))
        return tree._replace(threshold=round(float(np.quantile(cells, share, method="lower")), digits) + 0.0)

    def _single_actions(self) -> list[RulePolicy]:
        """Those that the policy takes most, or all that a leaf may take of continuous ones."""
        taken = np.concatenate([q.argmax(axis=1) for _, q, _ in self.batches])
        masked = not all(allowed.all() for *_, allowed in self.batches)
        commonest = (-np.bincount(taken, minlength=len(self.template.actions))).argsort(kind="stable")
        return [
            replace(self.template, tree=x, masked=masked) for x in commonest[:CONTINUOUS_ACTIONS].tolist()
        ]

    def _returns(self, policy: Policy, purpose: str, count: int) -> Floats:
        """All policies meet the same episodes."""
        seed = derive_seed(self.seed, f"distillation {purpose}")
        *_, episodes = play_episodes(self.simulator, policy, seed, count, self.discount)
        return episodes.discounted

    def _search(self, max_leaves: int) -> list[RulePolicy]:
        points, q, allowed = map(np.concatenate, zip(*self.batches, strict=True))
        loss = np.where(allowed, -q, 0).max(axis=1)
        # Sampling by the loss keeps the states that matter. The weights undo it, as `q` has the loss too.
        chance = loss + loss.mean() + 1e-300
        kept, weight = sample_states(chance, q.shape[1], self.rng)
        masks = None if allowed.all() else allowed[kept]
        found = best_rules(
            self.template, points[kept], weight / chance[kept], q[kept], max_leaves, allowed=masks
        )
        return [replace(rule, masked=masks is not None) for rule, _ in found]

    def _play(self, rule: RulePolicy | None) -> Experience:
        """Whole episodes of the rule, or else of the policy."""
        simulator, seen = self.simulator, Experience([], [], [])
        by_rule = rule and batch_policy(rule, simulator, self.rng)

        def act(observations: list[Observation], masks: Flags | None) -> Sequence[Action]:
            advised = self.ask(observations, masks)
            seen.observations.extend(map(copied, observations))
            seen.actions.extend(advised)
            seen.masks.extend([np.ones(1, bool)] * len(advised) if masks is None else masks.copy())
            return by_rule(observations, masks) if by_rule else advised

        while len(seen.actions) < STEPS_PER_ROUND:
            count = 1 if self.teacher.has_memory else EPISODES_AT_ONCE
            with new_episode(self.teacher):
                seed = derive_seed(self.seed, "distillation") + self.episodes
                rollout = simulator.evaluation_rollout(seed, count)
                for _ in rollout.run(rollout.acting_by(act), 4 * STEPS_PER_ROUND):
                    pass
            self.episodes += count
        return seen

    def _actions(self, taken: list[Action]) -> Labels:
        """For continuous actions, the centres of k-means, each entry with three digits of its spread."""
        if not isinstance(space := self.simulator.actions, Box):
            return Labels(map(hashable, space.values))
        from scipy.cluster.vq import kmeans

        rows = np.array(taken, float).reshape(len(taken), -1)
        distinct = np.unique(rows, axis=0)
        if len(distinct) > CONTINUOUS_ACTIONS:
            distinct = kmeans(rows, self.rng.permutation(distinct)[:CONTINUOUS_ACTIONS])[0]
        spreads = np.where(np.ptp(rows, axis=0) > 0, np.ptp(rows, axis=0), abs(rows[0]) / 1000)
        rounded = [
            x.round(2 - int(np.floor(np.log10(y or 1)))) for x, y in zip(distinct.T, spreads, strict=True)
        ]
        return Labels(np.unique(np.transpose(rounded).clip(*space.bounds) + 0.0, axis=0))

    def _as_arrays(self, seen: Experience) -> tuple[Floats, Floats, Flags]:
        """The points, each action's advantage over the policy's, and which are allowed."""
        actions, rows = self.template.actions, np.arange(len(seen.actions))
        allowed = np.array([np.broadcast_to(mask, len(actions)) for mask in seen.masks])
        points = self.template.features.points(seen.observations)
        if isinstance(self.simulator.actions, Box):
            taken = np.array(seen.actions, float).reshape(len(rows), 1, -1)
            return points, -((taken - np.array(list(actions))) ** 2).sum(axis=2), allowed
        chosen: Indices = actions.indices(list(map(hashable, seen.actions)), "action")
        q = self._q_values(seen.observations)
        with np.errstate(invalid="ignore"):
            loss = np.maximum(q[rows, chosen][:, None] - q, 0)
        loss = np.where(np.isfinite(loss), loss, loss[np.isfinite(loss)].max(initial=0))
        wrong = chosen[:, None] != np.arange(len(actions))
        return points, -loss - wrong * (DISAGREEMENT * loss.mean() or 1.0), allowed

    def _q_values(self, observations: list[Observation]) -> Floats:
        """An actor's logits stand in for them. A policy that has neither is copied by agreement alone."""
        teacher, actions = self.teacher, self.template.actions
        if isinstance(teacher, TablePolicy) and teacher.actions == actions:
            known = teacher.states.find_all(states := list(map(hashable, observations))).min() >= 0
            if known:
                q = {state: teacher.q_values(state) for state in set(states)}
                return signed(np.array([q[state] for state in states]), teacher.cost)
        if isinstance(teacher, ScoringPolicy) and not (
            teacher.has_memory or isinstance(teacher, FactoredPolicy)
        ):
            if isinstance(teacher, ActorPolicy):
                return teacher.scores(teacher.observations.encode(observations)).astype(float)
            return np.array([teacher.q_values(observation) for observation in observations], float)
        return np.zeros((len(observations), len(actions)))
