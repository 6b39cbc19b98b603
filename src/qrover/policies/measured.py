"""The policies that `fit` learns on measured states, from boosted trees or from a network.

Both take the action that maximises Q(s, a) + penalty × log(β(a|s) / max β(·|s)), among those whose relative
probability under the behaviour policy β is at least `support`. That constraint is the one of discrete BCQ
(Fujimoto, Conti, Ghavamzadeh and Pineau, 2019).
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self, TypedDict

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels
from qrover.core.objective import signed
from qrover.core.serialization import JsonObject
from qrover.policies.base import Policy, StoredPolicy, checked_mask, named_actions, sample_categorical
from qrover.policies.features import Features
from qrover.policies.network import Network, standardise
from qrover.policies.trees import Ensemble, Quantiser
from qrover.rl.exploration import greedy

MASKED_LOGIT = -1e30
ROWS_AT_ONCE = 1024  # through a network, so that its activations stay in the cache


class FitOrigin(TypedDict):
    """What `evaluate` needs in order not to value a policy on the rows that chose it."""

    log: int  # the fingerprint of the log that the policy was fitted to
    discount: float
    value: JsonObject  # the `Estimate` from held-out rows


def relative_logits(logits: Floats, mask: Flags | None = None) -> Floats:
    """log(β(a|s) / max β(·|s)): 0 for the likeliest action that the mask allows, and below 0 for others."""
    logits = logits if mask is None else np.where(mask, logits, MASKED_LOGIT)
    return logits - logits.max(axis=-1, keepdims=True)


def softmax(logits: Floats) -> Floats:
    """The logits must be relative ones, which cannot overflow."""
    weights = np.exp(logits)
    return weights / weights.sum(axis=-1, keepdims=True)


def is_supported(logits: Floats, support: float) -> Flags:
    """From relative logits. A masked action is not supported even where `support` is 0."""
    return np.exp(logits) >= max(support, 1e-30)


def within_extent(points: Floats, extent: Floats) -> Flags:
    """Whether each point lies between the lowest and the highest of a log. A blank cell always does."""
    lowest, highest = extent
    return ~((points < lowest) | (points > highest)).any(axis=1)


@dataclass(frozen=True, eq=False)
class ActionGroups:
    """Neighbouring actions that are treated as one. Unless there are very many, each is its own group."""

    group: Indices  # for each action
    share: Floats  # for each action: its fraction of its group's rows
    central: Floats  # for each action: from 0 to 1, and highest for the one that represents its group

    @classmethod
    def single(cls, actions: int) -> Self:
        """Each action in a group of its own."""
        return cls(group=np.arange(actions), share=np.ones(actions), central=np.zeros(actions))

    def __len__(self) -> int:
        return int(self.group.max()) + 1

    def totals(self, by_action: Floats) -> Floats:
        """The sum over each group, along the last axis."""
        return by_action @ (self.group[:, None] == np.arange(len(self))).astype(by_action.dtype)

    def allowed(self, mask: Flags | None) -> Flags | None:
        """A mask for the groups, from one for the actions."""
        return None if mask is None else self.totals(mask.astype(np.float32)) >= 0.5

    def member(self, chosen: Indices, mask: Flags | None) -> Indices:
        """The most central allowed action of each chosen group."""
        inside = (chosen[:, None] == self.group).astype(np.float32)
        return greedy(inside * (1 + self.central).astype(np.float32), mask)

    def action_probabilities(self, by_group: Floats, mask: Flags | None) -> Floats:
        """Each group's probability, divided among its allowed actions as in the log."""
        weights = by_group[:, self.group] * self.share * (True if mask is None else mask)
        return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class BehaviourModel:
    """The behaviour policy β(a|s), as a softmax of trees. Its actions are the groups."""

    quantiser: Quantiser
    trees: Ensemble
    support: float  # an action that is less than this times as likely as the likeliest is not supported
    groups: ActionGroups

    def logits(self, codes: Array, mask: Flags | None = None) -> Floats:
        """The relative logits of the groups in some quantised states. The mask is for the actions."""
        return relative_logits(self.trees(codes), self.groups.allowed(mask))

    def supported(self, logits: Floats) -> Flags:
        return is_supported(logits, self.support)

    def overridden(self, chosen: Flags, logits: Floats) -> Floats:
        """The probabilities of β, except that a `chosen` action is always taken where it is supported."""
        chosen = chosen & self.supported(logits)
        return np.where(chosen.any(axis=1, keepdims=True), chosen, softmax(logits))

    def to_stored(self) -> Arrays:
        arrays = nest("bins", self.quantiser.to_stored()) | nest("trees", self.trees.to_stored())
        return arrays | nest("groups", vars(self.groups)) | {"support": np.array([self.support])}

    @classmethod
    def from_stored(cls, arrays: Arrays) -> Self:
        return cls(
            quantiser=Quantiser.from_stored(unnest("bins", arrays)),
            trees=Ensemble(**unnest("trees", arrays)),
            support=float(arrays["support"][0]),
            groups=ActionGroups(**unnest("groups", arrays)),
        )


