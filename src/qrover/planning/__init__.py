"""Solving a known model, with a proven bound on the error."""
