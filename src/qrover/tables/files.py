"""The bytes and text of a user's file. Maps of grids are read with it too, so it does not import Polars."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from qrover.core.errors import InputError, did_you_mean

MAX_UNPACKED_BYTES = 8 << 30
MAX_GROWTH, ANY_GROWTH_BYTES = 200, 128 << 20  # real tables grow about tenfold
# Big5 and Thai are left out, or Western text with only a sign such as ° in it would be taken for them.
ENCODINGS = {  # by chardet's names for them, or for a part of them
    **{name: name for name in ("utf-16", "utf-16le", "utf-16be", "utf-16-le", "utf-16-be", "utf-32")},
    **{f"windows-{page}": f"cp{page}" for page in range(1250, 1257)},
    "iso-8859-1": "cp1252",
    "iso-8859-7": "cp1253",
    "shift_jis": "cp932",
    "cp932": "cp932",
    "euc-kr": "cp949",
    "cp949": "cp949",
    "gb2312": "gb18030",
    "gb18030": "gb18030",
}
LEAST_CONFIDENCE = 0.005  # with less, the text has only some signs, and is taken for Western
SAMPLE_BYTES, SAMPLE_LINES = 1 << 14, 200
EXAMINED_BYTES = 16 << 20
OTHER_ENCODING = "Save it as UTF-8, or name its encoding, as in encoding='cp1252'."
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


def check_unpacked(name: str, packed: int, unpacked: int) -> None:
    """Refuse a compressed file that would fill the memory. The sizes are in bytes."""
    limit = min(MAX_UNPACKED_BYTES, max(ANY_GROWTH_BYTES, MAX_GROWTH * packed))
    if unpacked > limit:
        raise InputError(f"{name} unpacks to over {limit >> 20:,} MB. Save the table as plain CSV.")


def read_bytes(name: str) -> bytes:
    """A file's content, unpacked if it is compressed."""
    path = Path(name).expanduser()
    try:
        data = path.read_bytes()
        if (packed := _open_compressed(data, name)) is None:
            return data
        with packed, io.BytesIO() as unpacked:
            while block := packed.read(1 << 24):
                unpacked.write(block)
                check_unpacked(name, len(data), unpacked.tell())
            return unpacked.getvalue()
    except FileNotFoundError as error:
        near = did_you_mean(path.name, [each.name for each in path.parent.glob("*")], 0)
        raise InputError(f"there is no file {name}. {near}".strip()) from error
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _open_compressed(data: bytes, name: str) -> io.BufferedIOBase | IO[bytes] | None:
    """A stream of the decompressed content, or None for a plain file or a workbook."""
    for start, opener in _COMPRESSED.items():
        if re.match(start, data):
            return opener(io.BytesIO(data))
    if not data.startswith(b"PK\x03\x04"):
        return None
    archive = zipfile.ZipFile(io.BytesIO(data))
    files = [x for x in archive.namelist() if not (x.endswith("/") or x.startswith("__MACOSX/"))]
    if "content.xml" in files or any(re.search(r"workbook\.(xml|bin)$", x) for x in files):
        return None
    if len(files) > 1 and not all(x.endswith(".npy") for x in files):
        raise InputError(f"{name} is a zip archive of {len(files):,} files. Unpack it, and name the table.")
    return archive.open(files[0]) if files else None


def with_line_feeds(data: bytes) -> bytes:
    """Replace lone carriage returns, which Polars does not take for line ends."""
    return (
        data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if re.search(rb"\r[^\n]", data[:65536]) else data
    )


def _encoding_of(data: bytes) -> str | None:
    """chardet is slow, so it is shown only some of the lines that are not plain ASCII."""
    sample = data[:SAMPLE_BYTES]
    if b"\0" not in sample:  # as UTF-16 and UTF-32 have
        lines = (
            [] if (head := data[:EXAMINED_BYTES]).isascii() else data[: len(head) + SAMPLE_BYTES].splitlines()
        )
        sample = b"\n".join(
            [x for x in lines[: -1 if data[len(head) :] else None] if not x.isascii()][:SAMPLE_LINES]
        )
        with contextlib.suppress(UnicodeError):
            return "utf-8-sig" if sample.decode().startswith("\ufeff") else "utf-8"
    import chardet

    guesses = chardet.detect_all(sample[:SAMPLE_BYTES], ignore_threshold=True)
    names = ((x["encoding"] or "").lower() for x in guesses if x["confidence"] >= LEAST_CONFIDENCE)
    found = (ENCODINGS[x] for x in names if x in ENCODINGS)
    return next((x for x in found if x.startswith("utf")), None) if b"\0" in sample else next(found, "cp1252")


def as_utf8(data: bytes, name: str, encoding: str | None = None) -> bytes:
    """The text in UTF-8. If it begins as UTF-8 it is not checked further; the parser refuses a bad byte."""
    found = encoding or _encoding_of(data)
    if found is None:
        raise InputError(f"{name} is not UTF-8 or other text. Save the table as CSV or Parquet.")
    if encoding is None and found == "utf-8":
        return data
    try:
        return data.decode(found).encode().removeprefix(codecs.BOM_UTF8)
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{name} cannot be read as {found}: {error}. {OTHER_ENCODING}") from error
