"""The behaviour policy of a table: ε-greedy, softmax, a count bonus, optimism, or exploration by novelty."""

import math

import numpy as np

from qrover.agents.tabular.table import NO_ROW, QTable, TableParameters, rows_of
from qrover.core.arrays import Array, Floats
from qrover.core.jit import inner_kernel
from qrover.rl.exploration import exponential_schedule, linear_schedule
from qrover.rl.temporal_difference import epsilon_greedy, max_q, random_action, random_argmax, uniform

GREEDY, EPSILON_GREEDY, SOFTMAX, BONUS, NOVELTY, OPTIMISM, RANDOM = range(7)  # checkpoints hold these numbers
STRATEGIES = {"novelty": NOVELTY, "epsilon": EPSILON_GREEDY, "softmax": SOFTMAX, "bonus": BONUS}

GREEDY_SHARE, RANDOM_SHARE = 0.4, 0.2  # of the modes of exploration by novelty
LONGEST_MODE = 10_000  # steps
NOVELTY_DISCOUNT, NOVELTY_RATE = 0.99, 0.3
DECAY_LEFT = 0.01  # the share of an exponential decay that is left after `epsilon_steps`
ABOVE_ANY_VALUE = 1e300

# So that kernels can call the schedules that the other agents use.
inner_kernel(linear_schedule)
inner_kernel(exponential_schedule)


@inner_kernel
def epsilon_at(parameters: TableParameters, step: int) -> float:
    start, end, duration = parameters.epsilon_start, parameters.epsilon_end, parameters.epsilon_steps
    if start == end:
        return end
    if parameters.exponential_decay:
        return float(exponential_schedule(start, end, -math.log(DECAY_LEFT) / duration, step, np))
    return float(linear_schedule(start, end, duration, step, np))


@inner_kernel
def select_row(table: QTable, state: int) -> int:
    """The row to take in a state. SARSA takes the one that its last target used."""
    variables, parameters, strategy = table.variables[0], table.parameters, table.parameters.exploration
    first, last = rows_of(table.state_start, state)
    committed, variables["next_row"] = variables["next_row"], NO_ROW
    if first <= committed < last and table.entries[committed]["allowed"]:
        return committed
    entries = table.entries[first:last]
    allowed = entries["allowed"]
    if strategy == NOVELTY:
        strategy = _novelty_mode(variables)
        if strategy == RANDOM:
            return first + random_action(allowed, variables)
        if strategy == NOVELTY:
            return first + random_argmax(entries["novelty"], allowed, variables)
    q = _mean_q(entries, table.second[first:last], table.scores) if len(table.second) else entries["q"]
    if strategy == EPSILON_GREEDY:
        return first + epsilon_greedy(q, allowed, epsilon_at(parameters, variables["steps"]), variables)
    if strategy != GREEDY:
        revisits = table.plan[first]["min_visits"] if strategy == OPTIMISM else 0.0
        for action in range(len(q)):
            if allowed[action]:
                visits = entries[action]["visits"]
                table.scores[action] = _exploring_score(q[action], visits, revisits, parameters, variables)
        q = table.scores[: len(q)]
    return first + random_argmax(q, allowed, variables)


@inner_kernel
def _mean_q(entries: Array, second: Array, space: Floats) -> Floats:
    """Double Q-learning acts on the mean of its two tables."""
    for action in range(len(entries)):
        space[action] = (entries[action]["q"] + second[action]["q"]) / 2
    return space[: len(entries)]


@inner_kernel
def _exploring_score(
    q: float, visits: float, revisits: float, parameters: TableParameters, rng: np.void
) -> float:
    """The action with the highest of these is taken under softmax, a count bonus or optimism.

    Softmax uses the Gumbel-max trick: argmax(Q / τ + Gumbel noise) is a draw from softmax(Q / τ). The bonus
    is β / √N(s, a), as in MBIE-EB (Strehl and Littman, 2008). Under optimism β is 0, as Q has its own bonus.
    """
    if parameters.exploration == SOFTMAX:
        return q / parameters.temperature - math.log(-math.log(uniform(rng)))
    if visits < parameters.min_visits or visits < revisits:
        return ABOVE_ANY_VALUE / (1 + visits)
    return q + parameters.bonus / math.sqrt(visits)


@inner_kernel
def _novelty_mode(variables: np.void) -> int:
    """Exploration by novelty, which is our own, switches among seeking novelty, greed and random actions.

    A mode lasts n steps or more with probability about 1 / n. Durations of every order of magnitude then get
    an equal share of the time, so the agent both strays one step from the best path and travels far from it.
    """
    if variables["mode_steps"] <= 0:
        draw = uniform(variables)
        variables["mode"] = GREEDY if draw < GREEDY_SHARE else RANDOM if draw > 1 - RANDOM_SHARE else NOVELTY
        variables["mode_steps"] = int(1 / (uniform(variables) + 1 / LONGEST_MODE))
    variables["mode_steps"] -= 1
    return variables["mode"]


@inner_kernel
def update_novelty(entry: np.void, next_entries: Array) -> None:
    """A row is as novel as it is untried, or as the rows that it leads to. Rewards play no part."""
    next_novelty = max_q(next_entries["novelty"], next_entries["allowed"])
    target = max(1 / (1 + entry["visits"]), NOVELTY_DISCOUNT * next_novelty)
    entry["novelty"] += NOVELTY_RATE * (target - entry["novelty"])
