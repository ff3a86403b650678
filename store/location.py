"""Which database a user's text names, and how to print that without its password."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from counterfoil.store.errors import StoreError

MEMORY = ":memory:"
_FORMS = 'Give a file path, ":memory:", sqlite:///PATH or postgresql://USER@HOST/DATABASE.'


class Location(NamedTuple):
    shown: str
    path: Path | None = None
    url: str | None = None


def parse(location: str | os.PathLike[str]) -> Location:
    text = os.fspath(location)
    if url := re.fullmatch(r"(\w+)(?:\+\w+)?://(.*)", text.strip(), re.DOTALL):
        scheme, rest = url[1].lower(), url[2]
        if scheme in ("postgresql", "postgres"):
            return _postgres(rest)
        if scheme != "sqlite" or not rest.startswith("/") or "?" in rest:
            raise StoreError(f"This {scheme}:// URL can't name a store. {_FORMS}")
        text = rest[1:]
    if text == MEMORY:
        return Location(MEMORY)
    # A mistyped URL must not become the name of a file, which every message would then repeat.
    if not text or re.search(r"\0|://|^postgres(ql)?:|\bpassword=", text):
        raise StoreError(f"The store's location is neither a path nor a URL. {_FORMS}")
    # Links are followed so that every process finds the same side files.
    path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 (Path's raises for ~unknown)
    return Location(str(path), path=path)


def _postgres(rest: str) -> Location:
    parts = re.fullmatch(r"(?:([^:@/?#]*)(?::[^@/?#]*)?@)?([^@?#]*)(?:\?[^@#]*)?", rest)
    if not parts:
        raise StoreError(
            "The PostgreSQL URL is ambiguous. Percent-encode any @ / ? or # in its user name and password."
        )
    user = f"{parts[1]}@" if parts[1] else ""
    return Location(f"postgresql://{user}{parts[2]}", url=f"postgresql://{rest}")
