"""The table reader, which models and logs share: files as people save them, and data frames."""

# The keywords that say how a model's table is read, other than its start state.
TABLE_KEYWORDS = frozenset(
    {"state", "action", "next_state", "probability", "reward", "cost", "terminated", "terminal"}
    | {"rate", "duration", "measures", "sheet", "encoding", "decimal"}
)
