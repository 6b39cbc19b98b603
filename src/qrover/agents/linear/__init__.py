"""Learners whose policy is linear in features: Q-learning, and cross-entropy search."""
