"""`evaluate` with episodes of a model: the spread of the returns and of each measure."""

import math
from dataclasses import replace

import numpy as np

from qrover.api.results.solution import Solution
from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.progress import Callback, Progress
from qrover.core.seeds import random_stream
from qrover.envs.score import Score
from qrover.envs.settings import EPISODE_CAP, EvaluationSettings
from qrover.mdp.model import MDP
from qrover.planning.given import row_sampler
from qrover.planning.simulation import ModelSampler, RowChooser
from qrover.policies.adapter import FunctionPolicy, as_policy

BATCH = 20_000  # episodes that are played side by side


def sample_episodes(
    given: object, mdp: MDP, horizon: float | None, settings: EvaluationSettings, notify: Callback
) -> Score:
    mdp.check_unchanged()
    rng, count, batch = random_stream(settings.seed, "evaluate"), settings.episodes or 1, BATCH
    if isinstance(given, Solution) and given.settings.horizon and horizon:
        choose, reset = _by_step(given, mdp, horizon, rng), lambda: None
    else:
        policy = as_policy(given, mdp.states, mdp.actions)
        draw, reset = row_sampler(mdp, policy, rng), policy.reset
        choose = lambda step, states: draw(states)  # noqa: E731
        # As in exact evaluation, a plain function is taken to depend on the state alone.
        batch = 1 if policy.has_memory and not isinstance(policy, FunctionPolicy) else BATCH
    max_steps = settings.max_episode_steps or (math.inf if horizon else EPISODE_CAP)
    sampler, played = ModelSampler(mdp, settings.discount, horizon, max_steps, rng), []
    for done in range(0, count, batch):
        reset()
        played.append(sampler.play(choose, min(batch, count - done)))
        notify(Progress("evaluating", min(done + batch, count), count))
    repeated = batch > 1 and all(each.repeated for each in played)

    def score(totals: list[Floats]) -> Score:
        return Score.of_episodes(np.concatenate(totals), repeated, settings.confidence)

    return replace(
        score([each.returns for each in played]),
        capped=sum(int(each.capped.sum()) for each in played),
        cost=mdp.cost,
        measures={name: score([each.measures[name] for each in played]) for name in mdp.measures},
    )


def _by_step(solution: Solution, mdp: MDP, horizon: float, rng: np.random.Generator) -> RowChooser:
    solution.check_horizon(horizon)
    if mdp.duration:
        raise InputError(f"the solution counts steps, and those of {mdp.name} take different times.")
    return lambda step, states: row_sampler(mdp, solution.policy_at(step), rng)(states)
