"""What every part shares: errors, settings, labels, intervals, random streams and compilation."""
