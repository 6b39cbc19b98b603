"""Policies in formats that other systems read."""
