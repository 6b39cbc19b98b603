"""What a log allows: its discount and horizon, the learners that suit it, and a test for confounders."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.core.objective import missing_discount, signed
from qrover.logs.log import Log
from qrover.mdp.empirical import safe_divide
from qrover.offline.cross_fitting import FEWEST_CLUSTERS
from qrover.offline.settings import EstimatorSettings, LearnerName

SAMPLE_ROWS = 20_000

# A table is thin, or bare, if most of the rows are in states with fewer rows than this for each action.
THIN_ROWS, BARE_ROWS = 100, 3
FEWEST_STATES = 30  # for trees to find a pattern among them
MOST_CELLS = 300_000_000  # states times actions, for trees or a network
NETWORK_FEWEST_ROWS, NETWORK_MOST_LABELS = 1_000, 100  # for a network to be tried unasked
LONG_HORIZON = 15  # steps
SMALL_STEP = 1.0  # standard deviations, by which a smooth measurement seldom changes in a step
LEAST_EXPLAINED_VARIANCE = 0.2  # of the variance of some measurement's steps must come from the action

ACTION_LEVEL, OUTCOME_LEVEL = 1e-4, 2e-3  # the significance levels of the two tests for a confounder
TESTED_ACTIONS = 4  # the commonest
LEAST_NEW = 0.1  # of a covariate's signal must be more than the state and action already tell


def checked_discount(log: Log, discount: float | None) -> float:
    if discount is None:
        if log.terminated.all():  # it changes nothing
            return 1.0
        raise missing_discount("log")
    if discount > 0 and not log.transitions:
        raise InputError(
            f"no row of {log.name} shows what followed it. If each row is a whole episode, read it with "
            "one_step=True."
        )
    if discount == 1 and log.cut_off == log.episodes:
        raise InputError(
            f"no episode of {log.name} ends, so at discount 1 the total has no limit. Use a discount below "
            "1, or mark the endings with terminated=, terminal= or complete=True."
        )
    return discount


def modelled_discount(log: Log, discount: float) -> tuple[float, list[str]]:
    """The discount for a model of the log, and a note if it is not the user's.

    If all episodes end at one step that the state does not show, a model ends them at random instead. It gets
    the discount at which its episodes have the same discounted length as the real ones.
    """
    length = len(log) // log.episodes
    if not 0 < discount < 1 or length < 2 or log.episodes < FEWEST_CLUSTERS or log.cut_off:
        return discount, []
    if (np.diff(log.episode_start) != length).any() or _shows_last_step(log):
        return discount, []
    discounted_length = (1 - discount**length) / (1 - discount)
    note = (
        f"Every episode ends after {length} steps, which the state does not show, so the figures are "
        "approximate. Add the step to the state or, if the records were only cut off, mark them so."
    )
    return (1 - 1 / discounted_length) / (1 - 1 / length), [note]


def _shows_last_step(log: Log) -> bool:
    """Whether the states of the last rows differ from those of the others."""
    if not log.features:
        continues = np.bincount(log.state[~log.terminated], minlength=len(log.states)) > 0
        return bool(continues[log.state[log.terminated]].mean() < 0.5)
    last, others = (log.points[log.state[rows]] for rows in (log.terminated, ~log.terminated))
    inside = (others >= np.fmin.reduce(last)) & (others <= np.fmax.reduce(last))
    return bool(inside.mean(axis=0).min() < 0.01)


def effective_horizon(log: Log, discount: float) -> float:
    """The discounted length of an episode: 1 / (1 - γ P(continuing))."""
    return 1 / max(1 - discount * (1 - float(log.terminated.mean())), 1e-9)


def survival(log: Log, discount: float, steps: int) -> float:
    """The discounted fraction of the episodes that last so many steps."""
    return (1 - 1 / effective_horizon(log, discount)) ** steps


def truncated_fraction(log: Log, discount: float) -> float:
    """The discounted fraction of the episodes that are cut off."""
    return float(np.mean(~log.terminated[log.last_rows] * discount ** np.diff(log.episode_start)))


def rare_events_note(log: Log, effective_rows: float) -> str:
    """By the rule of three: n rows miss an event of probability 3/n one time in twenty."""
    if not log.reward.any() or (log.terminated.all() and np.ptp(log.reward) == 0):
        word, usual = "cost" if log.cost else "reward", signed(float(log.reward[0]), log.cost) + 0.0
        return f"Every {word} is {usual:g}, so the intervals allow for a rare one of {0 if usual else 1}."
    return (
        f"An event rarer than 1 in {max(round(effective_rows / 3), 1):,} of the policy's decisions may be "
        "missing from the log, and no interval allows for one that it never shows."
    )


def suitable_learners(log: Log, discount: float, settings: EstimatorSettings) -> list[LearnerName]:
    """In order of preference. A network that is listed beside trees runs only if `is_smooth_control`."""
    if settings.learner == "table" and log.features:
        raise InputError(f"the states of {log.name} are measurements, so a table needs bins.")
    if settings.learner or settings.updates:
        return [settings.learner or "network"]
    if log.features:
        network_suits = (
            len(log) >= NETWORK_FEWEST_ROWS
            and effective_horizon(log, discount) >= LONG_HORIZON
            and sum(len(labels or ()) for labels in log.features.labels) <= NETWORK_MOST_LABELS
            and not np.isnan(log.points).any()
        )
        return ["network", "trees"] if network_suits else ["trees"]
    if log.binning or len(log.states) < FEWEST_STATES or not (log.states.columns or log.terminated.all()):
        return ["table"]
    visits = np.bincount(log.state)
    rows = np.median(visits[log.state[:: 1 + len(log) // SAMPLE_ROWS]]) / len(log.actions)
    if rows >= THIN_ROWS or len(log.states) * len(log.actions) > MOST_CELLS:
        return ["table"]
    return ["table", "trees"] if rows >= BARE_ROWS else ["trees"]


def is_smooth_control(log: Log, discount: float) -> bool:
    """Whether episodes are long, and the actions steer the measurements, all in small steps."""
    if log.features is None or effective_horizon(log, discount) < LONG_HORIZON:
        return False
    rows = np.flatnonzero(log.next_state >= 0)[:: 1 + len(log) // SAMPLE_ROWS]
    measured = [labels is None for labels in log.features.labels]
    before, after = (log.points[states[rows]][:, measured] for states in (log.state, log.next_state))
    if not before.size:
        return False
    step, std = np.nan_to_num(after - before), np.ma.masked_invalid(before).std(axis=0).filled(0)
    by_action = [step[log.action[rows] == action] for action in np.unique(log.action[rows])]
    small = all((np.quantile(abs(steps), 0.75, axis=0) <= SMALL_STEP * std).all() for steps in by_action)
    unexplained = sum(len(steps) * steps.var(axis=0) for steps in by_action) / len(step)
    return small and bool((unexplained < (1 - LEAST_EXPLAINED_VARIANCE) * step.var(axis=0)).any())


class Residuals(NamedTuple):
    """What `refuse_confounders` needs from a model of the log. Arrays are for the covariates' rows."""

    # From a variable, and whether to condition on the action as well as the state, to what those leave of it.
    of: Callable[[Floats, bool], Floats]
    of_action: Callable[[int], Floats]  # for an action: whether it was taken, less its probability
    outcome: Floats  # the TD target of the behaviour policy, or its TD error
    cluster: Indices


