"""Pages and figures, drawn from a record alone."""
