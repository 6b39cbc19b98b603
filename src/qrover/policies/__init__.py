"""Policies: tables, linear functions and networks, all acting with NumPy alone."""
