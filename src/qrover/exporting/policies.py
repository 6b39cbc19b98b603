"""Policies as ONNX models that take the simulator's own observations and give its own actions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from qrover.core.arrays import Array
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.plain import as_text
from qrover.exporting.tracing import Graph
from qrover.policy.actor import ActorPolicy, ContinuousPolicy, to_box
from qrover.policy.base import Policy
from qrover.policy.basis import FEATURES_KEY, Computed, Offered, Plain
from qrover.policy.linear import LinearPolicy
from qrover.policy.q_network import NetworkPolicy
from qrover.policy.scoring import ScoringPolicy, greedy
from qrover.policy.spaces import Box, Choice, Composite, Space
from qrover.policy.supported import SupportedPolicy

Traced = Any  # a Tensor, in code that is written for arrays


def onnx_model(policy: Policy, masked: bool | None) -> onnx.ModelProto:
    """The `mask` input is required, absent or, where it is not known whether masks apply, optional."""
    graph = Graph()
    if isinstance(policy, ContinuousPolicy):
        outputs = _continuous(policy, _Observations(graph, policy.observations))
    elif isinstance(policy, NetworkPolicy):
        outputs = _network(graph, policy, masked)
    elif isinstance(policy, LinearPolicy):
        outputs = _linear(graph, policy, masked)
    elif isinstance(policy, SupportedPolicy):
        outputs = _fitted(graph, policy, masked)
    else:
        raise InputError(f"A {type(policy).__name__} cannot be exported to ONNX.")
    return graph.model(outputs, repr(policy))


class _Observations:
    """An input for each simple space. It stands in for the whole space, whose `encode` it traces."""

    def __init__(self, graph: Graph, space: Space) -> None:
        self.count, self.leaves = space.count, space.leaves
        self.inputs: dict[str, Traced] = {
            name: graph.input(
                name, leaf.shape, np.int64 if isinstance(leaf, Choice) else _pixels_or_floats(leaf)
            )
            for name, leaf in _named_leaves("observation", space)
        }

    def encode(self, _: Any = None) -> Traced:
        parts = []
        for leaf, values in zip(self.leaves, self.inputs.values(), strict=True):
            rows = values.reshape(1, -1)
            if isinstance(leaf, Choice):
                owners = np.repeat(np.arange(len(leaf.options)), leaf.options)
                options = [
                    np.arange(start, start + n) for start, n in zip(leaf.start, leaf.options, strict=True)
                ]
                rows = (rows[:, owners] if leaf.shape else rows) == np.concatenate(options)
            parts.append(rows.astype(np.float32))
        return np.concatenate(parts, axis=1)

    def digits(self, _: Any = None) -> Traced:
        pairs: Any = zip(self.leaves, self.inputs.values(), strict=True)
        return np.concatenate([x.reshape(1, -1) - np.array(leaf.start) for leaf, x in pairs], axis=1)


def _continuous(policy: ContinuousPolicy, observations: _Observations) -> dict[str, Traced]:
    return {"action": to_box(policy.scores(observations.encode()), policy.actions)}


def _network(graph: Graph, policy: NetworkPolicy, masked: bool | None) -> dict[str, Traced]:
    observations = _Observations(graph, policy.observations)
    scores: Traced = policy.scores(observations.encode())
    mask = _allowed(graph, policy, observations, masked)
    actions = _actions(graph, policy.actions, greedy(scores, mask))
    if isinstance(policy, ActorPolicy):
        allowed: Traced = scores if mask is None else np.where(mask, scores, -np.inf)
        return actions | {"probabilities": allowed.softmax()}
    return actions | {"q_values": scores}


def _linear(graph: Graph, policy: LinearPolicy, masked: bool | None) -> dict[str, Traced]:
    basis, count = policy.basis, policy.actions.count
    if isinstance(basis, Computed):
        raise InputError(f"This policy calls your function {basis.name}, which ONNX cannot hold.")
    space = policy.observations
    if isinstance(basis, Offered):  # it reads nothing else
        assert isinstance(space, Composite)
        parts = {
            key: x
            for key, x in zip(space.keys or (), space.parts, strict=True)
            if key == FEATURES_KEY or (policy.observed_mask and key == policy.observed_mask.keys[0])
        }
        space = Composite(tuple(parts.values()), tuple(parts))
    observations: Traced = _Observations(graph, space)
    mask = _allowed(graph, policy, observations, masked)
    if isinstance(basis, Offered):
        scores = observations.inputs[f"observation.{FEATURES_KEY}"] @ policy.weights
    elif isinstance(basis, Plain):
        weights = policy.weights.reshape(count, -1).T
        scores = observations.encode() @ weights[:-1] + weights[-1]
    else:
        table: Traced = graph.tensor(policy.weights)
        scores = dataclasses.replace(basis, observations=observations).active([], None).scores(table)
    return _actions(graph, policy.actions, greedy(scores, mask)) | {"q_values": scores}


def _fitted(graph: Graph, policy: SupportedPolicy, masked: bool | None) -> dict[str, Traced]:
    """One input for all the log's state columns or, if some hold labels, one for each."""
    names, labels = policy.features.names, policy.features.labels
    if any(labels):
        columns = [
            _column(graph, f"observation.{name}", own) for name, own in zip(names, labels, strict=True)
        ]
        inputs: Traced = np.concatenate(columns, axis=1)
    else:
        inputs = graph.input("observation", [len(names)], np.float32)
    best: Traced = policy.choose(inputs, _mask(graph, len(policy.actions), masked))
    return {"action": graph.tensor(_label_array(policy.actions))[best]}


