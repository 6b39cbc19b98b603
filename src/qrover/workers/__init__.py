"""A pool of worker processes, on this machine or on a Ray cluster."""
