"""Hash-chained, labelled streams of bytes on SQLite or PostgreSQL."""

from counterfoil.store.errors import Conflict, StoreError
from counterfoil.store.locks import Lock
from counterfoil.store.records import (
    EMPTY,
    Append,
    Entry,
    Found,
    Head,
    Index,
    Page,
    Record,
    StreamInfo,
    chain,
    label_digest,
)
from counterfoil.store.store import Store, copy

__all__ = [
    "EMPTY",
    "Append",
    "Conflict",
    "Entry",
    "Found",
    "Head",
    "Index",
    "Lock",
    "Page",
    "Record",
    "Store",
    "StoreError",
    "StreamInfo",
    "chain",
    "copy",
    "label_digest",
]
