"""The bytes of files. Each session has a stream of them, and so has each run that is in no session.

An event names a file by its hash, and that is looked for only in the stream of the event's own session. So
a hash leads to nobody else's file, and erasing a session takes its files and no others.

A file is a record of random text, labelled with the hash, and then its bytes in pieces. The random text
keeps the hash in a tombstone from confirming a guess at what was erased.
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from counterfoil import store as db
from counterfoil.agents.files import File, with_reader
from counterfoil.agents.messages import Message
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.orchestrator.errors import Gone
from counterfoil.orchestrator.events import Event, RunRequested
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import ERASED, FILES, RUNS, session_stream
from counterfoil.orchestrator.log.streams import BrokenLog

PIECE_BYTES = 2**16
"""Part of the stored format."""


def files_stream(request: RunRequested) -> str:
    if request.user and request.session is not None:
        return FILES + session_stream(request.user, request.session)
    return FILES + RUNS + request.run


def files_in(event: Event) -> tuple[File, ...]:
    """Those that this event brought into its run, by themselves or in messages."""
    messages: tuple[Message, ...] = ()
    if isinstance(event, RunRequested):
        messages = event.history + (event.fork.progress if event.fork else ())
    return (*(file for message in messages for file in message.files), *getattr(event, "files", ()))


async def read_file(store: db.Store, stream: str, file: File) -> bytes:
    """The run's own chain covers the hash, so nothing in this stream has to be trusted."""
    start = await store.last_with(stream, _label(file))
    if start is None:
        raise BrokenLog(stream, 1, f"the file {file.sha256[:12]} is missing")
    records = (await store.read(stream, start, limit=math.ceil(file.size / PIECE_BYTES))).records

    def joined() -> bytes:
        data = b"".join(record.body for record in records)
        if len(data) != file.size or sha256(data).hexdigest() != file.sha256:
            raise BrokenLog(stream, start, f"the file {file.sha256[:12]} was changed or cut short")
        return data

    return await in_thread_if_large(file.size, joined)


class Files:
    """Those that one run can reach."""

    def __init__(self, log: Log, request: RunRequested) -> None:
        self._log, self._run_id, self.stream = log, request.run, files_stream(request)

    def readable(self, files: Iterable[File]) -> tuple[File, ...]:
        """Files as the events of this run or its session describe them, now with a working `read`."""
        return tuple(with_reader(file, self._read) for file in files)

    async def appends(self, files: Sequence[File]) -> list[db.Append]:
        """What to commit with a new run's first event. The files must come from `in_memory`.

        If all are stored already the append is empty, and conflicts with an erasure that comes first.
        """
        if not files:
            return []
        page = await self._log.store.read(self.stream, limit=0)
        await self._log.streams.check_seal(self.stream, page, page.head, trusted=True)
        entries: list[db.Entry] = []
        for file in {file.sha256: file for file in files}.values():
            try:
                await read_file(self._log.store, self.stream, file)
            except BrokenLog:
                entries += await in_thread_if_large(file.size, partial(_entries, file, await file.read()))
        return [db.Append(self.stream, page.head, entries, self._log.now())]

    async def save(self, files: Sequence[File]) -> None:
        """For a run that exists, before the event that names them. They must come from `in_memory`."""
        while appends := await self.appends(files):
            await self._refuse_if_erased()
            with suppress(db.Conflict):
                await self._log.streams.append(*appends)
                return

    async def _read(self, file: File) -> bytes:
        try:
            return await read_file(self._log.store, self.stream, file)
        except BrokenLog:
            await self._refuse_if_erased()
            raise

    async def _refuse_if_erased(self) -> None:
        if (await self._log.store.read(RUNS + self._run_id, limit=0)).state == ERASED:
            raise Gone(f"Run {self._run_id} has been erased, and its files with it.")


def _entries(file: File, data: bytes) -> list[db.Entry]:
    pieces = (db.Entry(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES))
    return [db.Entry(secrets.token_hex(16).encode(), (_label(file),)), *pieces]


def _label(file: File) -> tuple[str, str]:
    return "file", file.sha256
