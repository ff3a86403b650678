"""The events of the streams that are not runs, and every stream's name."""

import hashlib
import json
from typing import Any

from counterfoil import store as db
from counterfoil.credentials import Principal, Scope
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator.events import Event
from counterfoil.orchestrator.quota import Quota, Spending
from counterfoil.relations.changes import Change

RUNS, SESSIONS, CATALOGUES, RELATIONS = "run/", "session/", "catalogue/", "relations/"
KEYS, CHECKPOINTS, SNAPSHOTS = "keys", "checkpoint/", "snapshot/"
QUOTAS, FILES = "quota/", "files/"
ERASED = "erased"
"""The state of a stream that begins with a tombstone."""


def session_stream(user: Principal, name: str) -> str:
    """Each user has their own names for sessions. The hash leaves nothing to read after an erasure."""
    return SESSIONS + hashlib.sha256(json.dumps([user.tenant, user.id, name]).encode()).hexdigest()[:32]


def revision_hash(head: db.Head) -> str:
    """What an input records of the relation stream that it read, besides the revision."""
    return head.hash.hex()[:32] if head.seq else ""


def quota_stream(quota: Quota, user: Principal | None) -> str:
    """Runs with no user share one account."""
    tenant = tenant_of(user)
    holder = [tenant, user and user.id] if quota.per == "user" else [tenant]
    return QUOTAS + hashlib.sha256(json.dumps([quota.counter, *holder]).encode()).hexdigest()[:32]


class QuotaCharged(Event):
    """It names no run or user, so it outlives their erasure, and the quota still holds."""

    type = "quota.charged"
    at: float
    cost: Spending
    earlier: tuple[tuple[float, Spending], ...] | None = None
    """Now and then: all the charges before this one that still count, with their times."""


class SessionJoined(Event):
    type = "session.joined"
    run: str
    agent: str
    scope: Scope | None = None


class MessagesCopied(Event):
    """The entry agent's messages in some ended runs of the session, which follow each other."""

    type = "session.messages"
    after: str | None = None
    """The run before the first of them."""
    run: str
    """The last of them."""
    history: str = ""
    """The running hash before the first message."""
    messages: str
    """A line of JSON for each: UTF-8, then zlib, then base64."""


class RelationsChanged(Event):
    """Its position in the tenant's stream is the graph's revision."""

    type = "relations.changed"
    change: Change
    configured: bool = False
    """The change is the orchestrator's `relation_model`."""


class SnapshotTaken(Event):
    """The first event of `snapshot/TENANT`: the place in the relation stream that the rest stands for."""

    type = "snapshot.taken"
    revision: int
    hash: str
    weight: int
    """The size of the relation stream up to there. With `characters`, it says when the next one is due."""
    characters: int
    """The size of the graph's lines."""


class SnapshotLines(Event):
    type = "snapshot.lines"
    lines: str
    """Some of a packed graph's lines: UTF-8, then zlib, then base64."""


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
    erasures: int = 1
    """How often this stream has been erased: a session's name can be used again."""


class HeadsWitnessed(Event):
    """The one event of `checkpoint/N`: heads that have changed since the checkpoints before it."""

    type = "heads.witnessed"
    at: float
    previous: str
    """The hash of checkpoint N - 1."""
    heads: dict[str, tuple[int, str, int]]
    """By stream: its length, its hash, and how often it had been erased."""