def refuse_confounders(log: Log, residuals: Residuals) -> None:
    """Refuse a log whose table has a column outside the state that drove both the actions and the outcomes.

    The covariate must predict the action given the state, and the outcome given the state and the action.
    Both are tests of conditional independence by the covariance of two residuals (Shah and Peters, "The
    hardness of conditional independence testing and the generalised covariance measure", 2020).
    """
    assert log.covariates is not None
    tested = min(TESTED_ACTIONS, len(log.actions)) if len(log.actions) > 2 else len(log.actions) - 1
    commonest = np.argsort(-np.bincount(log.action), kind="stable")[:tested]
    actions = [residuals.of_action(action) for action in commonest]
    suspects = {
        name: level
        for name, level in log.covariates.levels.items()
        if any(
            _predicts(level, each, residuals, ACTION_LEVEL / tested, given_action=False) for each in actions
        )
    }
    if not suspects:
        return
    outcome = residuals.of(residuals.outcome, True)
    confounders = [
        name
        for name, level in suspects.items()
        if _predicts(level, outcome, residuals, OUTCOME_LEVEL, given_action=True)
    ]
    if confounders:
        predict, it = ("predicts", "it") if len(confounders) == 1 else ("predict", "each")
        raise InputError(
            f"{log.name}: {', '.join(map(short_repr, confounders))} {predict} both the action and its "
            "outcome, beyond what the state tells, so the figures would credit the actions with the wrong "
            f"effect. If {it} was known when the decision was made, add it to state=. If it is a consequence "
            f"of the action, list it in ignore={confounders!r}."
        )


def _predicts(
    level: Indices, target: Floats, residuals: Residuals, significance: float, *, given_action: bool
) -> bool:
    """Whether a covariate with these levels predicts a residual `target`.

    The direction is fitted to the same rows, so the statistic has a degree of freedom for each level.
    """
    rows, centred = np.bincount(level), target - target.mean()
    signal = safe_divide(np.bincount(level, centred), rows)[level]
    threshold = chdtri(max(np.count_nonzero(rows) - 1, 1), significance)

    def significant(predictor: Floats) -> bool:
        by_cluster = np.bincount(residuals.cluster, predictor * centred)
        return bool(by_cluster.sum() > np.sqrt(threshold * (by_cluster**2).sum()))

    rounding = 1e-6 * np.ptp(residuals.outcome) + 1e-13 * abs(residuals.outcome).max()
    if target.std() <= (rounding if given_action else 1e-6):
        return False
    if not significant(signal):  # which spares most covariates a regression
        return False
    new = residuals.of(signal, given_action)
    return new.var() > LEAST_NEW * signal.var() and significant(new)
