"""What an id may hold, and how any other text is written as one."""

import re
from contextlib import suppress

from counterfoil.relations.errors import InvalidRequest, quoted

MAX_ID_CHARS = 512

# Ranges rather than Unicode categories, which change with Python's version and would change a replay.
BARRED = r"\s#:,\x00-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
# A tuple may hold these too, but a user's id may not.
_INVISIBLE = r"\xad\u061c\u180e\u200c\u200d\u206a-\u206f\ue000-\uf8ff\U000e0000-\U0010ffff"

# An escape is `%:` and one byte in hex. A plain id may hold `%20`, but never a colon, so it can't be
# mistaken for an encoded one.
_COLON_OF_ESCAPE = r"(?<=%):(?=[0-9A-F]{2})"
_PLAIN_ID = rf"[^*{BARRED}][^{BARRED}]{{0,{MAX_ID_CHARS - 1}}}"
_ENCODED_ID = rf"[^*{BARRED}](?:[^{BARRED}]|{_COLON_OF_ESCAPE}){{0,{MAX_ID_CHARS - 1}}}"
ID = rf"(?:{_PLAIN_ID}|{_ENCODED_ID})"  # The second includes the first, which is faster to match.

_TO_ESCAPE = re.compile(rf"[*{BARRED}{_INVISIBLE}]")
_ESCAPES = re.compile(r"(?:%:[0-9A-F]{2})+")


def encode_id(text: str) -> str:
    """Write any text as the part of a name after `type:`. `Annual Report` becomes `Annual%:20Report`.

    Ordinary ids stay as they are, and two texts never give the same id.
    """
    return _TO_ESCAPE.sub(_escape, text)


def decode_id(id: str) -> str:
    """The text that `encode_id` made this id from."""
    if ":" not in id:
        return id
    with suppress(UnicodeDecodeError):
        text = _ESCAPES.sub(_unescape, id)
        if encode_id(text) == id:
            return text
    raise InvalidRequest(f"{quoted(id)} is not an id that encode_id gives: pass only the part after `type:`")


def _escape(character: re.Match[str]) -> str:
    return "".join(f"%:{byte:02X}" for byte in character[0].encode(errors="surrogatepass"))


def _unescape(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("%:", "")).decode(errors="surrogatepass")