class MeasuredPolicy(Policy):
    """What the policies for measured states share."""

    features: Features
    actions: Labels

    def chances(self, states: Sequence[Label] | Array, mask: object = None) -> Floats:
        """The probabilities π(a|s): a row for each state, in the order of `actions`."""
        return np.eye(len(self.actions))[self.actions.find_all(self.batch(states, mask))]

    def probabilities(self, state: Label, mask: object = None) -> dict[Label, float]:
        (row,) = self.chances([state], None if mask is None else [mask])
        return dict(zip(self.actions, row.tolist(), strict=True))

    def sample(
        self, states: Sequence[Label] | Array, rng: np.random.Generator, mask: object = None
    ) -> Sequence[Label] | Array:
        return named_actions(self.actions, sample_categorical(self.chances(states, mask), rng))

    def _mask(self, mask: object, rows: int) -> Flags | None:
        flags = checked_mask(mask, self.actions, (rows,))
        if flags is not None and not flags.any(axis=1).all():
            raise InputError("the mask must allow at least one action.")
        return flags

    def _stored_labels(self) -> tuple[JsonObject, Arrays]:
        features, feature_arrays = self.features.to_stored()
        actions, action_arrays = self.actions.to_stored()
        arrays = nest("features", feature_arrays) | nest("actions", action_arrays)
        return {"features": features, "actions": actions}, arrays


@dataclass(eq=False, repr=False, kw_only=True)
class BoostedPolicy(MeasuredPolicy):
    """The policy of boosted trees, where Q(s, a) = `value` + `advantage`.

    It is the behaviour policy in a state with a label or a blank that the log does not show, and everywhere
    if it has no `advantage`.
    """

    kind = "boosted"

    features: Features
    actions: Labels
    behaviour: BehaviourModel
    advantage: Ensemble | None  # to be maximised
    value: Ensemble
    penalty: float
    extent: Floats  # the lowest and the highest point of the log
    blanks: Flags  # for each column, whether the log has a blank measurement in it
    cost: bool
    origin: FitOrigin | None = None

    def covers(self, state: Label) -> bool:
        """Whether the log shows each label and blank, and each measurement is within its range."""
        points = self.features.points([state])
        return bool(self._seen_in_log(points)[0] and within_extent(points, self.extent)[0])

    def best(self, advantage: Floats, logits: Floats) -> Indices:
        """The group to take in some states, from the advantages and the relative logits of β."""
        return greedy(advantage + self.penalty * logits, self.behaviour.supported(logits))

    def batch(self, states: Sequence[Label] | Array, mask: object = None) -> Sequence[Label] | Array:
        flags = self._mask(mask, len(states))
        chosen = self._group_probabilities(states, flags).argmax(axis=1)
        return named_actions(self.actions, self.behaviour.groups.member(chosen, flags))

    def chances(self, states: Sequence[Label] | Array, mask: object = None) -> Floats:
        flags = self._mask(mask, len(states))
        return self.behaviour.groups.action_probabilities(self._group_probabilities(states, flags), flags)

    def q_values(self, state: Label) -> Array:
        """An action that the log does not support is worth -inf, or costs inf."""
        codes = self.behaviour.quantiser(self.features.points([state]))
        q = self.value(codes) + (self.advantage(codes) if self.advantage else 0.0)
        (q,) = np.where(self.behaviour.supported(self.behaviour.logits(codes)), q, -np.inf)
        return signed(q[self.behaviour.groups.group].astype(float), self.cost)

    def to_stored(self) -> StoredPolicy:
        spec, arrays = self._stored_labels()
        arrays = {"extent": self.extent, "blanks": self.blanks} | arrays
        arrays |= nest("behaviour", self.behaviour.to_stored())
        arrays |= nest("advantage", self.advantage.to_stored()) if self.advantage else {}
        arrays |= nest("value", self.value.to_stored())
        return StoredPolicy(
            {"penalty": self.penalty, "cost": self.cost, "origin": self.origin} | spec, arrays
        )

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored.spec, stored.arrays
        advantage = unnest("advantage", arrays)
        return cls(
            features=Features.from_stored(spec["features"], unnest("features", arrays)),
            actions=Labels.from_stored(spec["actions"], unnest("actions", arrays)),
            behaviour=BehaviourModel.from_stored(unnest("behaviour", arrays)),
            advantage=Ensemble(**advantage) if advantage else None,
            value=Ensemble(**unnest("value", arrays)),
            penalty=spec["penalty"],
            extent=arrays["extent"],
            blanks=arrays["blanks"],
            cost=spec["cost"],
            origin=spec["origin"],
        )

    def __repr__(self) -> str:
        trees = f"{len(self.advantage.output):,} trees" if self.advantage else "past practice"
        return f"<BoostedPolicy: {trees}, on {len(self.features.names):,} columns>"

    def _seen_in_log(self, points: Floats) -> Flags:
        """Whether the log shows every label and blank of each point."""
        unseen = self.features.unseen(points) | (np.isnan(points) & ~self.blanks)
        return unseen.sum(axis=1) == 0

    def _group_probabilities(self, states: Sequence[Label] | Array, mask: Flags | None) -> Floats:
        points = self.features.points(states)
        codes = self.behaviour.quantiser(points)
        logits = self.behaviour.logits(codes, mask).astype(float)
        if self.advantage is None:
            return softmax(logits)
        chosen = self.best(self.advantage(codes), logits)[:, None] == np.arange(logits.shape[1])
        return self.behaviour.overridden(chosen & self._seen_in_log(points)[:, None], logits)


