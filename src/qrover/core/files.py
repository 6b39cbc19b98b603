"""The bytes and text of a user's file."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from qrover.core.errors import InputError, did_you_mean

MAX_UNPACKED_BYTES = 8 << 30
MAX_GROWTH, ANY_GROWTH_BYTES = 200, 128 << 20  # real tables grow about tenfold
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
EXAMINED_BYTES = 16 << 20
OTHER_ENCODING = "Save it as UTF-8, or name its encoding, as in encoding='cp1252'."


def check_unpacked(name: str, packed: int, unpacked: int) -> None:
    limit = min(MAX_UNPACKED_BYTES, max(ANY_GROWTH_BYTES, MAX_GROWTH * packed))
    if unpacked > limit:
        raise InputError(f"{name} unpacks to over {limit >> 20:,} MB. Save the table as plain CSV.")


def read_bytes(name: str) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    path = Path(name).expanduser()
    try:
        data = path.read_bytes()
        if not data.startswith(b"\x1f\x8b"):
            return data
        with gzip.open(io.BytesIO(data)) as packed, io.BytesIO() as unpacked:
            while block := packed.read(1 << 24):
                unpacked.write(block)
                check_unpacked(name, len(data), unpacked.tell())
            return unpacked.getvalue()
    except FileNotFoundError as error:
        near = did_you_mean(path.name, [each.name for each in path.parent.glob("*")], 0)
        raise InputError(f"there is no file {name}. {near}".strip()) from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def with_line_feeds(data: bytes) -> bytes:
    """Polars takes no lone carriage return for the end of a line."""
    return (
        data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if re.search(rb"\r[^\n]", data[:65536]) else data
    )


def as_utf8(data: bytes, name: str, encoding: str | None = None) -> bytes:
    """UTF-8 is passed on as it is. Past the bytes examined, it is for the parser to refuse what is not."""
    import chardet

    found = (
        encoding or chardet.detect(data, max_bytes=EXAMINED_BYTES, include_encodings=ENCODINGS)["encoding"]
    )
    if found is None:
        raise InputError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. {OTHER_ENCODING}")
    if encoding is None and found in ("ascii", "utf-8"):
        return data
    try:
        return data.decode(found).encode().removeprefix(codecs.BOM_UTF8)
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{name} cannot be read as {found}: {error}. {OTHER_ENCODING}") from error
