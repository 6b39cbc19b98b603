"""`evaluate`: how good a policy is, on a model, in a simulator or from a log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrover.api.problem import resolve
from qrover.core.estimate import Estimate
from qrover.core.progress import Callback, Progress, watching
from qrover.core.seeds import derive
from qrover.core.settings import Settings, setting
from qrover.model.mdp import MDP
from qrover.runs.result import Result


@dataclass(frozen=True, kw_only=True)
class Playing(Settings):
    episodes: int = setting(100, "episodes to play", at_least=1, at_most=10**9)
    seed: int = setting(0, "fixes the episodes", at_least=0)
    discount: float = setting(
        1.0, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    confidence: float = setting(0.95, "of the interval", above=0, below=1)
    max_episode_steps: int | None = setting(
        None, "cut episodes at this length (default: the simulator's limit, or 10,000)", at_least=1
    )


@dataclass(frozen=True)
class Score(Estimate):
    """The mean return of whole episodes. `capped` of them had not ended at `max_episode_steps`."""

    capped: int = 0

    def __str__(self) -> str:
        return super().__str__() + (
            f", with {self.capped:,} unfinished episodes cut short" * bool(self.capped)
        )


def evaluate(
    policy: Any,
    problem: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Any:
    """The value of a `Policy`, a mapping from state to action, or a function.

    On an MDP it is exact (`.values`, `.value(state)`, `.mean`), unless `episodes` are asked for. In a
    simulator it is the mean return of fresh episodes (`.mean`, `.low`, `.high`).
    """
    policy = policy.to_record().policy if isinstance(policy, Result) else policy
    problem, env_kwargs = resolve(problem, env_kwargs)
    settings = {name: value for name, value in settings.items() if value is not None}
    if isinstance(problem, MDP) and "episodes" not in settings:
        from qrover.planning.evaluation import evaluate_policy

        return evaluate_policy(problem, policy, callback=callback, progress=progress, **settings)
    with watching(callback, progress) as notify:
        return _simulate(policy, problem, env_kwargs, Playing.of(settings, "evaluate"), notify)


def _simulate(
    policy: Any, problem: Any, env_kwargs: Mapping[str, Any] | None, settings: Playing, notify: Callback
) -> Score:
    from qrover.envs.episodes import play
    from qrover.envs.simulator import Simulator

    with Simulator(problem, env_kwargs, settings.max_episode_steps) as simulator:
        seed = derive(settings.seed, "evaluate")
        for episodes in play(simulator, policy, seed, settings.episodes, settings.discount):
            notify(Progress("evaluating", len(episodes.returns), settings.episodes))
    sign = -1 if simulator.mdp and simulator.mdp.cost else 1
    estimate = Estimate.of(sign * episodes.discounted, settings.confidence)
    return Score(**estimate.as_dict(), capped=int(episodes.capped.sum()))
