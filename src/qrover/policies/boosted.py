"""The policy of boosted trees that were fitted to a log, and their model of past practice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.policies.base import Policy, StoredPolicy, checked_mask, named_actions, sample_categorical
from qrover.policies.features import Features
from qrover.policies.trees import Ensemble, Quantiser
from qrover.rl.exploration import greedy

FORBIDDEN = -1e30  # as a logit


@dataclass(frozen=True, eq=False)
class ActionGroups:
    """Neighbouring actions that are advised as one. Unless there are very many, each is its own group."""

    group: Indices  # for each action
    share: Floats  # of its group's rows
    central: Floats  # from 0 to 1, and highest for the action that stands for its group

    @classmethod
    def single(cls, actions: int) -> Self:
        return cls(np.arange(actions), np.ones(actions), np.zeros(actions))

    def totals(self, by_action: Floats) -> Floats:
        return by_action @ (self.group[:, None] == np.arange(self.group.max() + 1)).astype(by_action.dtype)

    def allowed(self, mask: Flags | None) -> Flags | None:
        """A mask for the groups, from one for the actions."""
        return None if mask is None else self.totals(mask.astype(np.float32)) >= 0.5

    def member(self, chosen: Indices, mask: Flags | None) -> Indices:
        """The action that stands for each chosen group."""
        inside = (chosen[:, None] == self.group).astype(np.float32)
        return greedy(inside * (1 + self.central).astype(np.float32), mask)

    def chances(self, by_group: Floats, mask: Flags | None) -> Floats:
        chances = by_group[:, self.group] * self.share * (True if mask is None else mask)
        return chances / chances.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class BehaviourModel:
    """Past practice, β(a|s), as a softmax of trees. Its actions are the groups."""

    quantiser: Quantiser
    trees: Ensemble
    support: float  # an action that is less than this times as likely as the likeliest is not supported
    groups: ActionGroups

    def supported(self, rarity: Floats) -> Flags:
        return np.exp(rarity) >= max(self.support, 1e-30)

    def unless(self, advised: Flags, rarity: Floats) -> Floats:
        """The chances of past practice, except in the states where a supported action is advised."""
        advised = advised & self.supported(rarity)
        return np.where(advised.any(axis=1, keepdims=True), advised, softmax(rarity))

    def to_stored(self) -> Arrays:
        arrays = nest("bins", self.quantiser.to_stored()) | nest("trees", self.trees.to_stored())
        return arrays | nest("groups", vars(self.groups)) | {"support": np.array([self.support])}

    @classmethod
    def from_stored(cls, arrays: Arrays) -> Self:
        quantiser, trees = Quantiser.from_stored(unnest("bins", arrays)), Ensemble(**unnest("trees", arrays))
        return cls(quantiser, trees, float(arrays["support"][0]), ActionGroups(**unnest("groups", arrays)))


def log_rarity(logits: Floats, mask: Flags | None = None) -> Floats:
    """The log of each action's chance over that of the likeliest."""
    logits = logits if mask is None else np.where(mask, logits, FORBIDDEN)
    return logits - logits.max(axis=-1, keepdims=True)


def softmax(rarity: Floats) -> Floats:
    weights = np.exp(rarity)
    return weights / weights.sum(axis=-1, keepdims=True)


def within_extent(points: Floats, extent: Floats) -> Flags:
    """Whether each point lies between the lowest and the highest of a log. A blank cell always does."""
    return ~((points < extent[0]) | (points > extent[1])).any(axis=1)


class MeasuredPolicy(Policy):
    """What the policies for measured states share. Each gives a row of chances for each state."""

    features: Features
    actions: Labels

    def chances(self, states: Sequence[Any] | Array, mask: Any = None) -> Floats:
        """A row for each state, in the order of `actions`."""
        return np.eye(len(self.actions))[self.actions.find_all(self.batch(states, mask))]

    def probabilities(self, state: Any, mask: Any = None) -> dict[Any, float]:
        (chances,) = self.chances([state], None if mask is None else [mask])
        return dict(zip(self.actions, chances.tolist(), strict=True))

    def sample(
        self, states: Sequence[Any] | Array, rng: np.random.Generator, mask: Any = None
    ) -> Sequence[Any] | Array:
        return named_actions(self.actions, sample_categorical(self.chances(states, mask), rng))

    def _mask(self, mask: Any, rows: int) -> Flags | None:
        flags = checked_mask(mask, self.actions, (rows,))
        if flags is not None and not flags.any(axis=1).all():
            raise InputError("the mask must allow at least one action.")
        return flags


