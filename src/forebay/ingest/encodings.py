"""Tells a text file's encoding.

Unicode is certain. Any bytes pass for Windows-1252, so it is chosen only if they read as Western
European text, and the user is told.
"""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from forebay.ingest.source import Source

_WESTERN = "cp1252"
_BY_MARK = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_WESTERN = re.compile(
    "[\ufffdƒ†‡\u02c6\u02dc¤¦¨¬¯\u00b8]"  # unassigned, or hardly ever typed
    "|[ÂÃ][^\0-\x7fÀ-ÿ]|â€"  # UTF-8 with some damage
    "|[À-ÿ]{4}|[^\0-\x7f]{5}"  # another alphabet
    "|[a-z][À-ÖØ-ÞŠŒŽŸ]|[a-z][\u201a„‰\u2039\u203a¡¢£¥§©ª±³µ¶¹¼½¾¿][a-z]"  # other accents
)


def find_encoding(source: Source, notices: list[str]) -> str:
    """UTF-8 if nothing fits, so that reading finds the line that is not."""
    with source.open() as (stream, _):
        if encoding := wide_or_marked(stream.read(4)):
            return encoding
        if _is_utf8(stream) or not _is_western(stream):
            return "utf-8"
    notices.append("read as Windows-1252. If its letters come out wrong, give --encoding.")
    return _WESTERN


def wide_or_marked(start: bytes) -> str | None:
    for mark, encoding in _BY_MARK.items():
        if start.startswith(mark):
            return encoding
    zeros = tuple(byte == 0 for byte in start[:4])
    if zeros == (False, True, False, True):
        return "utf-16-le"
    return "utf-16-be" if zeros == (True, False, True, False) else None


def _pieces(stream: IO[bytes]) -> Iterator[bytes]:
    stream.seek(0)
    return iter(partial(stream.read, 1 << 20), b"")


def _is_utf8(stream: IO[bytes]) -> bool:
    try:
        for _ in codecs.iterdecode(_pieces(stream), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _is_western(stream: IO[bytes]) -> bool:
    texts = (piece.decode(_WESTERN, "replace") for piece in _pieces(stream))
    return not any(map(_NOT_WESTERN.search, texts))
