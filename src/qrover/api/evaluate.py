"""`evaluate`: how good a policy is, on a model, in a simulator or from a log."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qrover.api.problem import Problem, resolve
from qrover.api.results.solution import Solution
from qrover.core.errors import InputError
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.core.seeds import derive_seed
from qrover.core.settings import finite_number
from qrover.envs.score import Score, bands, estimate_metrics, score_episodes
from qrover.envs.settings import EvaluationSettings
from qrover.logs.log import Log, check_log
from qrover.mdp.model import MDP
from qrover.planning.settings import SolveSettings
from qrover.policies.adapter import policy_of
from qrover.policies.scoring import ScoringPolicy

if TYPE_CHECKING:
    from qrover.api.results.solution import PolicyValues
    from qrover.offline.evaluation import LogScore

VARIED_EPISODES, WATCHED_EPISODES = 300, 5


def evaluate(
    policy: object,
    problem: Problem,
    *,
    discount: float | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    vary: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> "Score | PolicyValues | LogScore":
    """The value of a `Policy`, a result that holds one, a mapping from state to action, or a function.

    On an MDP it is exact (`.values`, `.value(state)`, `.mean`, `.measures`), unless `episodes` are asked
    for. For those, and in a simulator, it is the Monte Carlo mean return (`.mean`, `.low`, `.high`) with its
    `.quantiles`, and the model's `.measures` or the `.metrics` of the last `info`. With `vary`, `.across` has
    the score in each part of each range, and `watch=True` shows the agent in a window. On a `Log` it is an
    off-policy estimate.
    """
    settings |= {"discount": discount, "episodes": episodes, "seed": seed}
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if isinstance(problem, Log):
        from qrover.offline.evaluation import evaluate_on_log

        if env_kwargs or vary:
            raise InputError("env_kwargs and vary go with a simulator, not with a log. Leave them out.")
        return evaluate_on_log(
            policy_of(policy), check_log(problem, "evaluate"), callback=callback, progress=progress, **given
        )
    problem, env_kwargs = resolve(problem, env_kwargs)
    if isinstance(problem, MDP) and episodes is None and not (vary or given.get("watch")):
        from qrover.api.evaluate_policy import evaluate_policy

        for name in ("seed", "watch"):  # no episode is played
            given.pop(name, None)
        policy = policy if isinstance(policy, Solution) and "horizon" in given else policy_of(policy)
        return evaluate_policy(problem, policy, callback=callback, progress=progress, **given)
    # A network knows a model as its simulator shows it, by the positions of states and actions.
    by_position = not isinstance(policy, Solution) and isinstance(policy_of(policy), ScoringPolicy)
    sampled = isinstance(problem, MDP) and not (vary or given.get("watch") or by_position)
    horizon = _horizon(given, problem) if sampled and isinstance(problem, MDP) else None
    checked = EvaluationSettings.of(given, "evaluate")
    with progress_reporter(callback, progress) as notify:
        if sampled and isinstance(problem, MDP):
            from qrover.api.evaluate_episodes import sample_episodes

            return sample_episodes(policy, problem, horizon, checked, notify)
        return _monte_carlo(policy, problem, env_kwargs, vary, checked, notify)


def _horizon(given: dict[str, Any], mdp: MDP) -> float | None:
    """Take the criterion out of the keywords for episodes of a model."""
    if given.pop("average", False):
        raise InputError("episodes have no long-run average. Give them a horizon, or leave out episodes.")
    if (
        (horizon := given.pop("horizon", None)) is not None
        and mdp.duration
        and finite_number(horizon, "horizon") > 0
    ):
        return float(horizon)
    return SolveSettings(discount=1, horizon=horizon).horizon


def _monte_carlo(
    given: object,
    problem: Problem,
    env_kwargs: Mapping[str, object] | None,
    vary: Mapping[str, object] | None,
    settings: EvaluationSettings,
    notify: Callback,
) -> Score:
    from qrover.envs.evaluation import Episodes, play_episodes, policy_for
    from qrover.envs.simulator import Simulator

    varied, usual_count = settings.varying(vary), VARIED_EPISODES if vary else None
    with Simulator(problem, env_kwargs, settings.max_episode_steps, varied, settings.watch) as simulator:
        simulator.start_workers(settings)
        policy, seed = policy_for(simulator, given), derive_seed(settings.seed, "evaluate")

        def play(skip: int, count: int) -> Iterator[Episodes]:
            return play_episodes(simulator, policy, seed + skip, count, settings.discount)

        asked = settings.episodes or (WATCHED_EPISODES if simulator.watched else usual_count)
        for episodes, planned in score_episodes(play, asked):
            notify(Progress("evaluating", len(episodes.returns), planned))
    returns, randomisation = signed(episodes.discounted, simulator.cost), simulator.randomisation
    threshold = simulator.threshold if settings.discount == 1 else None
    return replace(
        Score.of_episodes(returns, episodes.repeated, settings.confidence),
        capped=int(episodes.capped.sum()),
        across=bands(randomisation, seed, returns, threshold, settings.confidence) if randomisation else (),
        cost=simulator.cost,
        metrics=estimate_metrics(episodes, settings.confidence),
    )
