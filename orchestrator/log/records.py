"""The events of the streams that are not runs, and every stream's name."""

import hashlib
import json
from typing import Any

from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator.events import Event
from counterfoil.relations.changes import Change

RUNS, SESSIONS, CATALOGUES, RELATIONS = "run/", "session/", "catalogue/", "relations/"
KEYS = "keys"


def session_stream(user: Principal, name: str) -> str:
    """Each user has their own names for sessions. The hash leaves nothing to read after an erasure."""
    return SESSIONS + hashlib.sha256(json.dumps([user.tenant, user.id, name]).encode()).hexdigest()[:32]


class SessionJoined(Event):
    type = "session.joined"
    run: str
    agent: str
    scope: Scope | None = None


class RelationsChanged(Event):
    """Its position in the tenant's stream is the graph's revision."""

    type = "relations.changed"
    change: Change
    configured: bool = False
    """The change is the orchestrator's `relation_model`."""


class KeyPublished(Event):
    type = "key.published"
    at: float
    jwk: dict[str, Any]


class StreamErased(Event):
    """A tombstone: the first event of a stream whose content was erased."""

    type = "stream.erased"
    at: float
    events: int
    hash: str
