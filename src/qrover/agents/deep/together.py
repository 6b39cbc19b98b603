"""Many seeds of deep Q-learning on a JAX simulator, trained and scored in one program."""

import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qrover.agents.deep.flock import WAVE, DeviceDQN, Flock, of_agent
from qrover.agents.deep.on_device import Snapshot
from qrover.api.results.run import Run
from qrover.core.arrays import Floats
from qrover.core.seeds import derive_seed
from qrover.envs.episodes import Episodes
from qrover.envs.score import EPISODES, Score, affordable
from qrover.training.loop import Trainer

TRIALS = 5
HISTORY_ROWS = 100


def train_together(loop: Trainer, seeds: Sequence[int]) -> list[Run]:
    """`loop`'s run for each seed: train, keep the best of a few trials, and score that."""
    learner, steps, started = loop.learner, loop.budget, time.monotonic()
    assert isinstance(learner, DeviceDQN)
    flock = Flock(learner.simulator, learner.settings, seeds, steps)
    rows: list[dict[str, Any]] = []
    best, best_score, best_steps = flock.snapshot(), np.full(len(seeds), -np.inf), np.zeros(len(seeds), int)
    trial_seeds = [derive_seed(seed, "trial") for seed in seeds]
    for number in range(TRIALS):
        until = math.ceil(steps * (number + 1) / TRIALS)
        while flock.steps < until:
            flock.advance(until)
            if flock.steps >= min(until, len(rows) * steps / HISTORY_ROWS):
                rows.append({"steps": np.full(len(seeds), flock.steps), **flock.figures()})
        latest = flock.snapshot()
        trial = flock.play(latest, trial_seeds, number * WAVE, WAVE)
        rows[-1]["score"] = score = trial.returns.mean(1)
        best_steps[score >= best_score] = flock.steps
        best, best_score = _where(score >= best_score, latest, best), np.maximum(score, best_score)
    seconds = time.monotonic() - started
    final = _scored(flock, best, [derive_seed(seed, "score") for seed in seeds], loop.settings.episodes)
    blank = np.full(len(seeds), np.nan)
    history = {name: np.array([row.get(name, blank) for row in rows]) for name in rows[-1]}
    return [
        Run(
            learner.simulator.name,
            loop.recorded | {"seed": seed},
            flock.policy(best, place),
            Score.of_episodes(final[place].returns, final[place].repeated),
            steps=flock.steps,
            policy_steps=int(best_steps[place]),
            seconds=seconds,
            stopped="steps",
            target=loop.target,
            capped=int(final[place].capped.sum()),
            cost=False,
            columns={name: column[:, place] for name, column in history.items()},
            details=loop.details,
        )
        for place, seed in enumerate(seeds)
    ]


def _scored(flock: Flock, policies: Snapshot, seeds: list[int], asked: int | None) -> list[Episodes]:
    """All agents play as many episodes as any needs, and each keeps as many as it would play alone."""
    first = flock.play(policies, seeds, 0, asked or EPISODES)
    played = [of_agent(first, place) for place in range(len(seeds))]
    counts = [0 if asked else affordable(each) - EPISODES for each in played]
    if not any(counts):
        return played
    more = flock.play(policies, seeds, EPISODES, max(counts))
    return [each.joined(of_agent(more, place).first(counts[place])) for place, each in enumerate(played)]


def _where(better: Any, new: Snapshot, old: Snapshot) -> Snapshot:
    def pick(new: Floats, old: Floats) -> Floats:
        return np.where(better.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(pick, new, old)


def seeds_a_program() -> int:
    """A CPU takes its seeds in turn, so smaller groups keep all of its cores busy."""
    return 16 if jax.default_backend() == "cpu" else 1024
