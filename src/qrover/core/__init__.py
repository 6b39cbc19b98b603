"""What every part shares: errors, settings, labels, tables, progress and intervals."""
