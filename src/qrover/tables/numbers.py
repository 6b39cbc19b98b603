"""Numbers and flags as people type them."""

import polars as pl

_PLAIN = r"^(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
_GROUPED = r"^[1-9]\d{0,2}(?:(?:,\d{2})*(?:,\d{3})+|(?: \d{3})+|(?:['’]\d{3})+)(?:\.\d*)?$"
FLAGS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n", "falsch", "faux", "falso", ""], False),
}


def readings(text: pl.Series) -> pl.DataFrame:
    """What each cell means if the decimal mark is a point, and if it is a comma. Null where it means nothing.

    Beyond plain numbers: 25%, 1/3, 1,234.5, $12, and a minus as −5, (5) or 5-.
    """
    cell = pl.col("cell")
    negative = r"^(?:-\s*(.*)|\((.*)\)|(.*)-)$"
    frame = (
        pl.LazyFrame({"cell": text})
        .select(
            cell.str.normalize("NFKC")
            .str.replace_all("[−–]", "-")
            .str.replace_all(r"\p{Sc}", "")
            .str.strip_chars()
        )
        .select(
            cell.str.replace(negative, "${1}${2}${3}").str.strip_prefix("+"),
            scale=pl.when(cell.str.contains(negative)).then(-1.0).otherwise(1.0),
        )
        .select(
            top=cell.str.extract(r"^([^/⁄]*?)\s*(?:%|[/⁄]\s*\d+)?$").str.strip_chars(),
            bottom=pl.col("scale")
            * pl.when(cell.str.ends_with("%"))
            .then(100.0)
            .otherwise(cell.str.extract(r"^\d+\s*[/⁄]\s*(\d+)$").cast(pl.Float64).fill_null(1.0)),
            mixed=cell.str.contains("[/⁄]") & ~cell.str.contains(r"^\d+\s*[/⁄]\s*\d+$"),
        )
    )
    top = pl.when(~pl.col("mixed")).then("top")
    swapped = top.str.replace_many([",", "."], [".", ","])
    return frame.select(
        point=_with_point(top) / pl.col("bottom"), comma=_with_point(swapped) / pl.col("bottom")
    ).collect()


def not_available(text: pl.Series) -> pl.Series:
    """The cells that stand for a missing number, as R, pandas, databases and people write one."""
    return text.str.contains(r"(?i)^\s*(?:n/?a|<na>|nan|null|none|\\N|[?.-])\s*$").fill_null(False)


def _with_point(text: pl.Expr) -> pl.Expr:
    valid = text.str.contains(_PLAIN) | text.str.contains(_GROUPED)
    return pl.when(valid).then(text.str.replace_all(r"[, '’]", "").cast(pl.Float64, strict=False))


def marks_shown(read: pl.DataFrame) -> set[str]:
    """The decimal marks that some cell proves, by making sense only with that one."""
    point, comma = read["point"].is_not_null(), read["comma"].is_not_null()
    return {mark for mark, proof in ((".", point & ~comma), (",", comma & ~point)) if proof.any()}


def decimals(text: pl.Series) -> pl.Series:
    """How many decimal places each number was typed to: 3 for 0.250 and 25.0%. A fraction has them all."""
    places = text.str.extract(r"[.,](\d+)").str.len_chars().fill_null(0).cast(pl.Int64)
    exponent = text.str.extract(r"[eE]([+-]?\d{1,3})").cast(pl.Int64, strict=False).fill_null(0)
    return (
        places
        - exponent
        + 2 * text.str.contains("%").cast(pl.Int64)
        + 17 * text.str.contains("/").cast(pl.Int64)
    )
