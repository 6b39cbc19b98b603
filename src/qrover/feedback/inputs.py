"""How a reward model reads states and actions as rows of numbers: a simulator's, or a log's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.serialization import JsonObject
from qrover.logs.log import Log, as_measured
from qrover.policies.encodings import space_from_json
from qrover.policies.features import Features
from qrover.policies.heads import ActionHeads
from qrover.policies.spaces import Box, Composite, Space, Values, hashable

MOST_INPUTS, MOST_FLAGS = 5_000, 1_000


def check_width(width: int, what: str, fix: str) -> None:
    if width > MOST_INPUTS:
        raise InputError(
            f"{what} has {width:,} numbers, and a reward is learned from {MOST_INPUTS:,} at most. {fix}"
        )


@dataclass(frozen=True)
class SimulatorInputs:
    """An action is one position among the listed ones, or else its entries, scaled to their range."""

    observations: Space
    action_space: Space

    @property
    def options(self) -> int:
        return self.action_space.count

    @property
    def names(self) -> list[str]:
        """Of each column of `states`. The flags of one choice share a name."""
        return list(_names(self.observations, "observation"))

    def states(self, values: Values) -> Array:
        return self.observations.encode(values)

    def actions(self, values: Values) -> Array:
        return ActionHeads(self.action_space, joint=self.action_space.listed).of_actions(values)

    def to_stored(self) -> tuple[JsonObject, Arrays]:
        return {"observations": self.observations.to_json(), "actions": self.action_space.to_json()}, {}

    @classmethod
    def from_stored(cls, spec: JsonObject, arrays: Arrays) -> Self:
        return cls(space_from_json(spec["observations"]), space_from_json(spec["actions"]))


def _names(space: Space, name: str) -> Iterator[str]:
    if isinstance(space, Composite):
        for key, part in zip(space.keys or range(len(space.parts)), space.parts, strict=True):
            yield from _names(part, f"{name}[{key!r}]")
    elif isinstance(space.leaves[0], Box) and space.width > 1:
        yield from (f"{name}[{column}]" for column in range(space.width))
    else:
        yield from [name] * space.width


class EncodedSteps(NamedTuple):
    states: Array
    actions: Array
    next_states: Array


@dataclass(frozen=True)
class LogInputs:
    """Continuous actions have no labels, and are taken as their numbers."""

    features: Features
    action_labels: Labels | None

    @classmethod
    def of(cls, log: Log) -> Self:
        """A state that is one label has a flag for each value. In several columns, numbers are ordered."""
        plain = not (log.features or log.states.columns) and len(log.states) <= MOST_FLAGS
        features = Features((log.state_column,), (log.states,)) if plain else as_measured(log).features
        assert features is not None
        inputs = cls(features, None if log.continuous_actions else log.actions)
        check_width(len(inputs.names), f"A state of {log.name}", "Leave out a column that has many labels.")
        return inputs

    def of_log(self, log: Log) -> EncodedSteps:
        """Where the next state is not known, the state is taken to stay as it is."""
        log = log.binning.raw if log.binning else log
        points, names = (
            log.points,
            log.features.names if log.features else log.states.columns or (log.state_column,),
        )
        if names != self.features.names:
            raise InputError(
                f"the reward is for the state ({', '.join(self.features.names)}), not ({', '.join(names)})."
            )
        if log.features != self.features:
            points = self.features.points(log.features.states(points) if log.features else log.states[:])
        following = np.where(log.next_state < 0, log.state, log.next_state)
        states, next_states = (self.features.inputs(points[rows]) for rows in (log.state, following))
        return EncodedSteps(states, self.actions(log.actions)[log.action], next_states)

    @property
    def options(self) -> int:
        return len(self.action_labels or ())

    @property
    def names(self) -> list[str]:
        columns = zip(self.features.names, self.features.labels, strict=True)
        return [name for name, labels in columns for _ in range(len(labels) if labels else 1)]

    def states(self, values: Values) -> Array:
        return self.features.inputs(self.features.points(values))

    def actions(self, values: Values) -> Array:
        if self.action_labels is None:
            return np.array(values, float).reshape(len(values), -1)
        return self.action_labels.indices([hashable(x) for x in values], "action")[:, None]

    def to_stored(self) -> tuple[JsonObject, Arrays]:
        features, arrays = self.features.to_stored()
        actions, names = self.action_labels.to_stored() if self.action_labels else (None, {})
        return {"features": features, "actions": actions}, nest("features", arrays) | nest("actions", names)

    @classmethod
    def from_stored(cls, spec: JsonObject, arrays: Arrays) -> Self:
        features = Features.from_stored(spec["features"], unnest("features", arrays))
        labelled = spec["actions"] is not None
        return cls(
            features, Labels.from_stored(spec["actions"], unnest("actions", arrays)) if labelled else None
        )


Inputs = SimulatorInputs | LogInputs
