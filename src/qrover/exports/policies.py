"""Policies as ONNX models that take the simulator's own observations and give its own actions."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from qrover.core.arrays import Array
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.serialization import as_text
from qrover.exports.tracing import OnnxGraph
from qrover.policies.base import Policy
from qrover.policies.encodings import Codes, Computed, Text
from qrover.policies.linear import (
    FEATURES_KEY,
    FunctionBasis,
    LinearPolicy,
    ObservationBasis,
    OfferedBasis,
    TileCoding,
    offered_features,
)
from qrover.policies.measured import BoostedPolicy, SupportedPolicy, relative_logits
from qrover.policies.neural import ActorPolicy, FactoredPolicy, NetworkPolicy
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Box, Composite, Discrete, Space
from qrover.policies.trees import BLANK, Ensemble, Lookup
from qrover.rl.exploration import greedy

Traced = Any  # a `TracedArray` that is passed through the policies' own code, which is typed for NumPy

FAR_FROM_ZERO = 1_000.0  # standard deviations; beyond this, float32 leaves a measurement under four digits


def onnx_model(policy: Policy, masked: bool | None) -> onnx.ModelProto:
    """The `mask` input is required, absent or, where it is not known whether masks apply, optional."""
    graph = OnnxGraph()
    if isinstance(policy, NetworkPolicy):
        outputs = _trace_network(graph, policy, masked)
    elif isinstance(policy, LinearPolicy):
        outputs = _trace_linear(graph, policy, masked)
    elif isinstance(policy, SupportedPolicy):
        outputs = _trace_supported(graph, policy, masked)
    elif isinstance(policy, BoostedPolicy):
        outputs = _trace_boosted(graph, policy, masked)
    else:
        raise InputError(f"A policy of the kind {policy.kind!r} cannot be exported to ONNX.")
    return graph.model(outputs, repr(policy))


class _ObservationInputs:
    """An input for each leaf of an observation space. It stands in for the space while tracing."""

    def __init__(self, graph: OnnxGraph, policy: ScoringPolicy, space: Space | None = None) -> None:
        space = space or policy.observations
        if isinstance(space, Computed):
            raise InputError(f"This policy calls your function {space.name}, which ONNX cannot hold.")
        self.count, self.leaves, self.measured = space.count, space.leaves, space.measured
        self.floats = np.float64 if space.dtype is np.float64 and _needs_float64(policy) else np.float32
        self.inputs: dict[str, Traced] = {
            name: graph.input(name, *_shape_and_type(leaf, self.floats))
            for name, leaf in _named_leaves("observation", space)
        }
        for leaf, (name, values) in zip(self.leaves, self.inputs.items(), strict=True):
            _check_input(graph, leaf, name, values.reshape(1, -1))

    def encode(self, _: object = None) -> Traced:
        return _encoded(self.leaves, list(self.inputs.values()), self.floats)

    def digits(self, _: object = None) -> Traced:
        pairs: Any = zip(self.leaves, self.inputs.values(), strict=True)
        return np.concatenate([x.reshape(1, -1) - np.array(leaf.start) for leaf, x in pairs], axis=1)


def _encoded(leaves: list[Space], inputs: list[Traced], floats: type) -> Traced:
    """As `Space.encode`, from an array for each leaf."""
    parts = []
    for leaf, values in zip(leaves, inputs, strict=True):
        rows = values.reshape(1, -1)
        if isinstance(leaf, Discrete):
            owners = np.repeat(np.arange(len(leaf.options)), leaf.options)
            options = [np.arange(start, start + n) for start, n in zip(leaf.start, leaf.options, strict=True)]
            rows = (rows[:, owners] if leaf.shape else rows) == np.concatenate(options)
        elif isinstance(leaf, Text):
            rows = rows == np.array(leaf.labels, object)
        elif isinstance(leaf, Codes):
            rows = leaf.of_entries(rows.astype(np.float32))
        parts.append(rows.astype(floats))
    return np.concatenate(parts, axis=1)


def _needs_float64(policy: ScoringPolicy) -> bool:
    """Whether some measurement lies so far from 0, for its spread, that float32 would blur it."""
    distances: ArrayLike = 0.0
    if isinstance(policy, NetworkPolicy) and policy.scaling is not None:
        distances = policy.scaling[0] * policy.scaling[1]
    elif isinstance(policy, LinearPolicy) and isinstance(basis := policy.basis, TileCoding):
        distances = np.divide(basis.low, np.subtract(basis.high, basis.low))
    elif isinstance(policy, LinearPolicy) and isinstance(basis := policy.basis, ObservationBasis):
        distances = basis.origin * policy.weights.reshape(policy.actions.count, -1)[:, :-1]
    elif isinstance(policy, LinearPolicy) and isinstance(box := offered_features(policy.observations), Box):
        low, high = box.bounds
        distances = np.nan_to_num(low, neginf=0) / np.where(high > low, high - low, np.inf)
    return bool(np.abs(distances).max() > FAR_FROM_ZERO)


def _check_input(graph: OnnxGraph, leaf: Space, name: str, rows: Traced) -> None:
    if isinstance(leaf, Discrete):
        inside = (rows >= np.array(leaf.start)) & (np.add(leaf.start, leaf.options) - 1 >= rows)
        graph.require(inside, f"{name} is outside its space")
    elif rows.dtype.kind == "f":
        graph.require(np.finfo(rows.dtype).max >= np.abs(rows), f"{name} is not a finite number")


def _trace_network(graph: OnnxGraph, policy: NetworkPolicy, masked: bool | None) -> dict[str, Traced]:
    """A policy with memory also takes what its episode carries, and gives that for the next step."""
    observations, memory = _ObservationInputs(graph, policy), policy.memory
    features = observations.encode()
    if memory:
        carried: Traced = graph.input("memory", memory.initial(1).shape[1:], observations.floats)
        state = memory.observe(carried, features)
        features = memory.read(state)
    scores: Traced = policy.scores(features)
    mask = _action_mask(graph, policy, observations, masked)
    if isinstance(policy, FactoredPolicy):
        means, logits = policy.means_and_logits(scores)
        parts = policy.heads.parts(means, policy.heads.choose(logits, mask)[0])
        actions, more = dict(zip(dict(_named_leaves("action", policy.actions)), parts, strict=True)), {}
    else:
        actions = _action_outputs(graph, policy.actions, greedy(scores, mask))
        allowed: Traced = scores if mask is None else np.where(mask, scores, -np.inf)
        more = (
            {"probabilities": allowed.softmax()} if isinstance(policy, ActorPolicy) else {"q_values": scores}
        )
    if memory:
        taken = _encoded(policy.actions.leaves, list(actions.values()), observations.floats)
        more["next_memory"] = memory.carry(state, taken)
    return actions | more


def _trace_linear(graph: OnnxGraph, policy: LinearPolicy, masked: bool | None) -> dict[str, Traced]:
    basis, count = policy.basis, policy.actions.count
    if isinstance(basis, FunctionBasis):
        raise InputError(f"This policy calls your function {basis.name}, which ONNX cannot hold.")
    space = policy.observations
    if isinstance(basis, OfferedBasis):  # the policy reads only the features and the mask
        assert isinstance(space, Composite)
        parts = {
            key: x
            for key, x in zip(space.keys or (), space.parts, strict=True)
            if key == FEATURES_KEY or (policy.observed_mask and key == policy.observed_mask.keys[0])
        }
        space = Composite(tuple(parts.values()), tuple(parts))
    observations: Traced = _ObservationInputs(graph, policy, space)
    mask = _action_mask(graph, policy, observations, masked)

    def linear_scores(weights: Array) -> Traced:
        if isinstance(basis, OfferedBasis):
            return observations.inputs[f"observation.{FEATURES_KEY}"] @ weights
        if isinstance(basis, ObservationBasis):
            by_feature = weights.reshape(count, -1).T
            return (observations.encode() - np.array(basis.origin)) @ by_feature[:-1] + by_feature[-1]
        table: Traced = graph.tensor(weights)
        return dataclasses.replace(basis, observations=observations).active([], None).scores(table)

    scores = linear_scores(policy.weights)
    best: Traced = greedy(scores, mask)
    if policy.baseline is not None:
        of_best = linear_scores(policy.baseline[:-1]) * (best.reshape(1, 1) == np.arange(count))
        scores = scores + of_best.sum(-1, keepdims=True) + policy.baseline[-1]
    return _action_outputs(graph, policy.actions, best) | {"q_values": scores}


def _trace_supported(graph: OnnxGraph, policy: SupportedPolicy, masked: bool | None) -> dict[str, Traced]:
    columns = _state_columns(graph, policy)
    for name, labels, cells in zip(policy.features.names, policy.features.labels, columns, strict=True):
        if labels:
            graph.require(_any_in_row(cells), f"observation.{name} is a label that the policy does not know")
    inputs: Traced = np.concatenate([cells.astype(np.float64) for cells in columns], axis=1)
    graph.require(np.finfo(np.float32).max >= np.abs(inputs), "the observation is not a finite number")
    best: Traced = policy.choose(inputs, _mask_input(graph, len(policy.actions), masked))
    return {"action": graph.tensor(_label_array(policy.actions))[best]}


def _trace_boosted(graph: OnnxGraph, policy: BoostedPolicy, masked: bool | None) -> dict[str, Traced]:
    behaviour, codes, known = policy.behaviour, [], []
    quantiser, groups = behaviour.quantiser, behaviour.groups
    for column, cells in enumerate(_state_columns(graph, policy)):
        if (ranks := quantiser.ranks[column]) is not None:
            filled, code = _any_in_row(cells), (cells * ranks[:-1].astype(np.int64)).sum(-1, keepdims=True)
            codes.append(np.where(filled, code, int(ranks[-1])).reshape(1))
        else:
            filled, edges = cells == cells, np.append(np.asarray(quantiser.edges[column]), np.inf)
            codes.append(
                np.where(filled, (cells > edges).astype(np.int64).sum(-1, keepdims=True), BLANK).reshape(1)
            )
        known.append(filled.astype(np.int64) + int(policy.blanks[column]) >= 1)

    def outputs(trees: Ensemble) -> Traced:
        result: Traced = (0 * codes[0].reshape(1, 1)).astype(np.float32) + trees.intercept.astype(np.float32)
        if len(trees.tree):
            masks, slots, owners = trees.lookup
            tables: Traced = (
                {column: graph.tensor(own, np.int32) for column, own in masks.items()},
                graph.tensor(slots),
            )
            result = result + Lookup(tables[0], tables[1], owners)(codes)
        return result

    mask = _mask_input(graph, len(policy.actions), masked)
    rarity = relative_logits(outputs(behaviour.trees), groups.allowed(mask)).astype(np.float64)
    best: Traced = greedy(rarity, None)
    if policy.advantage:
        everything = functools.reduce(operator.and_, known).reshape(1)
        best = np.where(everything, policy.best(outputs(policy.advantage), rarity), best)
    return {"action": graph.tensor(_label_array(policy.actions))[groups.member(best, mask)]}


def _state_columns(graph: OnnxGraph, policy: SupportedPolicy | BoostedPolicy) -> list[Traced]:
    """For each of a log's state columns, its measurement or a flag for each of its labels.

    There is one input for them all or, if some hold labels, one for each.
    """
    names, labels = policy.features.names, policy.features.labels
    low, high = np.nan_to_num(policy.extent)
    floats = np.where((high > low) & (abs(low) > FAR_FROM_ZERO * (high - low)), "float64", "float32")
    if not any(labels):
        inputs = graph.input("observation", [len(names)], np.result_type(*map(np.dtype, floats)))
        return [inputs[:, column : column + 1] for column in range(len(names))]
    columns: list[Traced] = []
    for name, own, kind in zip(names, labels, floats, strict=True):
        known = _label_array(own) if own else None
        cells = graph.input(f"observation.{name}", [], kind if known is None else known.dtype).reshape(1, 1)
        columns.append(cells if known is None else cells == known)
    return columns


def _label_array(labels: Labels) -> Array:
    """Whole numbers as they are, and anything else as text, which for a blank is empty."""
    array = labels.take_array(np.arange(len(labels)))
    if array.dtype != object:
        return array.astype(np.int64)
    return np.array(["" if label is None else as_text(label) for label in array], object)


def _mask_input(graph: OnnxGraph, count: int, masked: bool | None) -> Traced:
    if masked is False:
        return None
    mask = graph.input("mask", [count], bool, default=None if masked else np.ones((1, count), bool))
    graph.require(_any_in_row(mask), "the mask allows no action")
    return mask


def _any_in_row(flags: Traced) -> Traced:
    return flags.astype(np.int64).sum(-1, keepdims=True) >= 1


def _action_mask(
    graph: OnnxGraph, policy: ScoringPolicy, observations: _ObservationInputs, masked: bool | None
) -> Traced:
    """What both the `mask` input and the observation's own mask allow."""
    mask = _mask_input(graph, policy.actions.mask_width, masked if policy.actions.choices else False)
    if observed := policy.observed_mask:
        names = _named_leaves(".".join(["observation", *map(str, observed.keys)]), observed.part)
        own: Traced = np.concatenate([observations.inputs[name].reshape(1, -1) for name, _ in names], axis=1)
        own = (
            _joint_mask(own.astype(np.float32), policy.actions.sizes)
            if policy.actions.listed
            else own.astype(bool)
        )
        mask = own if mask is None else mask & own
        graph.require(_any_in_row(mask), "the observation's mask allows no action")
    return mask


