"""The loop that every learner shares: stopping, choosing the best policy, scoring and checkpoints."""
