"""`estimate_values`: what each state is worth under a policy, from experience."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from qrover.agents.methods import MOST_TABLE_ENTRIES
from qrover.agents.tabular.settings import PredictionSettings, SimulatedPredictionSettings
from qrover.api.problem import Problem, resolve
from qrover.api.results.state_values import StateValues
from qrover.core.errors import InputError
from qrover.core.labels import Labels
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.envs.evaluation import policy_for
from qrover.envs.simulator import Simulator
from qrover.logs.log import Log, check_log
from qrover.policies.adapter import policy_of
from qrover.policies.table import TablePolicy

# The estimators load Numba, so each function imports those that it needs.
if TYPE_CHECKING:
    import polars as pl

    from qrover.agents.tabular.prediction import TDUpdates
    from qrover.agents.tabular.table import TransitionBatch

MOST_TRACED = 10_000_000


def estimate_values(
    source: Log | Problem,
    policy: object = None,
    *,
    discount: float | None = None,
    method: str = "model",
    env_kwargs: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> StateValues:
    """The value of each state under the behaviour policy of a `Log`, or under `policy` in a simulator.

    `method` is "direct" (Monte Carlo: the mean return; `first_visit`), "td" (`learning_rate`,
    `learning_rate_power`, `trace_decay` for TD(λ), `trace`) or "model" (count, then solve). A simulator is
    anything that `train` takes, with discrete observations, and also takes `episodes`, `max_episode_steps`
    and `seed`.
    """
    keywords = {"discount": discount, "method": method, **settings}
    if isinstance(source, Log):
        from qrover.offline.textbook import predict_on_log

        if policy is not None:
            raise InputError(
                "A log shows the values of past practice. For another policy, use evaluate(policy, log)."
            )
        prediction = PredictionSettings.of(keywords, "estimate_values")
        logged = predict_on_log(check_log(source, "estimate_values", labelled=True), prediction)
        return StateValues(states=source.states, method=prediction.method, **logged._asdict())
    if policy is None:
        raise InputError("A simulator needs a policy to follow: estimate_values(simulator, policy, ...).")
    chosen = SimulatedPredictionSettings.of(keywords, "estimate_values")
    with Simulator(*resolve(source, env_kwargs), chosen.max_episode_steps) as simulator:
        if not 0 < simulator.observations.count <= MOST_TABLE_ENTRIES:
            raise InputError(
                f"{simulator.name} has too many observations for a table of values. Use evaluate."
            )
        with progress_reporter(callback, progress) as notify:
            return _predict(simulator, policy_of(policy), chosen, notify)


def _predict(
    simulator: Simulator, policy: object, settings: SimulatedPredictionSettings, notify: Callback
) -> StateValues:
    from qrover.agents.tabular.prediction import TDPrediction, make_estimator
    from qrover.agents.tabular.stepping import state_labels

    mdp, states = simulator.mdp, state_labels(simulator)
    discount = settings.discount_for(model=mdp is not None)
    estimator, traced, episodes = make_estimator(settings, len(states), discount), [], 0
    for batch in _transitions(simulator, policy, settings, discount):
        if isinstance(estimator, TDPrediction) and settings.trace:
            traced.append((batch, estimator.learn(batch, trace=True)))
            if estimator.visits.sum() > MOST_TRACED:
                raise InputError(f"A trace holds at most {MOST_TRACED:,} steps. Ask for fewer episodes.")
        else:
            estimator.learn(batch)
        episodes += int(batch.done.sum())
        notify(Progress("estimating", episodes, settings.episodes))
    values = np.where(estimator.visits > 0, estimator.values, np.nan)
    if mdp:
        values = np.where(np.diff(mdp.dynamics.state_start) == 0, mdp.dynamics.terminal_value, values)
    return StateValues(
        states=states,
        values=signed(values, simulator.cost),
        visits=estimator.visits,
        method=settings.method,
        discount=discount,
        trace=_trace_frame(states, traced, simulator.cost) if traced else None,
    )


def _transitions(
    simulator: Simulator, policy: object, settings: SimulatedPredictionSettings, discount: float
) -> Iterator["TransitionBatch"]:
    """Whole episodes. A function of an env's observations is asked at each step, since it may be random."""
    from qrover.agents.tabular.sampling import SampledExperience, known_model
    from qrover.agents.tabular.stepping import record_episodes
    from qrover.planning.given import row_chances

    if mdp := known_model(simulator) if isinstance(policy, TablePolicy) else simulator.mdp:
        sampled = SampledExperience(simulator, mdp, discount, settings.seed)
        probabilities, allowed = row_chances(mdp, policy), sampled.known_masks()
        if (
            allowed is None or not probabilities[~allowed].any()
        ):  # or else the masks would overrule the policy
            return sampled.record(probabilities, settings.episodes)
    return record_episodes(simulator, policy_for(simulator, policy), settings.seed, settings.episodes)


def _trace_frame(
    states: Labels, traced: list[tuple["TransitionBatch", "TDUpdates"]], cost: bool
) -> "pl.DataFrame":
    import polars as pl

    parts = [{"cost" if cost else "reward": batch.reward, **updates._asdict()} for batch, updates in traced]
    figures = {name: signed(np.concatenate([part[name] for part in parts]), cost) for name in parts[0]}
    state = np.concatenate([batch.state for batch, _ in traced])
    return pl.DataFrame({**states.to_columns("state", state, taken=list(figures)), **figures})
