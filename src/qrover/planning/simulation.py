"""What may happen under a policy: episodes of a model, sampled side by side."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Flags, Floats, Indices
from qrover.core.objective import signed
from qrover.mdp.dynamics import ACCRUED, DURATION, PER_TIME, Amount, Transitions, start_or_uniform
from qrover.mdp.model import MDP
from qrover.rl.returns import mean_discount

NEGLIGIBLE = 1e-12  # a discount, beyond which an episode is over

RowChooser = Callable[[int, Indices], Indices]  # from the step and some states to a row of each


class SampledEpisodes(NamedTuple):
    """An entry for each episode. Totals are discounted, and a cost is a cost."""

    returns: Floats
    measures: Arrays
    capped: Flags  # it was cut short
    repeated: bool  # whether all went through the same states


class Categorical:
    """Draws an item from each of some groups. The chances of a group stand side by side, and add up to 1."""

    def __init__(self, group_start: Indices, chances: Floats) -> None:
        self._start, self._cumulative = group_start, np.append(0.0, chances.cumsum())

    def draw(self, groups: Indices, rng: np.random.Generator) -> Indices:
        first, last = self._start[groups], self._start[groups + 1]
        low, high = self._cumulative[first], self._cumulative[last]
        drawn = self._cumulative.searchsorted(low + rng.random(len(groups)) * (high - low), "right") - 1
        return np.minimum(drawn, last - 1)


class ModelSampler:
    """`horizon` is a time, which is a number of steps unless they have durations. `max_steps` cuts short."""

    def __init__(
        self, mdp: MDP, discount: float, horizon: float | None, max_steps: float, rng: np.random.Generator
    ) -> None:
        self.mdp, self.discount, self.max_steps, self.rng = mdp, discount, max_steps, rng
        self.horizon, self.terminal = horizon or math.inf, mdp.dynamics.is_terminal()
        self.start = start_or_uniform(mdp)
        if mdp.enumeration:
            self._from_function = mdp.enumeration.sampler()
        else:
            self._outcomes = Categorical(mdp.outcomes.row_start, mdp.outcomes.probability)

    def play(self, choose: RowChooser, count: int) -> SampledEpisodes:
        mdp, rng = self.mdp, self.rng
        returns, measures = np.zeros(count), {name: np.zeros(count) for name in mdp.measures}
        playing = np.arange(count)
        state: Indices = rng.choice(len(self.start), count, p=self.start)
        time: Floats = np.zeros(count)
        step, repeated = 0, True
        while len(playing) and step < self.max_steps:
            repeated = repeated and len(playing) == count and bool((state == state[0]).all())
            if (over := self.terminal[state]).any():
                worth = signed(mdp.dynamics.terminal_value[state[over]], mdp.cost)
                returns[playing[over]] += self.discount ** time[over] * worth
                playing, state, time = playing[~over], state[~over], time[~over]
                if not len(playing):
                    break
            drawn, step = self._step(state, choose(step, state)), step + 1
            if mdp.duration:
                time, weight, accruing = self._passing(time, drawn.amounts[DURATION])
            else:
                time, weight = time + 1, self.discount**time
                accruing = weight
            returns[playing] += weight * drawn.reward + (accruing - weight) * drawn.amounts.get(ACCRUED, 0.0)
            for name, totals in measures.items():
                totals[playing] += (accruing if name.endswith(PER_TIME) else weight) * drawn.amounts[name]
            going = ~drawn.terminated & (time < self.horizon) & (self.discount**time > NEGLIGIBLE)
            playing, state, time = playing[going], drawn.next_state[going], time[going]
        capped = np.zeros(count, bool)
        capped[playing] = ~self.terminal[state] | (mdp.dynamics.terminal_value[state] != 0)
        return SampledEpisodes(returns, measures, capped, repeated and not np.ptp(returns))

    def _passing(self, time: Floats, duration: Floats) -> tuple[Floats, Floats, Floats]:
        """When each step ends; what an amount is worth then; and what one is that accrues until then.

        With rates, `duration` is the mean, for which such an amount was worked out.
        """
        end = time + duration * (self.rng.exponential(size=len(time)) if self.mdp.continuous_time else 1.0)
        counted = np.minimum(end, self.horizon) - time
        accruing = self.discount**time * mean_discount(self.discount, counted) * counted
        at_end = self.discount**end * (end <= self.horizon * (1 + 1e-12))
        return end, at_end, accruing / np.maximum(duration, np.finfo(float).tiny)

    def _step(self, states: Indices, rows: Indices) -> Transitions:
        mdp, outcomes = self.mdp, self.mdp.outcomes
        if mdp.enumeration:
            return self._from_function(states, mdp.dynamics.action[rows], self.rng)
        drawn = self._outcomes.draw(rows, self.rng)

        def of(amount: Amount) -> Floats:
            return amount.by_outcome[drawn] if len(amount.by_outcome) else amount.by_row[rows]

        amounts = {**mdp.measures, DURATION: mdp.duration, ACCRUED: mdp.accrued}
        return Transitions(
            next_state=outcomes.next_state[drawn],
            reward=signed(of(Amount(mdp.dynamics.reward, outcomes.reward)), mdp.cost),
            terminated=outcomes.terminated[drawn] if len(outcomes.terminated) else np.zeros(len(rows), bool),
            amounts={name: of(amount) for name, amount in amounts.items() if amount},
        )
