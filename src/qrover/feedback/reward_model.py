"""A learned reward, which is linear in fixed features:

    r(s, a, s') = g(s') + Φ(s') - Φ(s) + h(s') [if the episode ends] + u(a) + aᵀ B s + c

The potential Φ rewards progress (Ng, Harada and Russell, 1999), and g rewards being somewhere. Nothing is
paid after an ending, so c, and the constant in h, say whether to end is good. Both are learned from the
answers like the rest, and the features are centred, so that without evidence an ending is neither sought nor
shunned. Endings of one kind often share an exact value, such as a speed or a stock of 0, which no smooth
function tells from the values near it. So h also has a flag for the mode of each column.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, nest, unnest
from qrover.feedback.comparisons import Segment
from qrover.feedback.inputs import Inputs, LogInputs, SimulatorInputs
from qrover.policies.packing import pack_json, unpack_json
from qrover.policies.spaces import Action, Observation
from qrover.rl.regression import COMBINED, SAMPLED_ROWS, SplineBasis

KNOTS = 7  # of the piecewise linear function of each column
INTERACTIONS = 64  # random features, each of two columns
MOST_CROSSED = 4_000  # products of an action's and a state's columns
ROWS_PER_BLOCK = 2_048
FEWEST_AT_MODE = 3  # different endings

# The roles of the features.
LEVEL, CHANGE, ENDING, ENDING_MODE, ACTION, CROSSED, CONSTANT, ENDING_CONSTANT = range(8)

_BASIS_ARRAYS = "action_mean", "mode_column", "mode"


class RewardBasis(NamedTuple):
    state: SplineBasis
    options: int  # of a discrete action, or 0
    action_mean: Floats
    mode_column: Indices  # the columns in which some endings share a value
    mode: Floats

    @classmethod
    def of(cls, segments: Sequence[Segment], options: int) -> Self:
        states, actions = (np.concatenate(column) for column in list(zip(*segments, strict=True))[:2])
        state = SplineBasis.of(states, KNOTS, INTERACTIONS)
        endings = np.unique(
            np.concatenate([states[:0], *(x.states[-1:] for x in segments if x.terminated)]), axis=0
        )
        modes = {}
        for column in np.unique(state.knot_column).tolist():
            values, counts = np.unique(endings[:, column], return_counts=True, equal_nan=False)
            if FEWEST_AT_MODE <= counts.max(initial=0) < len(endings):
                modes[column] = values[counts.argmax()]
        basis = cls(state, options, np.zeros(()), np.array([*modes], int), np.array([*modes.values()], float))
        sample = actions[:: len(actions) // SAMPLED_ROWS + 1]
        return basis._replace(action_mean=basis.of_actions(sample).mean(axis=0))

    @property
    def crossed(self) -> tuple[int, int]:
        """How many of the action's features, and of the state's, are multiplied."""
        shape = self.options or len(self.action_mean) // 3, len(self.state.gain)
        return shape if shape[0] * shape[1] <= MOST_CROSSED else (0, 0)

    def of_actions(self, actions: Array) -> Floats:
        if self.options:
            return ((actions == np.arange(self.options)) - self.action_mean).astype(np.float32)
        return (np.hstack([actions, np.abs(actions), actions**2]) - self.action_mean).astype(np.float32)

    def at_mode(self, states: Array) -> Flags:
        """Replay rounds to single precision."""
        return abs(states[:, self.mode_column] - self.mode) <= 1e-6 * abs(self.mode)

    def layout(self) -> tuple[Indices, Indices]:
        """The role of each feature, and its column of the state."""
        columns, (rows, width) = self.state.columns, self.crossed
        others = [len(self.action_mean), rows * width, 1, 1]
        roles = np.arange(8).repeat([len(columns)] * 3 + [len(self.mode)] + others)
        return roles, np.concatenate([*[columns] * 3, self.mode_column, np.full(sum(others), COMBINED)])

    def totals(self, segments: Sequence[Segment]) -> Floats:
        """The features summed over each segment, so that its return is their product with the weights."""
        (rows, width), found = self.crossed, []
        for states, actions, terminated in segments:
            state, action = self.state(states), self.of_actions(actions)
            crossed = (action[:, :rows].T @ state[:-1, :width]).ravel()
            ending = np.append(state[-1], self.at_mode(states[-1:])) * terminated
            parts = state[1:].sum(axis=0), state[-1] - state[0], ending, action.sum(axis=0)
            found.append(np.concatenate([*parts, crossed, [len(actions), terminated]]))
        return np.array(found, float)

    def rewards(
        self, weights: Floats, states: Array, actions: Array, following: Array, ends: Flags
    ) -> Floats:
        (rows, width), size = self.crossed, len(self.state.mean)
        cuts = np.cumsum([size, size, size + len(self.mode), len(self.action_mean), rows * width, 1])
        level, change, ending, acting, crossed, constant, at_end = np.split(weights.astype(np.float32), cuts)
        before, after, action = self.state(states), self.state(following), self.of_actions(actions)
        reward = after @ (level + change) - before @ change + action @ acting + constant
        reward[ends] += np.hstack([after[ends], self.at_mode(following[ends])]) @ ending + at_end
        return reward + ((action[:, :rows] @ crossed.reshape(rows, width)) * before[:, :width]).sum(axis=1)


@dataclass(frozen=True, eq=False, repr=False)
class RewardModel:
    """A reward that was learned from preferences. Call it with an observation, an action and the next one.

    Its unit is the judge's log odds: a clip whose total is higher by 1 is preferred e times as often. It
    ranks behaviour of the kind that the judge saw, and its total is no measure of how good a policy is.
    """

    inputs: Inputs
    basis: RewardBasis
    weights: Floats

    def __call__(
        self,
        observation: Observation,
        action: Action,
        next_observation: Observation,
        terminated: bool = False,
    ) -> float:
        states = self.inputs.states([observation, next_observation])
        return float(
            self.of_rows(states[:1], self.inputs.actions([action]), states[1:], np.array([terminated]))[0]
        )

    def of_rows(self, states: Array, actions: Array, next_states: Array, terminated: Flags) -> Floats:
        """For many steps, as the `inputs` encode them."""
        rewards = np.empty(len(states))
        for first in range(0, len(states), ROWS_PER_BLOCK):
            rows = slice(first, first + ROWS_PER_BLOCK)
            block = states[rows], actions[rows], next_states[rows], terminated[rows]
            rewards[rows] = self.basis.rewards(self.weights, *block)
        return rewards

    def returns(self, segments: Sequence[Segment]) -> Floats:
        return self.basis.totals(segments) @ self.weights if segments else np.empty(0)

    def to_arrays(self) -> Arrays:
        spec, inputs = self.inputs.to_stored()
        own = {"spec": pack_json(spec), "weights": self.weights}
        own |= {name: getattr(self.basis, name) for name in _BASIS_ARRAYS}
        return own | nest("state", self.basis.state._asdict()) | nest("inputs", inputs)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        spec = unpack_json(arrays["spec"])
        inputs = (LogInputs if "features" in spec else SimulatorInputs).from_stored(
            spec, unnest("inputs", arrays)
        )
        state = SplineBasis(**unnest("state", arrays))
        basis = RewardBasis(state, inputs.options, *(arrays[name] for name in _BASIS_ARRAYS))
        return cls(inputs, basis, arrays["weights"])

    def __repr__(self) -> str:
        return f"<RewardModel: {len(self.weights):,} features>"
