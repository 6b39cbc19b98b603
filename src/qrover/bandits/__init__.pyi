from .live import Bandit as Bandit
from .live import Choice as Choice
from .result import Simulation as Simulation
from .simulation import simulate as simulate
from .theory import kl_ucb_index as kl_ucb_index
from .theory import lai_robbins as lai_robbins
