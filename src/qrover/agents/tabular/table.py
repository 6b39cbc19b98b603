"""A learner's arrays, and the two things that it does with them: choose an action, and learn from the result.

Compiled sampling, stepped simulators and the agent all call these kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from qrover.agents.tabular.rates import Rate
from qrover.agents.tabular.rules import best_value, move_towards, td_target
from qrover.core.arrays import Array, Floats, Indices
from qrover.core.jit import kernel

Q_LEARNING, SARSA, EXPECTED_SARSA, DOUBLE_Q, PLANNED = range(5)  # how values are learned
GREEDY, EPSILON, SOFTMAX, BONUS, NOVELTY, OPTIMISM, RANDOM = range(7)  # how actions are chosen

GREEDY_SHARE, RANDOM_SHARE = 0.4, 0.2  # of the spells of exploration by novelty
LONGEST_SPELL = 10_000
NOVELTY_DISCOUNT, NOVELTY_RATE = 0.99, 0.3
LEAK = 0.3
FOLLOWING = 0.3  # the rate at which a plan's Q-values follow those of the next states
SHORTEST_DELAY = 10.0

_WHOLE = ("rule", "exploration", "planning_steps", "steps", "endings", "promised", "spell", "way")
_REAL = ("discount", "first_rate", "power", "delay", "horizon", "temperature", "bonus", "known_from")
_EPSILON = ("epsilon", "epsilon_end", "epsilon_factor", "epsilon_slope")
CONTROL = np.dtype(
    [("random", "u8")]
    + [(name, "i8") for name in _WHOLE]
    + [(name, "f8") for name in _REAL + _EPSILON]
    + [(name, "?") for name in ("averaged", "leaking")],
    align=True,
)
TRANSITION = np.dtype([("row", "i8"), ("next_state", "i8"), ("reward", "f8")])
ENDED = -1  # the next state of a transition that terminated


class Table(NamedTuple):
    state_start: Indices  # int64, states + 1: the rows of a state, one for each of its actions
    entries: Array  # for each row
    twins: Array  # double Q-learning's second table; otherwise empty
    memory: Array  # a ring of the latest 2**n transitions, for methods that plan; otherwise empty
    planned: Floats  # under optimism, the value of each state in the latest plan; otherwise empty
    control: Array  # one record: the settings, and all else that changes from step to step


@kernel(inline=True)
def natural(index: int) -> int:
    """An index that the compiler can tell is not negative, so that it adds no code to count from the end."""
    return index & (2**62 - 1)


@kernel(inline=True)
def uniform(stream: Any) -> float:
    """SplitMix64 on a record's `random`. Passing a NumPy generator in would cost more than a step."""
    stream["random"] += np.uint64(0x9E3779B97F4A7C15)
    bits = stream["random"]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@kernel(inline=True)
def rows_of(table: Table, state: int) -> tuple[int, int]:
    """The first, and one past the last."""
    return natural(table.state_start[natural(state)]), table.state_start[natural(state + 1)]


@kernel(inline=True)
def choose(table: Table, state: int) -> int:
    """The row to take. SARSA takes the one that its last update counted on."""
    control, (first, last) = table.control[0], rows_of(table, state)
    promised, control["promised"] = control["promised"], -1
    if first <= promised < last and not table.entries[promised]["barred"]:
        return promised
    way = _way(control)
    if way == RANDOM:
        while True:
            row = first + int(uniform(control) * (last - first))
            if not table.entries[row]["barred"]:
                return row
    # The usual ways each get a loop with no branch in it. Bare constants would each be compiled anew.
    if way == NOVELTY:
        best, highest, tied = _top(table, first, last, np.int64(NOVELTY))
    elif way == GREEDY and not len(table.twins):
        best, highest, tied = _top(table, first, last, np.int64(GREEDY))
    else:
        best, highest, tied = _top(table, first, last, way)
    if tied:
        ties = 1
        for row in range(best + 1, last):
            if not table.entries[row]["barred"] and _score(table, row, way) == highest:
                ties += 1
                best = row if uniform(control) * ties < 1 else best
    return best


@kernel(inline=True)
def _top(table: Table, first: int, last: int, way: Any) -> tuple[int, float, bool]:
    """The first row with the highest score, that score, and whether another has it too."""
    best, highest, tied = first, -math.inf, False
    for row in range(first, last):
        score = -math.inf if table.entries[row]["barred"] else _score(table, row, way)
        tied = (score == highest) | (tied & (score < highest))
        best += (row - best) * (score > highest)  # as arithmetic, since a branch here is mispredicted
        highest = max(highest, score)
    return best, highest, tied


