"""Writing a command's file, and reading back its output once a shell or an editor has had it."""

import json
import os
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


def save(path: Path, data: bytes, mark: str) -> None:
    """Only a file that has `mark` near its start is replaced: a slip must not cost the log or its key."""
    if path.is_file():
        with path.open("rb") as old:
            if (start := old.read(400)) and mark.encode() not in start:
                raise BadRequest(f"{path} exists, and was not written by this command. Give another name.")
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if path.is_file():  # and not /dev/null, say
            os.fchmod(file.fileno(), 0o600)
        file.write(data)
