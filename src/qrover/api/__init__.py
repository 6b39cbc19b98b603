"""The entry points that choose a method for what the user brought."""
