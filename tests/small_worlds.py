"""Problems with known answers, for the table methods."""

import functools

import gymnasium as gym
import numpy as np

import qrover as qr

CARDS = [(card, (4 if card == 10 else 1) / 13) for card in range(1, 11)]


class Opaque(gym.Wrapper):
    """Changes nothing, but nobody can know that."""


def opaque(name, **options):
    return lambda: Opaque(gym.make(name, **options))


class SelfLoop(gym.Env):
    """Pays 1 for ever, and says that time is up at every step."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, True, {}


def lock(length, prize=1.0):
    """One wrong move pays a trifle and undoes all progress."""

    def outcomes(state, action):
        right = action == state * 7 // 3 % 2
        yield (1.0, state + 1, prize * (state + 1 == length)) if right else (1.0, 0, prize / 1e5)

    return qr.MDP.from_function(lambda state: () if state == length else (0, 1), outcomes, 0)


def _dealt(hand, card):
    """A hand is its total, and whether an ace in it counts 11."""
    hard = hand[0] - 10 * hand[1] + card
    usable = bool(hand[1] or card == 1) and hard <= 11
    return hard + 10 * usable, int(usable)


@functools.cache
def _dealer_totals(hand):
    if hand[0] >= 17:
        return np.eye(23)[min(hand[0], 22)]
    return sum(chance * _dealer_totals(_dealt(hand, card)) for card, chance in CARDS)


def blackjack():
    """Blackjack-v1's observations and rules, except that a natural is an ordinary 21."""

    def outcomes(state, hit):
        total, showing, ace = state
        if hit:
            hands = [(chance, *_dealt((total, ace), card)) for card, chance in CARDS]
            return [(p, state, -1, True) if t > 21 else (p, (t, showing, a), 0) for p, t, a in hands]
        totals = enumerate(_dealer_totals(_dealt((0, 0), showing)))
        return [(p, state, 1 if other > 21 else np.sign(total - other), True) for other, p in totals]

    start = {}
    for first, p in CARDS:
        for second, q in CARDS:
            total, ace = _dealt(_dealt((0, 0), first), second)
            for showing, r in CARDS:
                start[total, showing, ace] = start.get((total, showing, ace), 0) + p * q * r
    return qr.MDP.from_function((0, 1), outcomes, start)
