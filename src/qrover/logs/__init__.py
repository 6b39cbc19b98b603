"""Logs of past decisions, checked and put in order."""
