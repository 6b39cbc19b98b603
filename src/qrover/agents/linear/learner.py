"""What the linear learners share: choosing the features for a simulator, and the policy of some weights."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from qrover.agents.tabulation import tabulate
from qrover.core.arrays import Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.errors import InputError
from qrover.core.objective import SIMULATOR_DISCOUNT, discount_setting, signed
from qrover.core.settings import Settings, setting
from qrover.envs.probing import RandomPlay
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.encodings import function_name, numbers_from
from qrover.policies.linear import (
    ActiveFeatures,
    Basis,
    FeatureFunction,
    FunctionBasis,
    LinearPolicy,
    ModelLabels,
    ObservationBasis,
    OfferedBasis,
    TileCoding,
    offered_features,
    takes_action,
)
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.policies.spaces import Box, Observation
from qrover.training.learner import Learner

TILINGS = 16
MOST_TILED = 32  # measurements
# In standard deviations of a measurement:
MOST_BOUND_DISTANCE = 1_000.0  # simulators often declare a huge bound where they mean none
FAR_FROM_ZERO = 2.0
TILED_RANGE = 3.0  # on each side of the mean, where a measurement has no bound


@dataclass(frozen=True, kw_only=True)
class LinearQSettings(Settings):
    """These are not in `q_learning.py`, because that loads Numba and `--help` must not."""

    discount: float = discount_setting(SIMULATOR_DISCOUNT)
    learning_rate: float = setting(
        0.3, "α: the share of each error that is corrected, at first", above=0, at_most=1
    )
    trace_decay: float = setting(0.9, "λ: how far back a reward reaches at once", at_least=0, at_most=1)
    epsilon: float = setting(1.0, "the chance of a random action, at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.05, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(5_000, "steps over which epsilon falls in a straight line", at_least=1)
    envs: int = setting(8, "copies of the simulator to step in turn", at_least=1, at_most=4096)
    tilings: int | None = setting(
        None, "shifted grids in tile coding (default: 16)", at_least=1, at_most=1024
    )
    tiles: int | None = setting(
        None,
        "tiles across each measurement (default: 8 for one or two measurements, fewer for more)",
        at_least=1,
        at_most=10_000,
    )


def function_basis(function: FeatureFunction, play: RandomPlay) -> FunctionBasis:
    """The function is tried on a first state, to learn the shape of what it gives."""
    simulator, by_action = play.simulator, takes_action(function)
    name = function_name(function)
    if (mdp := simulator.mdp) is None:
        state, mask = play.first
        action = simulator.actions.values[0 if mask is None else int(mask.argmax())]
    else:  # its first allowed pair, since an episode may start in a terminal state
        state = mdp.states[int(np.diff(mdp.dynamics.state_start).astype(bool).argmax())]
        action = mdp.actions[mdp.dynamics.action[0]]
    count = simulator.actions.count
    shape = numbers_from(name, function(state, action) if by_action else function(state)).shape
    if not shape[-1] or shape[:-1] not in ((), () if by_action else (count,)):
        rows = "" if by_action else f", or a row of them for each of the {count} actions"
        raise InputError(f"{name} must return a list of numbers{rows}, not an array of shape {shape}.")
    spaces = simulator.observations, simulator.actions
    model = ModelLabels(mdp.states, mdp.actions, np.diff(mdp.dynamics.state_start) == 0) if mdp else None
    return FunctionBasis(
        *spaces, name=name, shape=list(shape), by_action=by_action, function=function, model=model
    )


def observation_basis(play: RandomPlay) -> ObservationBasis:
    """A measurement that keeps far from 0 is taken from its mean, or it would look like the constant."""
    observations, mean = play.simulator.observations, play.encoded.mean(0)
    origin = mean * (observations.measured & (np.abs(mean) > FAR_FROM_ZERO * play.encoded.std(0)))
    return ObservationBasis(observations, play.simulator.actions, origin.tolist())


def tile_coding(play: RandomPlay, tilings: int | None, tiles: int | None) -> TileCoding:
    """Tiles span each measurement's declared range or, lacking one, what random play reaches."""
    observations, actions = play.simulator.observations, play.simulator.actions
    boxes = [leaf for leaf in observations.leaves if isinstance(leaf, Box)]
    if not boxes:
        return TileCoding(observations, actions, tilings=1, tiles=1, low=[], high=[])
    if (count := sum(box.width for box in boxes)) > MOST_TILED:
        raise InputError(
            f"Tile coding takes at most {MOST_TILED} measurements, and {play.simulator.name} has "
            f"{count:,}. Give linear_q a feature function (features=), or use dqn or ppo."
        )
    low, high = np.hstack([box.bounds for box in boxes])
    rows = play.encoded[:, observations.measured]
    mean, deviation = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.inf)
    reach = TILED_RANGE * np.where(np.isfinite(deviation), deviation, 1.0)
    low = np.where(mean - low < MOST_BOUND_DISTANCE * deviation, low, mean - reach)
    high = np.where(high - mean < MOST_BOUND_DISTANCE * deviation, high, mean + reach)
    high = np.where(high > low, high, low + 1)
    tiles = tiles or (8 if count <= 2 else 5 if count <= 4 else 3)
    return TileCoding(
        observations, actions, tilings=tilings or TILINGS, tiles=tiles, low=low.tolist(), high=high.tolist()
    )


