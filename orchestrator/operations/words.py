"""Numbers, values and calls, as the terminal and the page spell them."""

import json
from collections.abc import Mapping
from typing import Any

UNSAFE_CHARACTERS = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
    r"\U000e0000-\U000e007f"
)
"""Control characters, those that reorder what is around them, and those that a model reads and nobody sees.

A tab and a line break are not among them. The viewer's dom.js has a copy.
"""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def compact(value: Any) -> str:
    from pydantic_core import to_jsonable_python  # not above, since `counterfoil --help` loads this file

    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else compact(value)


def signature(tool: str, arguments: Mapping[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={compact(value)}' for name, value in arguments.items())})"
