"""The values of a fixed policy, from episodes in a simulator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qrover.agents.tabular.counts import Counts, in_units, unit_of
from qrover.agents.tabular.recorded import TD, Direct, Trace, Transitions
from qrover.agents.tabular.settings import Prediction
from qrover.agents.tabular.sources import Sampled, known_model
from qrover.agents.tabular.spaces import Positions, labels_of
from qrover.agents.tabular.table import ENDED, TRANSITION
from qrover.api.results.state_values import StateValues
from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.progress import Callback, Progress
from qrover.core.seeds import derive_seed, random_stream
from qrover.core.settings import SeedSettings, setting
from qrover.envs.evaluation import batch_policy
from qrover.envs.simulator import Simulator
from qrover.planning.given import row_chances
from qrover.planning.graph import distances
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.solvers import policy_values
from qrover.planning.sweeps import is_terminal
from qrover.policies.table import TablePolicy

if TYPE_CHECKING:
    import polars as pl

SAMPLED_STEPS, STEPPED_STEPS = 2_000_000, 200_000
STEPS_A_BATCH = 5_000
MOST_TRACED = 10_000_000


@dataclass(frozen=True, kw_only=True)
class Watching(Prediction, SeedSettings):
    episodes: int | None = setting(
        None, "episodes to play (default: those of 2,000,000 sampled steps, or 200,000 others)", at_least=1
    )
    max_episode_steps: int | None = setting(
        None,
        "cut episodes at this length (default: the simulator's limit, or 10,000)",
        at_least=1,
        at_most=10**8,
    )


class Counted:
    """The values in the counted model of the policy's own chain."""

    def __init__(self, states: int, discount: float) -> None:
        self.states, self.discount, self.counts = states, discount, Counts()

    def learn(self, transitions: Transitions) -> None:
        rows = np.empty(len(transitions.state), TRANSITION)
        rows["row"], rows["reward"], rows["next_state"] = transitions[:3]
        self.counts.add(rows, self.states)

    @property
    def visits(self) -> Indices:
        return self.counts.sums[0].astype(np.int64)

    @property
    def values(self) -> Floats:
        chain = self.counts.model(np.arange(self.states + 1), self.visits > 0, 0.0)
        unit = unit_of(chain)
        return unit * policy_values(in_units(chain, unit), np.ones(len(chain.reward)), self.discount)


def predict(simulator: Simulator, policy: Any, settings: Watching, notify: Callback) -> StateValues:
    mdp, discount = simulator.mdp, settings.discount_for(model=simulator.mdp is not None)
    states = mdp.states if mdp else labels_of(simulator.observations, "state")
    estimator, traced, episodes = _estimator(settings, len(states), discount), [], 0
    for batch in _batches(simulator, policy, states, settings, discount):
        if isinstance(estimator, TD) and settings.trace:
            traced.append((batch, estimator.learn(batch, trace=True)))
            if estimator.visits.sum() > MOST_TRACED:
                raise InputError(f"A trace holds at most {MOST_TRACED:,} steps. Ask for fewer episodes.")
        else:
            estimator.learn(batch)
        episodes += int(batch.ended.sum())
        notify(Progress("estimating", episodes, settings.episodes))
    values, sign = np.where(estimator.visits > 0, estimator.values, np.nan), simulator.sign
    if mdp:
        values = np.where(np.diff(mdp.dynamics.state_start) == 0, mdp.dynamics.terminal_value, values)
    trace = _trace_frame(states, traced, sign) if traced else None
    return StateValues(states, sign * values + 0.0, estimator.visits, settings.method, discount, trace)


def _estimator(settings: Prediction, states: int, discount: float) -> Direct | TD | Counted:
    if settings.method == "td":
        return TD(states, discount, settings.rate(discount), settings.trace_decay)
    return (
        Counted(states, discount)
        if settings.method == "model"
        else Direct(states, discount, settings.first_visit)
    )


def _batches(
    simulator: Simulator, policy: Any, states: Labels, settings: Watching, discount: float
) -> Iterator[Transitions]:
    """Whole episodes. A function of a simulator's observations is asked at each step: it may be random."""
    if not (mdp := simulator.mdp or (isinstance(policy, TablePolicy) and known_model(simulator))):
        yield from _stepped(simulator, policy, Positions(states), settings)
        return
    source, chances = Sampled(simulator, mdp, discount, settings.seed), row_chances(mdp, policy)
    allowed = source.allowed()
    if allowed is not None and chances[~allowed].any():  # the mask would overrule the policy
        yield from _stepped(simulator, policy, Positions(states), settings)
        return
    _check_complete(source, chances)
    for steps, ended in source.record(chances, settings.episodes, SAMPLED_STEPS):
        yield Transitions.of(
            steps["state"], steps["reward"], steps["next_state"], steps["next_state"] == ENDED, ended
        )


def _check_complete(source: Sampled, chances: Floats) -> None:
    mdp, chain = source.mdp, induced_chain(source.mdp.dynamics, chances)
    missing = is_terminal(chain) & ~is_terminal(mdp.dynamics)
    if missing.any() and (distances(chain, missing)[0][source.world.starts] >= 0).any():
        state = short_repr(mdp.states[missing.argmax()])
        raise InputError(
            f"the policy has no action in some states that it reaches. Give it one, as for {state}."
        )


def _stepped(
    simulator: Simulator, policy: Any, positions: Positions, settings: Watching
) -> Iterator[Transitions]:
    act, lanes = (
        batch_policy(policy, simulator, random_stream(settings.seed, "policy")),
        simulator.lanes("evaluation", 1),
    )
    rows: list[tuple[int, float, int, bool, bool]] = []
    episodes, steps, seed = 0, 0, derive_seed(settings.seed, "prediction")
    while True:
        lanes.reset(seed + episodes, 1)
        state, ended, last = positions.of(lanes.observations[0]), False, steps + simulator.max_episode_steps
        while not ended:
            step = lanes.step(act(lanes.observations[:1], lanes.stack(lanes.masks[:1])), restart=False)[0]
            assert step is not None
            reached = ENDED if step.terminated else positions.of(step.observation)
            ended = step.ended or steps + 1 == last  # a vector's episodes are not cut for us
            rows.append((state, step.reward, reached, step.terminated, ended))
            state, steps = reached, steps + 1
        episodes += 1
        done = episodes == settings.episodes if settings.episodes else steps >= STEPPED_STEPS
        if done or len(rows) >= STEPS_A_BATCH:
            yield Transitions.of(*map(np.array, zip(*rows, strict=True)))
            rows = []
        if done:
            return


def _trace_frame(states: Labels, traced: list[tuple[Transitions, Trace]], sign: float) -> "pl.DataFrame":
    import polars as pl

    columns = zip(*((batch.state, batch.reward, *trace) for batch, trace in traced), strict=True)
    state, *figures = map(np.concatenate, columns)
    names = ["reward" if sign > 0 else "cost", *Trace._fields]
    working = {name: sign * figure for name, figure in zip(names, figures, strict=True)}
    return pl.DataFrame({**states.to_columns("state", state, taken=names), **working})