class LinearLearner(Learner):
    """The features are the user's function, or else those that the simulator offers, or else a default."""

    weights: Floats
    scores_are_values = True  # or else they only rank the actions

    def __init__(
        self, simulator: Simulator, discount: float, seed: int, features: FeatureFunction | None
    ) -> None:
        super().__init__(simulator, discount, seed)
        self.random_play = RandomPlay(simulator, seed)
        self.basis: Basis
        if features is not None:
            self.basis = function_basis(features, self.random_play)
        elif offered_features(simulator.observations):
            names = getattr(simulator.env.unwrapped, "feature_names", ())
            self.basis = OfferedBasis(simulator.observations, simulator.actions, list(map(str, names)))
        else:
            self.basis = self._default_basis()
        # A model's policy is a table, so only the latest can be shown beside its weights.
        self.keeps_latest_policy = simulator.mdp is not None

    @abstractmethod
    def _default_basis(self) -> Basis: ...

    def _check_size(self, method: str, most: int) -> None:
        if self.basis.size > most:
            raise InputError(
                f"{method} takes at most {most:,} weights, and {self.simulator.name} needs "
                f"{self.basis.size:,}. Give it fewer features (features=), or use dqn or ppo."
            )

    def _active(self, states: list[Observation], mask: Flags | None) -> ActiveFeatures:
        try:
            return self.basis.active(states, mask)
        except InputError as error:
            if isinstance(self.basis, FunctionBasis):
                raise
            raise InputError(f"{self.simulator.name} gave a bad observation. {error}") from None

    def _baseline(self) -> Floats | None:
        """As `LinearPolicy` takes it."""
        return None

    def policy(self) -> Policy:
        linear = LinearPolicy(self.basis, self.weights, self._baseline())
        if (mdp := self.simulator.mdp) is None:
            return linear

        def scores(states: Indices, allowed: Flags) -> Floats:
            return linear.values(self._active(states.tolist(), allowed))

        return tabulate(mdp, scores, are_q_values=self.scores_are_values)

    def artifacts(self) -> Arrays:
        return {"weights": signed(self.weights.copy(), self.simulator.cost)} if self.simulator.mdp else {}

    def state(self) -> Arrays:
        return nest("policy", pack_policy(LinearPolicy(self.basis, self.weights)))

    def restore(self, state: Arrays) -> None:
        saved = unpack_policy(unnest("policy", state))
        assert isinstance(saved, LinearPolicy)
        if (saved.basis.kind, saved.basis.size) != (self.basis.kind, self.basis.size):
            raise InputError("the features have changed since the run began")
        self.weights = saved.weights
        if not isinstance(
            saved.basis, FunctionBasis
        ):  # the ranges of tiles were measured, and may not repeat
            self.basis = saved.basis