@dataclass(eq=False, repr=False)
class BoostedPolicy(MeasuredPolicy):
    """The supported action with the best advantage, less `penalty` for each factor e by which it was rarer.

    It is past practice in a state with a label or a blank that the log does not show, and everywhere if it
    has no `advantage`.
    """

    kind = "boosted"

    features: Features
    actions: Labels
    behaviour: BehaviourModel
    advantage: Ensemble | None  # to be maximised
    value: Ensemble  # what the advantages are measured from
    penalty: float
    extent: Floats  # the lowest and the highest point of the log
    blanks: Flags  # for each column, whether the log has a blank measurement in it
    cost: bool
    origin: dict[str, Any] | None = None  # as for a `FittedTable`

    def covers(self, state: Any) -> bool:
        """Whether the log shows each label and blank, and each measurement is within its range."""
        points = self.features.points([state])
        return bool(self._known(points)[0] and within_extent(points, self.extent)[0])

    def best(self, advantage: Floats, rarity: Floats) -> Indices:
        """The group to take, from what the trees say of some states."""
        return greedy(advantage + self.penalty * rarity, self.behaviour.supported(rarity))

    def batch(self, states: Sequence[Any] | Array, mask: Any = None) -> Sequence[Any] | Array:
        flags = self._mask(mask, len(states))
        chosen = self._by_group(states, flags).argmax(axis=1)
        return named_actions(self.actions, self.behaviour.groups.member(chosen, flags))

    def chances(self, states: Sequence[Any] | Array, mask: Any = None) -> Floats:
        flags = self._mask(mask, len(states))
        return self.behaviour.groups.chances(self._by_group(states, flags), flags)

    def q_values(self, state: Any) -> Array:
        """An action that the log does not support is worth -inf, or costs inf."""
        codes = self.behaviour.quantiser(self.features.points([state]))
        q = self.value(codes) + (self.advantage(codes) if self.advantage else 0.0)
        q = np.where(self.behaviour.supported(log_rarity(self.behaviour.trees(codes))), q, -np.inf)
        return (0.0 - q if self.cost else q)[0, self.behaviour.groups.group].astype(float)

    def to_stored(self) -> StoredPolicy:
        spec = {name: getattr(self, name) for name in ("penalty", "cost", "origin")}
        arrays = {"extent": self.extent, "blanks": self.blanks}
        for name in ("features", "actions"):
            spec[name], own = getattr(self, name).to_stored()
            arrays |= nest(name, own)
        for name in ("behaviour", "advantage", "value"):
            arrays |= nest(name, part.to_stored()) if (part := getattr(self, name)) else {}
        return StoredPolicy(spec, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        return cls(
            features=Features.from_stored(spec["features"], unnest("features", arrays)),
            actions=Labels.from_stored(spec["actions"], unnest("actions", arrays)),
            behaviour=BehaviourModel.from_stored(unnest("behaviour", arrays)),
            advantage=Ensemble(**own) if (own := unnest("advantage", arrays)) else None,
            value=Ensemble(**unnest("value", arrays)),
            extent=arrays["extent"],
            blanks=arrays["blanks"],
            **{name: spec[name] for name in ("penalty", "cost", "origin")},
        )

    def __repr__(self) -> str:
        trees = f"{len(self.advantage.output):,} trees" if self.advantage else "past practice"
        return f"<BoostedPolicy: {trees}, on {len(self.features.names):,} columns>"

    def _known(self, points: Floats) -> Flags:
        strange = self.features.unseen(points) | (np.isnan(points) & ~self.blanks)
        return strange.sum(axis=1) == 0

    def _by_group(self, states: Sequence[Any] | Array, mask: Flags | None) -> Floats:
        points = self.features.points(states)
        codes = self.behaviour.quantiser(points)
        rarity = log_rarity(self.behaviour.trees(codes), self.behaviour.groups.allowed(mask)).astype(float)
        if self.advantage is None:
            return softmax(rarity)
        advised = self.best(self.advantage(codes), rarity)[:, None] == np.arange(rarity.shape[1])
        return self.behaviour.unless(advised & self._known(points)[:, None], rarity)
