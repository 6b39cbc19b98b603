"""Run folders: saving and opening results."""
