"""Multi-armed bandits: choose among arms, live or in many simulated runs, with little regret."""

from qrover.agents.bandits.rules import kl_ucb_index, lai_robbins
from qrover.api.live_bandit import Bandit, Choice
from qrover.api.results.simulation import Simulation
from qrover.api.simulate import simulate

__all__ = ["Bandit", "Choice", "Simulation", "kl_ucb_index", "lai_robbins", "simulate"]