@kernel(inline=True)
def _way(control: Any) -> int:
    """How to choose at this step.

    Novelty mixes spells of seeking it, of greed and of chance. Lengths of every order of magnitude get an
    equal share of the time, so it both strays one step from the best path and travels far from it.
    """
    if control["exploration"] == EPSILON:
        return RANDOM if uniform(control) < control["epsilon"] else GREEDY
    if control["exploration"] != NOVELTY:
        return control["exploration"]
    if control["spell"] <= 0:
        lot = uniform(control)
        control["way"] = GREEDY if lot < GREEDY_SHARE else RANDOM if lot > 1 - RANDOM_SHARE else NOVELTY
        control["spell"] = int(1 / (uniform(control) + 1 / LONGEST_SPELL))
    control["spell"] -= 1
    return control["way"]


@kernel(inline=True)
def _score(table: Table, row: int, way: int) -> float:
    entry, control = table.entries[row], table.control[0]
    q = (entry["q"] + table.twins[row]["q"]) / 2 if len(table.twins) else entry["q"]
    if way == GREEDY:
        return q
    if way == NOVELTY:
        return entry["novelty"]
    if way == SOFTMAX:  # with Gumbel noise, each action comes top with its softmax chance
        return q / control["temperature"] - math.log(-math.log(uniform(control)))
    if entry["visits"] < control["known_from"] or (way == OPTIMISM and entry["visits"] < entry["age"]):
        return 1e300 / (1 + entry["visits"])
    return q if way == OPTIMISM else q + control["bonus"] / math.sqrt(entry["visits"])


@kernel(inline=True)
def learn(table: Table, rule: int | None, row: int, reward: float, next_state: int) -> None:
    """Learn from one real transition. `next_state` is ENDED if it terminated; a time limit is no ending.

    A method that plans has no `rule`, and so does not wait for the rules to be compiled.
    """
    control = table.control[0]
    table.entries[row]["visits"] += 1
    if not table.entries[row]["moves"]:
        table.entries[row]["moves"] = reward != 0 or not _stays(table, row, next_state)
    if control["exploration"] == NOVELTY:
        _wear_novelty(table, row, next_state)
    if len(table.memory):
        slot = table.memory[control["steps"] & (len(table.memory) - 1)]
        slot["row"], slot["next_state"], slot["reward"] = row, next_state, reward
    control["steps"] += 1
    if rule is not None:
        _follow_rule(table, rule, row, reward, next_state)
    elif control["exploration"] == OPTIMISM:
        _test_hope(table, row, reward, next_state)


@kernel(inline=True)
def _test_hope(table: Table, row: int, reward: float, next_state: int) -> None:
    """Keep a plan up to date until the next, or a learner would dither among actions of outdated value.

    `mean` takes the step into the plan's own average, which wears its hope away. `q` adds how far the
    values of the next states have moved since the plan, and follows that quickly.
    """
    entry, planned, moved = table.entries[row], 0.0, 0.0
    if next_state != ENDED:
        first, last = rows_of(table, next_state)
        planned = table.planned[next_state]
        moved = best_value(table.entries, first, last) - planned
    discount, change = table.control[0]["discount"], entry["q"] - entry["mean"]
    entry["mean"] += (reward + discount * planned - entry["mean"]) / entry["visits"]
    entry["q"] = entry["mean"] + change + FOLLOWING * (discount * moved - change)


@kernel(inline=True)
def _follow_rule(table: Table, rule: int, row: int, reward: float, next_state: int) -> None:
    control = table.control[0]
    if control["epsilon"] != control["epsilon_end"]:
        above = (control["epsilon"] - control["epsilon_end"]) * control["epsilon_factor"]
        control["epsilon"] = control["epsilon_end"] + max(above - control["epsilon_slope"], 0.0)
    if next_state == ENDED and control["averaged"]:  # in short episodes, values have less far to travel
        control["endings"] += 1
        control["delay"] = min(
            control["horizon"], max(control["steps"] / control["endings"] / 2, SHORTEST_DELAY)
        )
    for replay in range(control["planning_steps"] + 1):
        if replay:  # Dyna: a remembered transition is a draw from the counted model
            past = table.memory[int(uniform(control) * min(control["steps"], len(table.memory)))]
            row, reward, next_state = past["row"], past["reward"], past["next_state"]
        _update(table, rule, natural(row), reward, next_state)


