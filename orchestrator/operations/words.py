"""Numbers, values and calls, as the terminal and the page spell them."""

import json
from collections.abc import Mapping
from typing import Any


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def compact(value: Any) -> str:
    from pydantic_core import to_jsonable_python  # not above, since `counterfoil --help` loads this file

    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else compact(value)


def signature(tool: str, arguments: Mapping[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={compact(value)}' for name, value in arguments.items())})"
