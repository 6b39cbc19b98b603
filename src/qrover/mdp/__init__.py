"""The MDP, in one sparse layout."""
