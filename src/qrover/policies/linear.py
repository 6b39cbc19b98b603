"""The policy that takes the action with the highest weighted sum of features."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.core.errors import InputError
from qrover.policies.base import StoredPolicy
from qrover.policies.basis import Active, Basis, Computed, Offered, Plain, takes_action
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Values, space_from_json
from qrover.policies.tiles import Tiles

BASES: dict[str, type[Basis]] = {each.kind: each for each in (Plain, Tiles, Offered, Computed)}


class LinearPolicy(ScoringPolicy):
    """`q_values` are Q-values after `linear_q`; after `cross_entropy` they only rank the actions.

    Where rewards were learned less an offset, `baseline` gives back what that adds to every Q-value of a
    state: weights on the features of its best action, and a constant.
    """

    kind = "linear"

    def __init__(self, basis: Basis, weights: Floats, baseline: Floats | None = None) -> None:
        self.basis, self.weights, self.baseline = basis, np.array(weights, float), baseline
        self.observations, self.actions = basis.observations, basis.actions
        if self.weights.shape != (basis.size,):
            raise InputError(f"The features take {basis.size:,} weights, not {self.weights.size:,}.")

    def with_features(self, function: Callable[..., Any]) -> Self:
        """This policy with its feature function, which a run folder does not hold."""
        basis = self.basis
        if not isinstance(basis, Computed):
            raise InputError("This policy was trained without a feature function, so it takes none.")
        if takes_action(function) != basis.by_action:
            arguments = "(state, action)" if basis.by_action else "(state)"
            raise InputError(f"The policy was trained on {basis.name}{arguments}. Give that function.")
        return type(self)(dataclasses.replace(basis, function=function), self.weights, self.baseline)

    def scores(self, features: Values) -> Floats:
        """Takes observations as they are, since a basis does its own encoding."""
        return self.values(self.basis.active(features, self._flags(None, features)))

    def values(self, active: Active) -> Floats:
        scores = active.scores(self.weights)
        if self.baseline is None:
            return scores
        of_best = np.take_along_axis(active.scores(self.baseline[:-1]), scores.argmax(-1)[:, None], -1)
        return scores + of_best + self.baseline[-1]

    def q_values(self, state: Any) -> Array:
        return self.scores([state])[0]

    def batch(self, states: Values, mask: Any = None) -> Values:
        return self._named(
            self.basis.active(states, self._flags(mask, states)).scores(self.weights).argmax(-1)
        )

    def to_stored(self) -> StoredPolicy:
        spaces = {"observations": self.observations.to_json(), "actions": self.actions.to_json()}
        spec = {**spaces, "basis": self.basis.kind, "fields": self.basis.to_json()}
        baseline = {} if self.baseline is None else {"baseline": self.baseline}
        return StoredPolicy(spec, {"weights": self.weights} | baseline)

    @classmethod
    def from_stored(cls, stored: StoredPolicy) -> Self:
        spec, arrays = stored
        spaces = space_from_json(spec["observations"]), space_from_json(spec["actions"])
        return cls(BASES[spec["basis"]](*spaces, **spec["fields"]), arrays["weights"], arrays.get("baseline"))

    def __repr__(self) -> str:
        return f"<LinearPolicy: {self.basis.size:,} weights on {self.basis.kind} features>"
