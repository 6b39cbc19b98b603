"""The MDP: states, actions, and what each action may lead to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.model import matrices
from qrover.model.assemble import Draft, assemble
from qrover.model.dynamics import Dynamics, Outcomes
from qrover.model.start import start_distribution

if TYPE_CHECKING:
    import gymnasium as gym
    import polars as pl

SHARED_FROM = 1_000_000  # transitions; a copy of fewer costs next to nothing
MAX_FUNCTION_STATES = 1_000_000


class MDP:
    """A finite Markov decision process, checked when it is built. Make one with a `from_` method.

    `dynamics` and `outcomes` hold rewards to be maximised, so a model of costs holds them negated.
    """

    states: Labels
    actions: Labels
    start: Floats | None  # the chance of starting in each state
    cost: bool
    name: str  # the file, built-in or simulator, as the user named it
    details: dict[str, Any]  # JSON for reports and the terminal, such as a grid's map

    def __init__(
        self, draft: Draft, start: Any = None, name: str = "model", details: Mapping[str, Any] | None = None
    ) -> None:
        self._dynamics, self._outcomes = assemble(draft)
        self.states, self.actions, self.cost = draft.states, draft.actions, bool(draft.cost)
        self.start = start_distribution(start, self.states)
        self.name, self.details = name, dict(details or {})
        if self.states.columns:
            self.details.setdefault("state_columns", list(self.states.columns))
        self._sample_when_built: bytes | None = None

    @property
    def dynamics(self) -> Dynamics:
        self._check_unchanged()
        return self._dynamics

    @property
    def outcomes(self) -> Outcomes:
        self._check_unchanged()
        return self._outcomes

    def __repr__(self) -> str:
        return (
            f"<MDP {self.name}: {len(self.states):,} states, {len(self.actions):,} actions, "
            f"{len(self._outcomes.probability):,} transitions{', costs' if self.cost else ''}>"
        )

    @classmethod
    def from_arrays(
        cls,
        P: Any,
        R: Any,
        layout: Literal["SAS", "ASS"] | None = None,
        *,
        terminal: Any = None,
        allowed: Any = None,
        start: Any = None,
        cost: bool = False,
    ) -> "MDP":
        """From `P[state, action, next]` ("SAS") or `P[action, state, next]` ("ASS"): dense, or sparse in a list.

        `R` is R(s), R(s, a), or R(s, a, s') laid out like `P`. A false `allowed[state, action]` forbids an
        action, as does an R(s, a) of -inf (inf with `cost`). The states in `terminal` have no actions.
        """
        draft = matrices.arrays_draft(P, R, layout, allowed, terminal, cost)
        if matrices.is_sparse(P):
            draft = replace(draft, next_state=draft.next_state.copy(), probability=draft.probability.copy())
        return cls(draft, start, "arrays")

    @classmethod
    def from_pairs(
        cls,
        states: Any,
        actions: Any,
        P: Any,
        R: Any,
        *,
        terminal: Any = None,
        start: Any = None,
        cost: bool = False,
        copy: bool | None = None,
    ) -> "MDP":
        """From a row of `P` and a reward for each allowed pair `(states[i], actions[i])`, in any order.

        `R` may also be a matrix like `P`. From a million transitions up, the model shares the memory of a
        sparse `P`, which must then stay as it is; `copy=True` copies it whatever its size.
        """
        draft = matrices.pairs_draft(states, actions, P, R, terminal, cost)
        if copy := len(draft.probability) < SHARED_FROM if copy is None else copy:
            draft = replace(draft, next_state=draft.next_state.copy(), probability=draft.probability.copy())
        mdp = cls(draft, start, "pairs")
        matrices.check_dead_ends(draft, terminal, mdp._dynamics.state_start, mdp._dynamics.next_state)
        if not copy:
            mdp._sample_when_built = mdp._sample()
        return mdp

    def _sample(self) -> bytes:
        arrays = (self._dynamics.next_state, self._dynamics.probability)
        return b"".join(array[:: len(array) // 509 | 1].tobytes() + array[:256].tobytes() for array in arrays)

    def _check_unchanged(self) -> None:
        if self._sample_when_built is not None and self._sample_when_built != self._sample():
            raise InputError("P has changed since this model was built from it. Build it with copy=True.")
