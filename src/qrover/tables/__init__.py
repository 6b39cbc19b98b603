"""The table reader, which models and logs share: files as people save them, and data frames."""
