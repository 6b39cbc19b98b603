"""The textbook rules of reinforcement learning, as small pure functions that the agents call."""
