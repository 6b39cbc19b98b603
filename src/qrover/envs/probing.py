"""What random play shows of a simulator, and the encoding of its observations that follows from that."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Flags, Floats
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.rollout import Deadline, Rollout
from qrover.envs.simulator import Simulator
from qrover.policies.encodings import Codes, Computed, Text, entries_by_channel, function_name, numbers_from
from qrover.policies.heads import ActionHeads
from qrover.policies.linear import takes_action
from qrover.policies.spaces import Action, Box, Composite, Observation, Opaque, Space, Values, as_rows

RANDOM_STEPS = 500
LARGEST_CODE, MOST_CODES = 31, 16  # a picture is brighter, or has more shades in a channel
MOST_LABELS = 100
# Episodes are started until so many in a row, and so many for each label that is known, show no new one.
FEWEST_STARTS, STARTS_PER_LABEL = 30, 8


class RandomPlay:
    """What a simulator shows under a uniformly random policy. No step is taken until one is needed."""

    def __init__(self, simulator: Simulator, seed: int) -> None:
        self.simulator, self.seed = simulator, seed

    @functools.cached_property
    def first(self) -> tuple[Observation, Flags | None]:
        return self.play(0)[0]

    @functools.cached_property
    def seen(self) -> list[tuple[Observation, Flags | None]]:
        """Observations, each with its mask."""
        return self.play(RANDOM_STEPS - 1)

    @functools.cached_property
    def encoded(self) -> Floats:
        return self.simulator.observations.encode([observation for observation, _ in self.seen]).astype(float)

    def play(self, steps: int, episode: int = 0) -> list[tuple[Observation, Flags | None]]:
        """It has no deadline, because no learner can be made without it."""
        envs, rng = self.simulator.vector_env("training", 1), random_stream(self.seed, "survey actions")
        rollout, space = Rollout(envs, Deadline(), autoreset=True), self.simulator.actions
        heads = ActionHeads(space, joint=space.listed)
        rollout.reset(derive_seed(self.seed, "survey") + episode, 1)

        def act(moving: list[int]) -> list[Action]:
            return heads.random_actions(1, envs.stack(envs.masks[:1]), rng)

        def shown() -> tuple[Observation, Flags | None]:
            return copy.deepcopy((envs.observations[0], envs.masks[0]))

        return [shown(), *(shown() for _ in rollout.run(act, steps))]


def choose_encoding(
    simulator: Simulator, seed: int, features: Callable[..., object] | None, earlier: Space | None
) -> Space:
    """How a network takes observations: by the user's `features`, as an `earlier` policy did, or as suits.

    A declared space does not tell a grid of codes from a picture, nor how many texts there are.
    """
    play, declared = RandomPlay(simulator, seed), simulator.observations
    if features is not None:
        return _computed(features, play)
    if earlier is not None and earlier.declared == declared and not isinstance(earlier, Computed):
        return earlier
    return declared if simulator.is_jax else _refined(declared, lambda observations: observations, play)


def _computed(function: Callable[..., object], play: RandomPlay) -> Computed:
    name, mdp = function_name(function), play.simulator.mdp
    if takes_action(function):
        raise InputError(
            f"A network takes features of the state alone. Write {name}(state), or use linear_q."
        )
    of_observation = (lambda state: function(mdp.states[state])) if mdp else function
    size = numbers_from(name, of_observation(play.first[0])).size
    if not size:
        raise InputError(f"{name} must return at least one number.")
    return Computed(play.simulator.observations, name, size, of_observation)


def _refined(space: Space, part_of: Callable[[Values], Values], play: RandomPlay) -> Space:
    """`part_of` takes this space's part of whole observations."""
    if isinstance(space, Composite):

        def inner(place: int, observations: Values) -> Values:
            return space.by_part(part_of(observations))[place][1]

        parts = (_refined(x, functools.partial(inner, place), play) for place, x in enumerate(space.parts))
        return dataclasses.replace(space, parts=tuple(parts))
    if isinstance(space, Opaque):
        return _text(space, part_of, play)
    if isinstance(space, Box) and np.dtype(space.type).kind in "iu" and len(space.shape) in (2, 3):
        return _codes(space, part_of, play)
    return space


def _codes(box: Box, part_of: Callable[[Values], Values], play: RandomPlay) -> Space:
    flags = min(box.low) >= 0 and max(box.high) <= 1
    if flags or np.abs(as_rows(part_of([play.first[0]]), box.shape, float)).max() > LARGEST_CODE:
        return box
    rows = as_rows(part_of([observation for observation, _ in play.seen]), box.shape, int)
    axis = None if len(box.shape) == 2 else 0 if box.shape[0] < min(box.shape[1:]) else 2
    channels = np.moveaxis(entries_by_channel(box, axis), -1, 0)
    known = tuple(tuple(np.unique(rows[:, entries]).tolist()) for entries in channels)
    small = np.abs(rows).max() <= LARGEST_CODE and max(map(len, known)) <= MOST_CODES
    return Codes(box, known, axis) if small and np.ptp(rows) else box


def _text(space: Opaque, part_of: Callable[[Values], Values], play: RandomPlay) -> Text:
    if not isinstance(part_of([play.first[0]])[0], str):
        raise space.refusal()
    labels = set(part_of([observation for observation, _ in play.seen]))
    episode = last_new = 0
    while len(labels) <= MOST_LABELS and episode - last_new < max(
        FEWEST_STARTS, STARTS_PER_LABEL * len(labels)
    ):
        episode += 1
        if (label := part_of([play.play(0, episode)[0][0]])[0]) not in labels:
            labels.add(label)
            last_new = episode
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"{play.simulator.name} shows over {MOST_LABELS} different texts, which is too many to take as "
            "labels. Give features=, a function from an observation to a list of numbers."
        )
    return Text(tuple(sorted(map(str, labels))))
