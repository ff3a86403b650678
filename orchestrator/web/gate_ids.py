"""The run ids of served gates. Every replica derives the same one, so none keeps a session."""

import hashlib
import json
import re
from datetime import UTC, datetime
from typing import NamedTuple

PREFIX = "mcp-"
_ID = re.compile(rf"{PREFIX}([0-9a-f]{{16}})-([0-9]{{8}}T[0-9]{{2}})-([0-9a-f]{{8}})-([0-9]+)")


class GateId(NamedTuple):
    caller: str
    """A hash of the tenant, the user, the client and the agent."""
    hour: str
    authority: str
    """A hash of the permissions and of the code, since a gate can gain neither a permission nor a tool."""
    number: int
    """From 1. It grows when a gate has to be replaced within its hour."""

    def __str__(self) -> str:
        return f"{self.stem}{self.number}"

    @property
    def stem(self) -> str:
        return f"{PREFIX}{self.caller}-{self.hour}-{self.authority}-"


def parse(run_id: str) -> GateId | None:
    found = _ID.fullmatch(run_id)
    return GateId(found[1], found[2], found[3], int(found[4])) if found else None


def hour_of(time: float) -> str:
    """Later hours sort later."""
    return datetime.fromtimestamp(time, UTC).strftime("%Y%m%dT%H")


def short_hash(characters: int, *parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:characters]