def _joint_mask(flags: Traced, sizes: tuple[int, ...]) -> Traced:
    """As `Space.flags`: an action is allowed if each of its options is."""
    if flags.shape[1] != sum(sizes):
        return flags.astype(bool)
    options = np.indices(sizes).reshape(len(sizes), -1).T + np.cumsum((0, *sizes[:-1]))
    return flags[:, options].sum(-1) == len(sizes)


def _action_outputs(graph: OnnxGraph, space: Space, best: Traced) -> dict[str, Traced]:
    """From positions among all the actions to an output for each simple space."""
    digits, outputs = np.indices(space.sizes).reshape(len(space.sizes), -1).T, {}
    for name, leaf in _named_leaves("action", space):
        assert isinstance(leaf, Discrete)
        own, digits = np.hsplit(digits, [len(leaf.options)])
        outputs[name] = graph.tensor((own + leaf.start).reshape(-1, *leaf.shape), np.int64)[best]
    return outputs


def _named_leaves(name: str, space: Space) -> Iterator[tuple[str, Space]]:
    if isinstance(space, Composite):
        for key, part in zip(space.keys or range(len(space.parts)), space.parts, strict=True):
            yield from _named_leaves(f"{name}.{key}", part)
    else:
        yield name, space.leaves[0]


def _shape_and_type(leaf: Space, floats: type) -> tuple[tuple[int, ...], str | type]:
    """Of a leaf's input."""
    if isinstance(leaf, Codes):
        return leaf.box.shape, leaf.box.type
    if isinstance(leaf, Box):
        wide = floats if leaf.dtype is np.float64 else np.float32
        return leaf.shape, leaf.type if leaf.type in ("uint8", "bool") else wide
    return (leaf.shape, np.int64) if isinstance(leaf, Discrete) else ((), object)
