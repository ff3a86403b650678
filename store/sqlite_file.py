"""Opening a SQLite file: looking without touching, creating, migrating, and saying what went wrong."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from counterfoil.store import schema
from counterfoil.store.errors import Damaged, Missing, StoreError

WAL_BYTES = 4 * 2**20
"""The size past which the WAL is folded into the file, and to which it is then cut back."""
COARSEST_FILE_TIME_SECONDS = 2

# Closing any descriptor of a file drops the process's locks on it, SQLite's included. So the file is only
# ever opened through SQLite, but for the moment of its creation, when no other thread may connect.
_creating = threading.Lock()

_FIXES = {
    sqlite3.SQLITE_FULL: "can't grow: the disk is full. Free some space and try again",
    sqlite3.SQLITE_BUSY: "is locked by another connection. End that transaction, or try again",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or use read_only=True",
    sqlite3.SQLITE_CANTOPEN: "can't be opened. Make it and its folder writable, or use read_only=True",
    sqlite3.SQLITE_NOTADB: "is not a Counterfoil store. Choose another path",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
    sqlite3.SQLITE_IOERR: (
        "had an I/O error, so a write under way may or may not have been kept. "
        "Check the disk, its free space and quotas, then read before writing again"
    ),
}


def code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def explain(error: sqlite3.Error | OSError, location: str) -> StoreError:
    if isinstance(error, OSError):
        return StoreError(
            f"{error.filename or location} can't be used ({error.strerror}). "
            "Check that its folder exists, is writable and has free space."
        )
    if code_of(error) == sqlite3.SQLITE_CONSTRAINT:
        return Damaged(location)
    return StoreError(f"{location} {_FIXES.get(code_of(error), 'failed')}. (SQLite: {error})")


def connect(path: Path | None, options: str, timeout: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}" if path else ":memory:"
    with _creating:
        return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)


@contextmanager
def transaction(db: sqlite3.Connection, mode: str = "") -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    try:
        yield
        db.execute("COMMIT")
    except BaseException:
        db.rollback()
        raise


class ReadOnlyConnection:
    """Reads a file and leaves its folder as it was.

    An ordinary read-only connection creates -wal and -shm files, and fails where it can't. So while no
    writer has made them, the file is read without locks, and must be read again if it changed meanwhile.
    """

    def __init__(self, path: Path, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self.db: sqlite3.Connection | None = None
        self.takes_locks = False
        self._stamps_at_open: list[tuple[int, int] | None] = []
        self._was_at_rest = False

    def open(self) -> sqlite3.Connection:
        file, wal, shared_memory = self._stamps_at_open = self._stamps()
        self._was_at_rest = file is not None and time.time() - file[1] / 1e9 > COARSEST_FILE_TIME_SECONDS
        if not wal or not (shared_memory or wal[0]):
            self.db, self.takes_locks = connect(self._path, "mode=ro&immutable=1", self._timeout), False
        elif shared_memory or os.access(self._path.parent, os.W_OK):
            self.db, self.takes_locks = connect(self._path, "mode=ro", self._timeout), True
        else:  # a copy that has its -wal but can't be given a -shm, so the WAL is indexed in memory
            self.db, self.takes_locks = connect(self._path, "mode=ro&vfs=unix-none", self._timeout), False
            self.db.execute("PRAGMA locking_mode=EXCLUSIVE")
        return self.db

    def unchanged(self) -> bool:
        """Whether what has been read since `open` is sound."""
        return self.takes_locks or self._stamps() == self._stamps_at_open

    def reusable(self) -> bool:
        """Whether it will serve for another query. Two writes close together can leave the same file time."""
        return self.takes_locks or (self._was_at_rest and self.unchanged())

    @contextmanager
    def unless_changed(self) -> Iterator[None]:
        """Lets an error out only if it can't have come from reading a file that was being written."""
        try:
            yield
        except (sqlite3.DatabaseError, StoreError):
            if self.unchanged():
                raise

    def _stamps(self) -> list[tuple[int, int] | None]:
        return [_stamp(Path(f"{self._path}{suffix}")) for suffix in ("", "-wal", "-shm")]


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def inspect(path: Path, timeout: float, *, read_only: bool, create: bool) -> None:
    """Refuse what we may not open, before a writing connection can change a byte of it."""
    if not path.exists():
        if read_only or not create:
            raise Missing(str(path))
        with _creating, suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
    # SQLite takes a file of one byte for an empty one.
    if not path.is_file() or path.stat().st_size == 1:
        raise _foreign(str(path))
    file = ReadOnlyConnection(path, timeout)
    while True:
        with closing(file.open()) as db, file.unless_changed():
            revision = _revision(db, str(path))
            if file.unchanged():
                break
    schema.needs_migration(revision, str(path), read_only=read_only, create=create)


def open_writer(path: Path | None, location: str, timeout: float) -> sqlite3.Connection:
    db = connect(path, "mode=rw", timeout)
    try:
        _make_durable(db)
        db.execute("PRAGMA wal_autocheckpoint=0")  # see `checkpoint`
        db.execute(f"PRAGMA journal_size_limit={WAL_BYTES}")
        _enter_wal(db, timeout)
        _migrate(db, location)
    except BaseException:
        db.close()
        raise
    return db


def _make_durable(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA synchronous=FULL")
    db.execute("PRAGMA fullfsync=ON")  # without it, macOS leaves a commit in the drive's cache


def is_full(wal: Path) -> bool:
    try:
        return wal.stat().st_size > WAL_BYTES
    except FileNotFoundError:
        return False


def checkpoint(writer: sqlite3.Connection, path: Path, timeout: float) -> None:
    """Fold the WAL into the file, while holding the write lock.

    SQLite's automatic checkpoints don't hold it. Up to 3.51.2, one that starts just as another connection
    commits can corrupt the file: the "WAL-reset bug" of https://sqlite.org/wal.html.
    """
    # A connection can't checkpoint inside its own transaction, so a second one does.
    with transaction(writer, "IMMEDIATE"), closing(connect(path, "mode=rw", timeout)) as db:
        _make_durable(db)
        db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _enter_wal(db: sqlite3.Connection, timeout: float) -> None:
    """SQLite doesn't wait for the lock that this takes, so processes that start together must."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            db.execute("PRAGMA journal_mode=WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _migrate(db: sqlite3.Connection, location: str) -> None:
    while schema.needs_migration(revision := _revision(db, location), location, read_only=False, create=True):
        statements = schema.migration("sqlite", revision)
        with transaction(db, "IMMEDIATE"):
            if _revision(db, location) != revision:
                continue  # another process was first
            for statement in statements:
                db.execute(statement)
            if revision is None:
                db.execute("INSERT INTO counterfoil_store VALUES (?)", (secrets.token_hex(16),))


def _revision(db: sqlite3.Connection, location: str) -> str | None:
    names = db.execute("SELECT name FROM sqlite_master").fetchall()
    if (schema.VERSION_TABLE,) in names:
        for (revision,) in db.execute(f"SELECT version_num FROM {schema.VERSION_TABLE}").fetchall():
            return str(revision)
    if names or any(db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchall()[0]):
        raise _foreign(location)
    return None


def _foreign(location: str) -> StoreError:
    return StoreError(f"{location} is not a Counterfoil store. Choose another path.")
