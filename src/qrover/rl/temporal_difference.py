"""Temporal-difference (TD) learning: the targets, the update and ε-greedy, each for one transition.

They are compiled into the agents' Numba kernels. Sections are those of Sutton and Barto (2018).
`next_q` has Q(s', ·), and `allowed` flags the actions of s' that may be taken. Only termination stops a
target from bootstrapping: a time limit does not. After a termination, `next_q` may be empty.
"""

import math

import numpy as np

from qrover.core.arrays import Flags, Floats
from qrover.core.jit import inner_kernel, kernel


@inner_kernel
def td_target(reward: float, next_value: float, discount: float, terminated: bool) -> float:
    """r + γ V(s'). Section 6.1."""
    return reward if terminated else reward + discount * next_value


@inner_kernel
def td_update(value: float, target: float, step_size: float) -> float:
    """Q(s, a) ← Q(s, a) + α (target − Q(s, a)). With `q_learning_target`, this is the Q-learning update."""
    return value + step_size * (target - value)


@inner_kernel
def q_learning_target(
    reward: float, next_q: Floats, allowed: Flags, discount: float, terminated: bool
) -> float:
    """r + γ max_a Q(s', a). Watkins (1989); section 6.5."""
    return td_target(reward, max_q(next_q, allowed), discount, terminated)


@inner_kernel
def sarsa_target(reward: float, next_q: Floats, next_action: int, discount: float, terminated: bool) -> float:
    """r + γ Q(s', a'), where a' is the action taken next. Rummery and Niranjan (1994); section 6.4."""
    return td_target(reward, 0.0 if terminated else next_q[next_action], discount, terminated)


@inner_kernel
def expected_sarsa_target(
    reward: float, next_q: Floats, allowed: Flags, epsilon: float, discount: float, terminated: bool
) -> float:
    """r + γ Σ_a π(a | s') Q(s', a), where π is ε-greedy. Van Seijen et al. (2009); section 6.6."""
    best, total, count = max_q(next_q, allowed), 0.0, 0
    for action in range(len(next_q)):
        if allowed[action]:
            total += next_q[action]
            count += 1
    return td_target(reward, best + epsilon * (total / max(count, 1) - best), discount, terminated)


@inner_kernel
def double_q_target(
    reward: float, next_q: Floats, other_next_q: Floats, allowed: Flags, discount: float, terminated: bool
) -> float:
    """r + γ Q₂(s', argmax_a Q₁(s', a)), where Q₁ is `next_q`. Van Hasselt (2010); section 6.7."""
    next_value = 0.0 if terminated else other_next_q[argmax(next_q, allowed)]
    return td_target(reward, next_value, discount, terminated)


@inner_kernel
def epsilon_greedy(q: Floats, allowed: Flags, epsilon: float, rng: np.void) -> int:
    """With probability ε any allowed action, and otherwise a best one. Section 2.2."""
    return random_action(allowed, rng) if uniform(rng) < epsilon else random_argmax(q, allowed, rng)


@inner_kernel
def max_q(q: Floats, allowed: Flags) -> float:
    """The highest Q-value of an allowed action."""
    highest = -math.inf
    for action in range(len(q)):
        highest = max(highest, q[action] if allowed[action] else -math.inf)
    return highest


@inner_kernel
def argmax(scores: Floats, allowed: Flags) -> int:
    """The first allowed action with the highest score."""
    return _argmax_and_tie(scores, allowed)[0]


@inner_kernel
def random_argmax(scores: Floats, allowed: Flags, rng: np.void) -> int:
    """An allowed action with the highest score. Ties are broken at random, by reservoir sampling."""
    best, tied = _argmax_and_tie(scores, allowed)
    if tied:
        highest, ties = scores[best], 1
        for action in range(best + 1, len(scores)):
            if allowed[action] and scores[action] == highest:
                ties += 1
                best = action if uniform(rng) * ties < 1 else best
    return best


@inner_kernel
def _argmax_and_tie(scores: Floats, allowed: Flags) -> tuple[int, bool]:
    """The first argmax, and whether it is tied. It has no branch, which the processor would mispredict."""
    best, highest, tied = 0, -math.inf, False
    for action in range(len(scores)):
        score = scores[action] if allowed[action] else -math.inf
        tied = (score == highest) | (tied & (score < highest))
        best += (action - best) * (score > highest)
        highest = max(highest, score)
    return best, tied


@inner_kernel
def random_action(allowed: Flags, rng: np.void) -> int:
    """Any allowed action, by rejection sampling. There must be one."""
    while True:
        action = int(uniform(rng) * len(allowed))
        if allowed[action]:
            return action


@kernel(inline=True)
def uniform(rng: np.void) -> float:
    """A random number from 0 up to 1, by SplitMix64 (Steele, Lea and Flood, 2014).

    `rng` is any record with a uint64 field "random". To pass a NumPy generator into a kernel would take
    longer than a step of learning.
    """
    rng["random"] += np.uint64(0x9E3779B97F4A7C15)
    bits = rng["random"]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53
