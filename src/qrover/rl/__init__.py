"""The textbook rules of reinforcement learning, as small pure functions that the agents call."""

from typing import Any

# A NumPy array, a JAX array or a number. The two libraries share their operators but no type, and the rules
# that take an `xp` are written once for both.
Tensor = Any
