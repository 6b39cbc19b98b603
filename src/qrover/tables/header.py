"""Finding the header, and matching column names however they are spelled."""

import unicodedata
from collections.abc import Iterable, Sequence

HEADER_WITHIN = 100  # rows
MAX_COLUMNS = 16_384


def folded(name: object) -> str:
    """What `Next State`, `next-state` and `NextState` have in common."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return "".join(c for c in text if not (c.isspace() or c in "_-.\ufeff"))


def header_score(row: Sequence[str | None], expected: Iterable[str]) -> tuple[int, int]:
    """The header is the first row with the most expected names or, if none has any, the most cells."""
    names = [folded(cell[:200]) for cell in row if cell and cell.strip()]
    matches = len(set(map(folded, expected)).intersection(names))
    return matches, 0 if matches else len(names)
