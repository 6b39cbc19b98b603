"""Learning tables of values by trial and error, from simulators, the user's own loop and logs."""
