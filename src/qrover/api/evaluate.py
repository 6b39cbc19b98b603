"""`evaluate`: how good a policy is, on a model, in a simulator or from a log."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrover.api.problem import resolve
from qrover.core.errors import InputError
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.core.seeds import derive_seed
from qrover.core.settings import setting
from qrover.envs.score import Score, bands, scored
from qrover.envs.settings import SimulatorSettings, WorkerSettings
from qrover.logs.log import Log
from qrover.mdp.model import MDP
from qrover.policies.adapter import one_policy

VARIED_EPISODES, WATCHED_EPISODES = 300, 5


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(WorkerSettings, SimulatorSettings):
    episodes: int | None = setting(
        None,
        "episodes to play (default: 100, and more where they are short; 300 with vary; 5 when watched)",
        at_least=1,
        at_most=10**9,
    )
    watch: bool | None = setting(
        None, "show the agent in the simulator's own window (default: if its render_mode is human)"
    )
    discount: float = setting(
        1.0, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    confidence: float = setting(0.95, "of the interval", above=0, below=1)


def evaluate(
    policy: Any,
    problem: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Any:
    """The value of a `Policy`, a mapping from state to action, or a function.

    On an MDP it is exact (`.values`, `.value(state)`, `.mean`), unless `episodes` are asked for. In a
    simulator it is the mean return of fresh episodes (`.mean`, `.low`, `.high`); with `vary`,
    `.across` has the score in each part of each range. `watch=True` shows the agent in a window.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    if isinstance(problem, Log):
        from qrover.offline.evaluation import evaluate_on_log

        if env_kwargs or vary:
            raise InputError("env_kwargs and vary go with a simulator, not with a log. Leave them out.")
        return evaluate_on_log(one_policy(policy), problem, callback=callback, progress=progress, **settings)
    problem, env_kwargs = resolve(problem, env_kwargs)
    if isinstance(problem, MDP) and "episodes" not in settings and not (vary or settings.get("watch")):
        from qrover.api.results.solution import Solution
        from qrover.planning.evaluation import evaluate_policy

        for name in ("seed", "watch"):  # no episode is played
            settings.pop(name, None)
        policy = policy if isinstance(policy, Solution) and "horizon" in settings else one_policy(policy)
        return evaluate_policy(problem, policy, callback=callback, progress=progress, **settings)
    playing = EvaluationSettings.of(settings, "evaluate")
    with progress_reporter(callback, progress) as notify:
        return _simulate(one_policy(policy), problem, env_kwargs, vary, playing, notify)


def _simulate(
    policy: Any, problem: Any, env_kwargs: Any, vary: Any, settings: EvaluationSettings, notify: Callback
) -> Score:
    from qrover.envs.episodes import play_episodes
    from qrover.envs.simulator import Simulator

    varied, usual_count = settings.varying(vary), VARIED_EPISODES if vary else None
    with Simulator(problem, env_kwargs, settings.max_episode_steps, varied, settings.watch) as simulator:
        simulator.hire(settings)
        seed = derive_seed(settings.seed, "evaluate")
        asked = settings.episodes or (WATCHED_EPISODES if simulator.watched else usual_count)
        playing = functools.partial(play_episodes, simulator, policy, discount=settings.discount)
        for episodes, planned in scored(playing, seed, asked):
            notify(Progress("evaluating", len(episodes.returns), planned))
    returns, variation = simulator.sign * episodes.discounted, simulator.variation
    threshold = simulator.threshold if settings.discount == 1 else None
    return Score.of_episodes(
        returns,
        episodes.repeated,
        settings.confidence,
        capped=int(episodes.capped.sum()),
        across=bands(variation, seed, returns, threshold, settings.confidence) if variation else (),
        cost=simulator.sign < 0,
    )
