"""Offline reinforcement learning: a better policy from a log (`fitting`), and off-policy `evaluation`."""
