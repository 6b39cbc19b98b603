"""Choosing the features for a simulator, and measuring them under random play."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from qrover.core.arrays import Flags, Floats
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.simulator import Simulator
from qrover.policies.basis import Computed, Offered, Plain, numbers_from, takes_action
from qrover.policies.spaces import Box
from qrover.policies.tiles import Tiles, measurements
from qrover.rl.exploration import greedy

SURVEY_STEPS = 500
TILINGS = 16
MOST_TILED = 32  # measurements
NO_BOUND = 1_000.0  # standard deviations: simulators often declare a huge number where they mean none
FAR_FROM_ZERO = 2.0  # standard deviations
DEVIATIONS_TILED = 3.0  # on each side of the mean, where a measurement has no bound


class Survey:
    """What a simulator shows while its actions are drawn at random. No step is taken until one is needed."""

    def __init__(self, simulator: Simulator, seed: int) -> None:
        self.simulator, self.seed = simulator, seed

    @functools.cached_property
    def first(self) -> tuple[Any, Flags | None]:
        return self._walk(1)[0]

    @functools.cached_property
    def seen(self) -> list[tuple[Any, Flags | None]]:
        """Observations, each with its mask."""
        return self._walk(SURVEY_STEPS)

    @functools.cached_property
    def encoded(self) -> Floats:
        return self.simulator.observations.encode([observation for observation, _ in self.seen]).astype(float)

    def _walk(self, length: int) -> list[tuple[Any, Flags | None]]:
        lanes, rng = self.simulator.lanes("training", 1), random_stream(self.seed, "survey actions")
        actions = self.simulator.actions.values
        lanes.reset(derive_seed(self.seed, "survey"), 1)
        seen = [copy.deepcopy((lanes.observations[0], lanes.masks[0]))]
        while len(seen) < length:
            lanes.step([actions[greedy(rng.random(len(actions)), lanes.masks[0])]])
            seen.append(copy.deepcopy((lanes.observations[0], lanes.masks[0])))
        return seen


def computed(function: Callable[..., Any], survey: Survey) -> Computed:
    """The function is tried on a first state, to learn the shape of what it gives."""
    simulator, by_action = survey.simulator, takes_action(function)
    name = getattr(function, "__name__", "features").replace("<lambda>", "features")
    if (mdp := simulator.mdp) is None:
        state, mask = survey.first
        action = simulator.actions.values[0 if mask is None else int(mask.argmax())]
    else:  # its first allowed pair, since an episode may start at an end
        state = mdp.states[int(np.diff(mdp.dynamics.state_start).astype(bool).argmax())]
        action = mdp.actions[mdp.dynamics.action[0]]
    count = simulator.actions.count
    shape = numbers_from(name, function(state, action) if by_action else function(state)).shape
    if not shape[-1] or shape[:-1] not in ((), () if by_action else (count,)):
        rows = "" if by_action else f", or a row of them for each of the {count} actions"
        raise InputError(f"{name} must return a list of numbers{rows}, not an array of shape {shape}.")
    spaces = simulator.observations, simulator.actions
    return Computed(*spaces, name, list(shape), by_action, function, simulator.mdp)


def offered(simulator: Simulator) -> Offered:
    names = getattr(simulator.env.unwrapped, "feature_names", ())
    return Offered(simulator.observations, simulator.actions, list(map(str, names)))


def plain(survey: Survey) -> Plain:
    """A measurement that keeps far from 0 is taken from its mean, or it would look like the constant."""
    observations, mean = survey.simulator.observations, survey.encoded.mean(0)
    origin = mean * (measurements(observations) & (np.abs(mean) > FAR_FROM_ZERO * survey.encoded.std(0)))
    return Plain(observations, survey.simulator.actions, origin.tolist())


def tiled(survey: Survey, tilings: int | None, tiles: int | None) -> Tiles:
    """Tiles span each measurement's declared range or, lacking one, what random play reaches."""
    observations = survey.simulator.observations
    boxes = [leaf for leaf in observations.leaves if isinstance(leaf, Box)]
    if not boxes:
        return Tiles(observations, survey.simulator.actions, 1, 1, [], [])
    if (count := sum(box.width for box in boxes)) > MOST_TILED:
        raise InputError(
            f"Tile coding takes at most {MOST_TILED} measurements, and {survey.simulator.name} has "
            f"{count:,}. Give linear_q a feature function (features=), or use dqn or ppo."
        )
    low, high = np.hstack([box.bounds for box in boxes])
    rows = survey.encoded[:, measurements(observations)]
    mean, spread = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.inf)
    reach = DEVIATIONS_TILED * np.where(np.isfinite(spread), spread, 1.0)
    low = np.where(mean - low < NO_BOUND * spread, low, mean - reach)
    high = np.where(high - mean < NO_BOUND * spread, high, mean + reach)
    high = np.where(high > low, high, low + 1)
    tiles = tiles or (8 if count <= 2 else 5 if count <= 4 else 3)
    return Tiles(
        observations, survey.simulator.actions, tilings or TILINGS, tiles, low.tolist(), high.tolist()
    )
