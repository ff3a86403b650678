"""Parsing a long message in a thread, so that the event loop gets its turns meanwhile.

Python's fast parser holds the GIL for the whole of each text, and a result is often one text of megabytes.
"""

import json
from contextlib import suppress
from json.decoder import scanstring  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from counterfoil.agents.values import parse_json

LONG_CHARACTERS = 4_000_000
"""Below this the fast parser is over soon enough. The other takes about five times as long over rows."""
FIRST_PIECE_CHARACTERS, MOST_PIECE_CHARACTERS = 64, 100_000
LONGEST_ESCAPE = len(r"\ud83d\ude00")


class _Piece(NamedTuple):
    text: str
    end: int
    is_last: bool


def parse_message(line: str) -> Any:
    if len(line) < LONG_CHARACTERS:
        return parse_json(line)
    decoder: Any = json.JSONDecoder()
    decoder.parse_string = _text_in_pieces
    decoder.scan_once = py_make_scanner(decoder)
    return decoder.decode(line)


def _text_in_pieces(line: str, start: int, _strict: bool) -> tuple[str, int]:
    """The text that begins at `start`, and the position after its closing quote."""
    texts, size = [], FIRST_PIECE_CHARACTERS
    while True:
        piece = _piece_at(line, start, size)
        texts.append(piece.text)
        if piece.is_last:
            return "".join(texts), piece.end
        start, size = piece.end, min(2 * size, MOST_PIECE_CHARACTERS)


def _piece_at(line: str, start: int, size: int) -> _Piece:
    """About `size` characters, cut where no escape is split. With no such place, the rest of the text."""
    for end in range(start + size, min(start + size + LONGEST_ESCAPE, len(line))):
        with suppress(json.JSONDecodeError):
            text, used = scanstring(line[start:end] + '"', 0)
            if start + used <= end:
                return _Piece(text, start + used, is_last=True)
            is_half_a_pair = "\ud800" <= text[-1] <= "\udbff"
            if not is_half_a_pair:
                return _Piece(text, end, is_last=False)
    text, end = scanstring(line, start)
    return _Piece(text, end, is_last=True)
