"""The MDP: states, actions, and what each action may lead to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.mdp import matrices, sharing
from qrover.mdp.assemble import Draft, assemble
from qrover.mdp.description import Drawing, ModelSource
from qrover.mdp.dynamics import Dynamics, Outcomes
from qrover.mdp.start import start_distribution

if TYPE_CHECKING:
    import gymnasium as gym
    import polars as pl

MAX_FUNCTION_STATES = 1_000_000


class MDP:
    """A finite Markov decision process, checked when it is built. Make one with a `from_` method.

    `dynamics` and `outcomes` hold rewards to be maximised, so a model of costs holds them negated.
    """

    states: Labels
    actions: Labels
    dynamics: Dynamics
    outcomes: Outcomes
    start: Floats | None  # the chance of starting in each state
    cost: bool
    name: str  # the file, built-in or simulator, as the user named it
    drawing: Drawing
    source: ModelSource | None = None  # None for a model that was made in Python

    def __init__(
        self, draft: Draft, start: Any = None, name: str = "model", drawing: Drawing | None = None
    ) -> None:
        self.dynamics, self.outcomes = assemble(draft)
        self.states, self.actions, self.cost = draft.states, draft.actions, bool(draft.cost)
        self.start = start_distribution(start, self.states)
        self.name, self.drawing = name, drawing or Drawing(state_columns=tuple(self.states.columns))
        self._checksum: int | None = None  # of the user's P, while the model shares its memory

    def check_unchanged(self) -> None:
        """Refuse to go on if the model shares the memory of a matrix that has been edited since."""
        if self._checksum is not None and sharing.checksum(self.outcomes) != self._checksum:
            raise InputError("P has changed since this model was built from it. Build it with copy=True.")

    def stop_sharing(self) -> None:
        """For what goes on reading the model's arrays after a call has returned."""
        if self._checksum is not None:
            self.check_unchanged()
            own, self._checksum = sharing.copied(self.outcomes), None
            self.dynamics, self.outcomes = self.dynamics._replace(**own), self.outcomes._replace(**own)

    def __repr__(self) -> str:
        return (
            f"<MDP {self.name}: {len(self.states):,} states, {len(self.actions):,} actions, "
            f"{len(self.outcomes.probability):,} transitions{', costs' if self.cost else ''}>"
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
        """From `P[state, action, next]` ("SAS") or `P[action, state, next]` ("ASS").

        `P` is dense, or a list of sparse matrices. `R` is R(s), R(s, a), or R(s, a, s') laid out like `P`.
        A false `allowed[state, action]` forbids an action, as does an R(s, a) of -inf (inf with `cost`).
        The states in `terminal` have no actions.
        """
        draft = matrices.arrays_draft(P, R, layout, allowed, terminal, cost)
        return cls(
            replace(draft, **sharing.copied(draft)) if matrices.is_sparse(P) else draft, start, "arrays"
        )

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

        `R` may also be a matrix like `P`. A sparse `P` is copied, unless `copy` is False or it has 25 million
        entries or more. The model then shares its memory, and refuses to be used once `P` has changed.
        """
        draft = matrices.pairs_draft(states, actions, P, R, terminal, cost)
        copy = len(draft.probability) < sharing.SHARED_FROM if copy is None else copy
        if copy and matrices.is_sparse(P):
            draft = replace(draft, **sharing.copied(draft))
        mdp = cls(draft, start, "pairs")
        matrices.check_dead_ends(draft, terminal, mdp.dynamics.state_start, mdp.dynamics.next_state)
        if not copy:
            mdp._checksum = sharing.checksum(mdp.outcomes)
        return mdp

    @classmethod
    def from_table(
        cls,
        source: Any,
        *,
        state: str | Sequence[str] | None = None,
        action: str | Sequence[str] | None = None,
        next_state: str | Sequence[str] | None = None,
        probability: str | None = None,
        reward: str | None = None,
        cost: str | None = None,
        terminated: str | None = None,
        terminal: Any = None,
        start: Any = None,
        sheet: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> "MDP":
        """From a file or frame with a row for each outcome. A keyword names your own column for its role.

        `terminal` declares the states that end the episode: a list, "dead-ends" (all that have no rows)
        or "none". A next state without rows is refused unless it is declared or its row is `terminated`.
        """
        from qrover.mdp import table

        names = table.Columns(state, action, next_state, probability, reward, cost, terminated)
        read = table.read(source, names, sheet=sheet, encoding=encoding, decimal=decimal)
        keywords = names._asdict() | {"terminal": terminal, "start": start}
        keywords |= {"sheet": sheet, "encoding": encoding, "decimal": decimal}
        mdp = cls(table.table_draft(read, names, terminal, start), start, read.source)
        mdp.source = table.source_of(source, read.source, keywords)
        return mdp

    @classmethod
    def from_function(
        cls,
        actions: Callable[[Any], Iterable[Any] | None] | Iterable[Any],
        outcomes: Callable[[Any, Any], Iterable[Sequence[Any]]],
        start: Any = None,
        *,
        states: Iterable[Any] = (),
        terminal_value: Callable[[Any], float] | None = None,
        cost: bool = False,
        max_states: int = MAX_FUNCTION_STATES,
    ) -> "MDP":
        """From all that can be reached from `start` (a state, a list, or a mapping to chances) and `states`.

        `actions(state)` gives the allowed actions: none if the state is terminal, which is then worth
        `terminal_value(state)` or 0. `outcomes(state, action)` yields `(probability, next_state, reward)`,
        with a fourth item that is true if that step ends the episode.
        """
        from qrover.mdp.explore import Explorer, start_chances

        chances, states = start_chances(start), list(states)
        if chances is None and not states:
            raise InputError("from_function needs somewhere to begin: give start, or a list of states.")
        explorer = Explorer(actions, outcomes, max_states, cost)
        return cls(explorer.draft([*states, *(chances or ())], terminal_value), chances, "function")

    @classmethod
    def from_env(cls, env: Any, *, trust_table: bool = False, **options: Any) -> "MDP":
        """From the `P` table of a Gymnasium environment, or of an id made with `options`. No time limit.

        Refused where something is known to act outside the table, unless `trust_table`.
        """
        from qrover.mdp.gym_table import env_model

        return env_model(cls, env, trust_table, options)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each outcome. `from_table` makes of it a model with the same values."""
        from qrover.mdp.table import model_frame

        self.check_unchanged()
        return model_frame(self)

    def to_env(self, max_steps: int | None = None) -> "gym.Env[int, int]":
        """A Gymnasium environment whose observations and actions are positions in `states` and `actions`."""
        from qrover.mdp.env import ModelEnv

        self.stop_sharing()
        return ModelEnv(self, max_steps)
