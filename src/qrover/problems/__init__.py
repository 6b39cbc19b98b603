"""Built-in problems. Each is a function of its parameters that gives an `MDP`, or a simulator."""

from qrover.problems.classics import crawler, forest, gambler, mars_rover, river_swim, tetris
from qrover.problems.grid import gridworld
from qrover.problems.loader import builtin_name, open_model
from qrover.problems.operations import car_rental, inventory, machine_replacement
from qrover.problems.registry import PROBLEMS, SIMULATORS

__all__ = [
    "PROBLEMS",
    "SIMULATORS",
    "builtin_name",
    "car_rental",
    "crawler",
    "forest",
    "gambler",
    "gridworld",
    "inventory",
    "machine_replacement",
    "mars_rover",
    "open_model",
    "river_swim",
    "tetris",
]