def _column(graph: Graph, name: str, labels: Labels | None) -> Traced:
    if labels is None:
        return graph.input(name, [], np.float32).reshape(1, 1)
    known = _label_array(labels)
    return (graph.input(name, [], known.dtype).reshape(1, 1) == known).astype(np.float32)


def _label_array(labels: Labels) -> Array:
    """Whole numbers as they are, and anything else as text."""
    array = labels.take_array(np.arange(len(labels)))
    return np.array(list(map(as_text, array)), object) if array.dtype == object else array.astype(np.int64)


def _mask(graph: Graph, count: int, masked: bool | None) -> Traced:
    if masked is False:
        return None
    return graph.input("mask", [count], bool, default=None if masked else np.ones((1, count), bool))


def _allowed(graph: Graph, policy: ScoringPolicy, observations: _Observations, masked: bool | None) -> Traced:
    """What both the `mask` input and the observation's own mask allow."""
    mask = _mask(graph, policy.actions.count, masked)
    if observed := policy.observed_mask:
        names = _named_leaves(".".join(["observation", *map(str, observed.keys)]), observed.part)
        own: Traced = np.concatenate([observations.inputs[name].reshape(1, -1) for name, _ in names], axis=1)
        own = _joint(own.astype(np.float32), policy.actions.sizes)
        mask = own if mask is None else mask & own
    return mask


def _joint(flags: Traced, sizes: tuple[int, ...]) -> Traced:
    """As `Space.flags`: an action is allowed if each of its options is."""
    if flags.shape[1] != sum(sizes):
        return flags.astype(bool)
    options = np.indices(sizes).reshape(len(sizes), -1).T + np.cumsum((0, *sizes[:-1]))
    return flags[:, options].sum(-1) == len(sizes)


def _actions(graph: Graph, space: Space, best: Traced) -> dict[str, Traced]:
    """From positions among all the actions to an output for each simple space."""
    digits, outputs = np.indices(space.sizes).reshape(len(space.sizes), -1).T, {}
    for name, leaf in _named_leaves("action", space):
        assert isinstance(leaf, Choice)
        own, digits = np.hsplit(digits, [len(leaf.options)])
        outputs[name] = graph.tensor((own + leaf.start).reshape(-1, *leaf.shape), np.int64)[best]
    return outputs


def _named_leaves(name: str, space: Space) -> Iterator[tuple[str, Box | Choice]]:
    if isinstance(space, Composite):
        for key, part in zip(space.keys or range(len(space.parts)), space.parts, strict=True):
            yield from _named_leaves(f"{name}.{key}", part)
    else:
        yield name, space.leaves[0]


def _pixels_or_floats(box: Box) -> Any:
    return box.type if box.type in ("uint8", "bool") else np.float32