@kernel(inline=True)
def _wear_novelty(table: Table, row: int, next_state: int) -> None:
    """A row is as novel as it is untried, or as the rows that it leads to. Rewards play no part."""
    entry, ahead = table.entries[row], 0.0
    if next_state != ENDED:
        first, last = rows_of(table, next_state)
        for other in range(first, last):
            ahead = max(ahead, 0.0 if table.entries[other]["barred"] else table.entries[other]["novelty"])
    target = max(1 / (1 + entry["visits"]), NOVELTY_DISCOUNT * ahead)
    entry["novelty"] += NOVELTY_RATE * (target - entry["novelty"])


@kernel(inline=True)
def _update(table: Table, rule: int, row: int, reward: float, next_state: int) -> None:
    control, own, other = table.control[0], table.entries, table.twins
    if rule == DOUBLE_Q and uniform(control) < 0.5:
        own, other = other, own
    ahead = 0.0
    if next_state != ENDED:
        first, last = rows_of(table, next_state)
        if rule == Q_LEARNING and control["averaged"]:
            ahead = _steady_value(own, first, last)
        elif rule == Q_LEARNING:
            ahead = best_value(own, first, last)
        elif rule == DOUBLE_Q:
            ahead = other[_best_row(table, own, first, last)]["q"]
        elif rule == EXPECTED_SARSA and control["exploration"] <= SOFTMAX:
            ahead = _expected_value(table, first, last)
        else:
            control["promised"] = choose(table, next_state)
            ahead = own[control["promised"]]["q"]
        if control["discount"] == 1 and reward == 0 and ahead > 0:
            ahead *= _free_discount(table, row, next_state, own[row]["age"])
    rate = Rate(control["first_rate"], control["power"], control["delay"], control["averaged"])
    move_towards(own[row], td_target(reward, ahead, control["discount"], next_state == ENDED), rate)


@kernel(inline=True)
def _stays(table: Table, row: int, next_state: int) -> bool:
    return next_state != ENDED and table.state_start[next_state] <= row < table.state_start[next_state + 1]


@kernel(inline=True)
def _free_discount(table: Table, row: int, next_state: int, age: float) -> float:
    """At discount 1, a loop that costs nothing would keep any overestimate, and look as good as finishing.

    So standing still is worth nothing and, once it has been seen, the default rate discounts other free
    steps by an amount that vanishes as the noise does.
    """
    control = table.control[0]
    control["leaking"] |= control["averaged"] and _stays(table, row, next_state)
    if not table.entries[row]["moves"]:
        return 0.0
    return 1 - LEAK / math.sqrt(control["delay"] + age) if control["leaking"] else 1.0


@kernel(inline=True)
def _steady_value(entries: Array, first: int, last: int) -> float:
    """The Q-value of the row with the best mean. The highest of many noisy Q-values would be too high."""
    best, highest = first, -math.inf
    for row in range(first, last):
        mean = -math.inf if entries[row]["barred"] else entries[row]["mean"]
        best += (row - best) * (mean > highest)
        highest = max(highest, mean)
    return entries[natural(best)]["q"]


@kernel(inline=True)
def _best_row(table: Table, values: Array, first: int, last: int) -> int:
    best, highest = first, -math.inf
    for row in range(first, last):
        if not table.entries[row]["barred"] and values[row]["q"] > highest:
            best, highest = row, values[row]["q"]
    return best


@kernel(inline=True)
def _expected_value(table: Table, first: int, last: int) -> float:
    """The mean Q-value under ε-greedy or softmax."""
    control, best = table.control[0], best_value(table.entries, first, last)
    soft, total, weights = control["exploration"] == SOFTMAX, 0.0, 0.0
    for row in range(first, last):
        if not table.entries[row]["barred"]:
            q = table.entries[row]["q"]
            weight = math.exp((q - best) / control["temperature"]) if soft else 1.0
            total, weights = total + weight * q, weights + weight
    return total / weights if soft else best + control["epsilon"] * (total / weights - best)


@kernel(inline=True)
def react(table: Table, rule: int | None, row: int, reward: float, next_state: int, state: int) -> int:
    """`learn`, unless `row` is -1, and then `choose` in `state`, unless that is ENDED."""
    if row >= 0:
        learn(table, rule, row, reward, next_state)
    return -1 if state == ENDED else choose(table, state)
