"""Learners that train networks with JAX."""