class FittedNetwork(NamedTuple):
    """A network with its weights, and the scaling of its inputs and outputs."""

    network: Network
    weights: Array  # flat
    scaling: Array  # applied before the inputs are rounded to float32, which would lose a large offset
    unit: float = 1.0  # of the outputs

    def __call__(self, inputs: Array) -> Floats:
        weights = self.network.unflatten(self.weights)
        batches = np.split(inputs, range(ROWS_AT_ONCE, len(inputs), ROWS_AT_ONCE))
        return self.unit * np.concatenate(
            [self.network(weights, standardise(batch, self.scaling).astype(np.float32)) for batch in batches]
        )


@dataclass(eq=False, repr=False, kw_only=True)
class SupportedPolicy(MeasuredPolicy):
    """The policy of a Q-network, with a second network for the behaviour policy."""

    kind = "supported"

    features: Features
    actions: Labels
    q: FittedNetwork  # to be maximised
    behaviour: FittedNetwork  # gives logits
    support: float
    penalty: float
    extent: Floats  # the lowest and the highest point of the log
    cost: bool
    origin: FitOrigin | None = None

    def covers(self, state: Label) -> bool:
        """Whether each measurement is within the range that the log shows. Outside it, Q is extrapolated."""
        points = self.features.points([state])
        return bool(within_extent(points, self.extent)[0] and not np.isnan(points).any())

    def best(self, q: Floats, logits: Floats, mask: Flags | None = None) -> Indices:
        """The action to take in some states, from the outputs of the two networks."""
        logits = relative_logits(logits, mask)
        return greedy(q + self.penalty * logits, is_supported(logits, self.support))

    def choose(self, inputs: Array, mask: Flags | None = None) -> Indices:
        return self.best(self.q(inputs), self.behaviour(inputs), mask)

    def batch(self, states: Sequence[Label] | Array, mask: object = None) -> Sequence[Label] | Array:
        return named_actions(self.actions, self.choose(self._inputs(states), self._mask(mask, len(states))))

    def q_values(self, state: Label) -> Array:
        """An action that the log does not support is worth -inf, or costs inf."""
        inputs = self._inputs([state])
        supported = is_supported(relative_logits(self.behaviour(inputs)), self.support)
        (q,) = np.where(supported, self.q(inputs), -np.inf)
        return signed(q, self.cost)

    def to_stored(self) -> StoredPolicy:
        """In the stored form, `penalty` is "pull" and `behaviour` is "practice"."""
        spec, arrays = self._stored_labels()
        spec = {
            "support": self.support,
            "pull": self.penalty,
            "cost": self.cost,
            "origin": self.origin,
        } | spec
        arrays = {"extent": self.extent} | arrays
        for name, fitted in (("q", self.q), ("practice", self.behaviour)):
            spec[name] = {"network": asdict(fitted.network), "unit": fitted.unit}
            arrays |= nest(name, {"weights": fitted.weights, "scaling": fitted.scaling})
        return StoredPolicy(spec, arrays)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored.spec, stored.arrays

        def network(name: str) -> FittedNetwork:
            layers = Network.from_json(spec[name]["network"])
            return FittedNetwork(layers, **unnest(name, arrays), unit=spec[name]["unit"])

        return cls(
            features=Features.from_stored(spec["features"], unnest("features", arrays)),
            actions=Labels.from_stored(spec["actions"], unnest("actions", arrays)),
            q=network("q"),
            behaviour=network("practice"),
            support=spec["support"],
            penalty=spec["pull"],
            extent=arrays["extent"],
            cost=spec["cost"],
            origin=spec["origin"],
        )

    def __repr__(self) -> str:
        return f"<SupportedPolicy {self.q.network}>"

    def _inputs(self, states: Sequence[Label] | Array) -> Array:
        points = self.features.points(states)
        unusable = np.isnan(points) | self.features.unseen(points)
        self.features.refuse(unusable, points, "which a network cannot take")
        return self.features.inputs(points)
