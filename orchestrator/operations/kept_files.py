"""Reading back what a command printed or wrote, once a shell or an editor has had it."""

import json
from pathlib import Path
from typing import Any

from counterfoil.orchestrator.errors import BadRequest
from counterfoil.relations.text import InvalidJson, parse_json


def decoded(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)  # PowerShell's `>` writes UTF-16


def text_of(path: Path, data: bytes) -> str:
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadRequest(f"{path}, line {line}: this is not UTF-8 text") from None


def json_of(path: Path, data: bytes) -> Any:
    if not (text := text_of(path, data)).strip():
        raise BadRequest(f"{path} is empty")
    try:
        return parse_json(text)
    except InvalidJson as fault:
        raise BadRequest(f"{path}, line {fault.line}: {fault.cause}") from None
