"""Returns and advantages: sums of rewards over time."""

import numpy as np

from qrover.core.arrays import Floats


def discounted_sum(rewards: Floats, discount: float) -> float:
    """G = r₀ + γ r₁ + γ² r₂ + …"""
    return float((rewards if discount == 1 else rewards * discount ** np.arange(len(rewards))).sum())
