"""The MDP: states, actions, and what each action may lead to."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels
from qrover.core.progress import Callback, progress_reporter
from qrover.mdp import matrices
from qrover.mdp.assemble import RawModel, assemble
from qrover.mdp.description import Drawing, ModelSource
from qrover.mdp.dynamics import ACCRUED, DURATION, Amount, Dynamics, Outcomes
from qrover.mdp.endpoints import start_distribution
from qrover.mdp.functions import ActionFunction, OutcomeFunction, StateExplorer, start_chances

if TYPE_CHECKING:
    import gymnasium as gym
    import polars as pl

    from qrover.mdp.enumeration import Enumeration

MAX_FUNCTION_STATES = 1_000_000


class MDP:
    """A finite Markov decision process, checked when it is built. Make one with a `from_` method.

    `dynamics` and `outcomes` hold rewards to be maximised, so a model of costs holds them negated.
    """

    states: Labels
    actions: Labels
    dynamics: Dynamics
    outcomes: Outcomes
    measures: dict[str, Amount]
    duration: Amount | None  # None where each step takes one unit of time
    accrued: Amount | None  # the part of the reward, or of the cost, that comes as time passes
    continuous_time: bool  # the model has rates, so `duration` is the mean time until the next event
    start: Floats | None  # the chance of starting in each state
    cost: bool
    name: str  # the file, built-in or simulator, as the user named it
    drawing: Drawing
    source: ModelSource | None = None  # None for a model that was made in Python
    enumeration: "Enumeration | None" = None  # of the function that `from_dynamics` was given

    def __init__(
        self, raw: RawModel, start: object = None, name: str = "model", drawing: Drawing | None = None
    ) -> None:
        self.dynamics, self.outcomes, self.measures = assemble(raw)
        self.duration, self.continuous_time = self.measures.pop(DURATION, None), raw.continuous_time
        self.accrued = self.measures.pop(ACCRUED, None)
        self.states, self.actions, self.cost = raw.states, raw.actions, bool(raw.cost)
        self.start = start_distribution(start, self.states)
        self.name, self.drawing = name, drawing or Drawing(state_columns=tuple(self.states.columns))
        self._checksum: int | None = None  # of the user's P, while the model shares its memory

    def check_unchanged(self) -> None:
        """Refuse to go on if the model shares the memory of a matrix that has been edited since."""
        if self._checksum is not None and matrices.checksum(self.outcomes) != self._checksum:
            raise InputError("P has changed since this model was built from it. Build it with copy=True.")

    def stop_sharing(self) -> None:
        """Copy any memory that is shared with P, for a caller that will go on reading it later."""
        if self._checksum is not None:
            self.check_unchanged()
            next_state, probability = matrices.copied_transitions(self.outcomes)
            self.dynamics = self.dynamics._replace(next_state=next_state, probability=probability)
            self.outcomes = self.outcomes._replace(next_state=next_state, probability=probability)
            self._checksum = None

    def start_value(self, values: Floats) -> float | None:
        """The mean of some values under the start, if the model has one. Other states may be infinite."""
        if self.start is None:
            return None
        with np.errstate(invalid="ignore"):
            return float((self.start * values)[self.start > 0].sum())

    def __repr__(self) -> str:
        return (
            f"<MDP {self.name}: {len(self.states):,} states, {len(self.actions):,} actions, "
            f"{len(self.outcomes.probability):,} transitions{', costs' if self.cost else ''}>"
        )

    @classmethod
    def from_arrays(
        cls,
        P: object,
        R: object,
        layout: Literal["SAS", "ASS"] | None = None,
        *,
        terminal: object = None,
        allowed: ArrayLike | None = None,
        start: object = None,
        cost: bool = False,
    ) -> "MDP":
        """From `P[state, action, next]` ("SAS") or `P[action, state, next]` ("ASS").

        `P` is dense, or a list of sparse matrices. `R` is R(s), R(s, a), or R(s, a, s') laid out like `P`.
        A false `allowed[state, action]` forbids an action, as does an R(s, a) of -inf (inf with `cost`).
        The states in `terminal` have no actions.
        """
        raw = matrices.read_arrays(P, R, layout, allowed, terminal, cost)
        return cls(matrices.with_own_transitions(raw) if matrices.is_sparse(P) else raw, start, "arrays")

    @classmethod
    def from_pairs(
        cls,
        states: ArrayLike,
        actions: Collection[Label],
        P: object,
        R: object,
        *,
        terminal: object = None,
        start: object = None,
        cost: bool = False,
        copy: bool | None = None,
    ) -> "MDP":
        """From a row of `P` and a reward for each allowed pair `(states[i], actions[i])`, in any order.

        `R` may also be a matrix like `P`. A sparse `P` is copied, unless `copy` is False or it has 25 million
        entries or more. The model then shares its memory, and refuses to be used once `P` has changed.
        """
        raw = matrices.read_pairs(states, actions, P, R, terminal, cost)
        copy = len(raw.probability) < matrices.SHARED_FROM if copy is None else copy
        if copy and matrices.is_sparse(P):
            raw = matrices.with_own_transitions(raw)
        mdp = cls(raw, start, "pairs")
        matrices.check_dead_ends(raw, terminal, mdp.dynamics)
        if not copy:
            mdp._checksum = matrices.checksum(mdp.outcomes)
        return mdp

    @classmethod
    def from_table(
        cls,
        source: object,
        *,
        state: str | Sequence[str] | None = None,
        action: str | Sequence[str] | None = None,
        next_state: str | Sequence[str] | None = None,
        probability: str | None = None,
        reward: str | None = None,
        cost: str | None = None,
        terminated: str | None = None,
        rate: str | None = None,
        duration: str | None = None,
        measures: str | Sequence[str] | None = None,
        terminal: object = None,
        start: object = None,
        sheet: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> "MDP":
        """From a file or frame with a row for each outcome. A keyword names your own column for its role.

        A `rate` column may stand in place of `probability`, and a `duration` column beside it. `measures`
        names columns that are valued beside the reward, and that `solve` can constrain.

        `terminal` declares the states that end the episode: a list, "dead-ends" (all that have no rows)
        or "none". A next state without rows is refused unless it is declared or its row is `terminated`.
        """
        from qrover.mdp import table
        from qrover.tables.sources import read_table

        names = table.ModelColumns(
            state=state,
            action=action,
            next_state=next_state,
            probability=probability,
            reward=reward,
            cost=cost,
            terminated=terminated,
            rate=rate,
            duration=duration,
            measures=measures,
        )
        cells = read_table(source, names.every(), sheet=sheet, encoding=encoding, decimal=decimal)
        keywords = names._asdict() | {"terminal": terminal, "start": start}
        keywords |= {"sheet": sheet, "encoding": encoding, "decimal": decimal}
        mdp = cls(table.read_model(cells, names, terminal, start), start, cells.source)
        mdp.source = table.source_of(source, cells.source, keywords)
        return mdp

    @classmethod
    def from_function(
        cls,
        actions: ActionFunction | Iterable[Label],
        outcomes: OutcomeFunction,
        start: object = None,
        *,
        states: Iterable[Label] = (),
        terminal_value: Callable[[Label], float] | None = None,
        cost: bool = False,
        rate: bool = False,
        max_states: int = MAX_FUNCTION_STATES,
    ) -> "MDP":
        """From all that can be reached from `start` (a state, a list, or a mapping to chances) and `states`.

        `actions(state)` gives the allowed actions: none if the state is terminal, which is then worth
        `terminal_value(state)` or 0. `outcomes(state, action)` yields `(probability, next_state, reward)`,
        with a fourth item that is true if that step ends the episode, and a last that is a dict of measures
        and any "duration". With `rate`, the first item is the rate of an event.
        """
        chances, states = start_chances(start), list(states)
        if chances is None and not states:
            raise InputError("from_function needs somewhere to begin: give start, or a list of states.")
        explorer = StateExplorer(actions, outcomes, max_states, cost, rate)
        return cls(explorer.explore([*states, *(chances or ())], terminal_value), chances, "function")

    @classmethod
    def from_dynamics(
        cls,
        step: Callable[..., object],
        states: Mapping[str, Iterable[Label] | int],
        actions: Mapping[str, Iterable[Label] | int] | Iterable[Label] | int,
        noise: object = None,
        *,
        allowed: Callable[..., object] | None = None,
        start: object = None,
        terminal: object = None,
        cost: bool = False,
        rate: bool = False,
        callback: Callback | None = None,
        progress: bool | None = None,
    ) -> "MDP":
        """From `step(state, action, noise)`, which gives `(next_state, reward)` for NumPy arrays of each.

        `states` maps the name of each part to its values; floats are a grid. `step` may add a dict of
        measures and any "duration". `noise` maps values to chances (to rates, with `rate`), or is a SciPy
        distribution, or a function that gives either from the state, or from the state and the action.
        `allowed(state, action)` and `terminal(state)` give flags; `terminal` may also list states.
        """
        from qrover.mdp.enumeration import Enumeration
        from qrover.mdp.transition_function import TransitionFunction

        function = TransitionFunction(step, states, actions, noise, allowed, bool(cost), bool(rate))
        enumeration = Enumeration(function, terminal)
        chances = start_distribution(start, enumeration.labels)
        with progress_reporter(callback, progress) as notify:
            mdp = cls(enumeration.build(notify), chances, "the model")
        mdp.enumeration = enumeration
        return mdp

    @classmethod
    def from_env(
        cls, env: "str | gym.Env[Any, Any]", *, trust_table: bool = False, **options: object
    ) -> "MDP":
        """From the `P` table of a Gymnasium environment, or of an id made with `options`. No time limit.

        Refused where something is known to act outside the table, unless `trust_table`.
        """
        from qrover.mdp import env as gym_tables

        if isinstance(env, str):
            with gym_tables.make_env(env, options) as made:
                mdp = cls.from_env(made, trust_table=trust_table)
            mdp.name, mdp.source = env, gym_tables.source_of(env, options)
            return mdp
        env = gym_tables.check_table(env, trust_table, options)
        if isinstance(env.unwrapped, gym_tables.ModelEnv):
            return env.unwrapped.mdp
        raw = gym_tables.read_model(env)
        return cls(raw, gym_tables.start_of(env), gym_tables.name_of(env), gym_tables.drawing_of(env, raw))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each outcome. `from_table` makes of it a model with the same values."""
        from qrover.mdp.table import model_frame

        self.check_unchanged()
        return model_frame(self)

    def to_env(self, max_steps: int | None = None) -> "gym.Env[int, int]":
        """A Gymnasium environment whose observations and actions are positions in `states` and `actions`."""
        from qrover.mdp.env import ModelEnv

        if self.duration:
            raise InputError(
                f"the steps of {self.name} take different times, which a simulator cannot tell. Use solve, "
                "or evaluate on the model itself."
            )
        self.stop_sharing()
        return ModelEnv(self, max_steps)
