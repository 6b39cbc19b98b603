"""Rewards that are learned from preferences between pairs of clips."""
