"""Hyperparameter sweeps: seeds × methods × settings, over a grid or by a search, and their ranking."""
