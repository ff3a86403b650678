"""Whether a value stands in a text as whole words, in time that is linear in the text.

The character classes are spelt out, so that the answer doesn't change with Python's version of Unicode.
"""

import re
from collections.abc import Iterable

_SEPARATORS = (
    r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\xa9\xab\xac\xae-\xb1\xb4\xb6-\xb8\xbb\xbf\xd7\xf7"  # Latin-1
    r"\u060c\u061b\u061f\u06d4\u0964\u0965"  # Arabic and Indic punctuation
    r"\u2000-\u200a\u2010-\u2029\u202f-\u205f\u20a0-\u20cf\u2190-\u2bff"  # spaces, dashes, quotes and symbols
    r"\u3000-\u3004\u3008-\u3020\ufe0f\uff01-\uff0f\uff1a-\uff20\uff3b-\uff3e\uff5b-\uff65"  # East Asian
    r"\U0001f000-\U0001faff"  # emoji
)
# Scripts that put no space between words, or (in Korean) before a particle. Each character counts as a word.
_UNSPACED = (
    r"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar and Khmer
    r"\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    r"\U00020000-\U0003ffff"
)
_LETTER = rf"[^{_SEPARATORS}{_UNSPACED}]"
# What holds an address, a path or a number together. No part of `a.b@c.example` or `1,042.50` is a word.
_JOINT = rf"[-.@+/\\%~=&?#!$*^|]++|(?<=[0-9])[,:](?=[0-9])|['\u2019](?!s(?!{_LETTER}|[@.+-]{_LETTER}))"
# A path may go on with something that is no letter, and `/a/*` must not hold `/a`.
_PATH_GOES_ON = rf"[/\\][*({{\[{_UNSPACED}]"
_WORD = rf"{_LETTER}++(?:(?:{_JOINT}){_LETTER}++)*+(?:{_PATH_GOES_ON})?"
# The start of `~/a` or `../a` is one piece, as is the middle of `(old)/a`, so that none of them holds `/a`.
_RELATIVE = r"(?:[~.]++/)++|[~.]++|[*)}\]]/"
_PIECE = re.compile(rf"{_WORD}|{_RELATIVE}|.", re.DOTALL)
_HAS_WORD = re.compile(rf"[^{_SEPARATORS}]")
_JSON_LINE = re.compile(r'^\{".*\}$', re.MULTILINE)
_JSON_ESCAPE = re.compile(r'\\(?:(["\\])|u[0-9a-f]{4}|.)')
_BETWEEN = "\ud800"
"""Half a surrogate pair, which no logged text can hold."""


class Words:
    """Some texts, each cut once into its words and the pieces between them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = [_JSON_LINE.sub(_unescaped, text) for text in texts]
        self._cut: dict[int, tuple[frozenset[str], str]] = {}

    def __contains__(self, value: str) -> bool:
        if not _HAS_WORD.search(value):
            return False
        wanted = _PIECE.findall(value)
        return any(self._holds(number, value, wanted) for number in range(len(self._texts)))

    def _holds(self, number: int, value: str, wanted: list[str]) -> bool:
        if number not in self._cut:
            if value not in self._texts[number]:  # which spares most long texts the cutting
                return False
            pieces = _PIECE.findall(self._texts[number])
            self._cut[number] = frozenset(pieces), _marked(pieces)
        distinct, marked = self._cut[number]
        return distinct.issuperset(wanted) and (len(wanted) == 1 or _marked(wanted) in marked)


def _unescaped(line: re.Match[str]) -> str:
    """A pydantic model in a prompt is a line of JSON. The `n` of its line breaks is no part of a word."""
    return _JSON_ESCAPE.sub(lambda escape: escape[1] or "\n", line[0])


def _marked(pieces: list[str]) -> str:
    return _BETWEEN + _BETWEEN.join(pieces) + _BETWEEN
