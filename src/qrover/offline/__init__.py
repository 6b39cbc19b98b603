"""From a log to a model, values, a better policy, and intervals on what it gains."""
