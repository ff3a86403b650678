"""What the code needs to know of the tables without importing SQLModel, and the way to migrate them."""

import threading
from io import StringIO
from pathlib import Path

from counterfoil.store.database import Rows
from counterfoil.store.errors import Missing, StoreError

REVISIONS = ("0001",)  # oldest first
MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "counterfoil_version"
COLUMNS = {
    "counterfoil_streams": "id, name, kind, seq, hash, seal, state, created_at, updated_at",
    "counterfoil_events": "stream, seq, body, hash",
    "counterfoil_event_labels": "stream, seq, digest, at",
    "counterfoil_stream_labels": "stream, digest, at",
}
CONTENT_TABLES = tuple(COLUMNS)[1:]
ON_CONFLICT = {"counterfoil_stream_labels": "ON CONFLICT DO NOTHING"}  # a stream's labels are a set

_alembic = threading.Lock()  # it keeps the migration under way in module globals


def needs_migration(revision: str | None, location: str, *, read_only: bool, create: bool) -> bool:
    """Whether a database at `revision` (None if it has no tables of ours) must and may be migrated."""
    if revision == REVISIONS[-1]:
        return False
    if revision is None:
        if read_only or not create:
            raise Missing(location)
    elif revision not in REVISIONS:
        raise StoreError(
            f"{location} was written by a newer version of Counterfoil (format {revision!r}; this version "
            f"reads up to {REVISIONS[-1]!r}). Upgrade Counterfoil to open it."
        )
    elif read_only:
        raise StoreError(f"{location} has an older format. Open it for writing once, which upgrades it.")
    return True


def only_id(rows: Rows, location: str) -> str:
    if len(rows) != 1:
        raise StoreError(f"{location} is damaged: it has {len(rows)} ids. Restore it from a backup.")
    return str(rows[0][0])


def not_empty(location: str) -> StoreError:
    return StoreError(f"{location} already holds streams. Copy into a new store.")


def migration(dialect: str, revision: str | None) -> list[str]:
    """The statements that lead from `revision` to the newest, to run in the transaction that holds the lock.

    A new store's are kept rendered, since importing Alembic would be most of a short program's time.
    """
    script = render(dialect, revision) if revision else (MIGRATIONS / f"{dialect}.sql").read_text()
    return [statement for statement in script.split(";\n\n") if statement.strip()]


def render(dialect: str, revision: str | None = None) -> str:
    with _alembic:
        from alembic import command
        from alembic.config import Config

        script = StringIO()
        config = Config(output_buffer=script, attributes={"dialect": dialect})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, f"{revision or 'base'}:head", sql=True)
    return script.getvalue()
