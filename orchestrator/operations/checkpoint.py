"""Checkpoints: a signed line, kept elsewhere, that vouches for where every stream ended.

The heads themselves stay in the store, in the streams `checkpoint/1`, `checkpoint/2` and so on. Each lists
a bounded number of heads that have changed, and names the hash of the one before. The line is the last
one's sealed head, so it vouches for them all.
"""

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.orchestrator.errors import BadRequest, LogError
from counterfoil.orchestrator.log.codec import decode, encode
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import CHECKPOINTS, ERASED, SNAPSHOTS, HeadsWitnessed, StreamErased
from counterfoil.orchestrator.log.streams import BrokenLog
from counterfoil.orchestrator.operations.kept_files import text_of

PREFIX = "counterfoil1."
HEADS_PER_EVENT = 2000
_LINE = re.compile(rf"{re.escape(PREFIX)}(\w+)\.([1-9][0-9]{{0,17}})\.([\w-]{{140}})", re.ASCII)

Witnessed = tuple[int, str, int]


class Checkpoint(NamedTuple):
    store: str
    number: int
    hash: bytes
    seal: bytes

    @property
    def stream(self) -> str:
        return f"{CHECKPOINTS}{self.number}"

    def __str__(self) -> str:
        return f"{PREFIX}{self.store}.{self.number}.{urlsafe_b64encode(self.hash + self.seal).decode()}"


def read_checkpoints(given: str | os.PathLike[str]) -> list[Checkpoint]:
    """From any number of lines, or from the file that holds them."""
    if not isinstance(given, str | os.PathLike):
        raise BadRequest("checkpoint= takes the text of one or more checkpoints, or the path of their file.")
    if isinstance(given, str) and given.strip().startswith(PREFIX):
        source, text = "the checkpoint", given
    else:
        source, text = str(given), _read_text(Path(given))
    found = [
        _parse(word, f"Line {number} of {source}")
        for number, line in enumerate(text.splitlines(), 1)
        for word in line.split()
    ]
    if not found:
        raise BadRequest(f"{source} is empty. It should hold what `counterfoil checkpoint` printed.")
    return found


def _read_text(path: Path) -> str:
    try:
        return text_of(path, path.read_bytes())
    except OSError as error:
        raise BadRequest(
            f"{str(path)[:200]!r} is neither a checkpoint nor a file ({error.strerror})."
        ) from None
    except BadRequest as error:
        raise BadRequest(f"{error}. Give what `counterfoil checkpoint` printed, saved as UTF-8.") from None


def _parse(word: str, where: str) -> Checkpoint:
    if not (parts := _LINE.fullmatch(word)):
        raise BadRequest(
            f"{where}: {word[:40]!r} is not a checkpoint, or is cut short. "
            "Give only whole lines that `counterfoil checkpoint` printed."
        )
    signed = urlsafe_b64decode(parts[3])
    return Checkpoint(parts[1], int(parts[2]), signed[:32], signed[32:])


def tombstone(page: db.Page) -> StreamErased | None:
    with suppress(LogError):
        if page.records and isinstance(first := decode(page.records[0].body), StreamErased):
            return first
    return None


async def take(log: Log) -> Checkpoint:
    """Witness every head but those of snapshots, which are replaced at will.

    If none has changed, this gives the last checkpoint again.
    """
    await log.streams.signer(log.now())
    while True:
        with suppress(db.Conflict):  # with another process's checkpoint, which this one then builds on
            return await _take(log)


async def _take(log: Log) -> Checkpoint:
    known: dict[str, Witnessed] = {}
    number, head = 0, db.EMPTY
    while (found := await log.streams.read(f"{CHECKPOINTS}{number + 1}", trusted=True))[0]:
        number, event = number + 1, found[0][0]
        if not isinstance(event, HeadsWitnessed) or event.previous != head.hash.hex():
            raise BrokenLog(f"{CHECKPOINTS}{number}", 1, "it doesn't follow the checkpoint before it")
        known |= event.heads
        head = found[1]
    async for heads in _changed(log.store, known):
        number, now = number + 1, log.now()
        entry = db.Entry(encode(HeadsWitnessed(at=now, previous=head.hash.hex(), heads=heads)))
        head = await log.streams.append(db.Append(f"{CHECKPOINTS}{number}", db.EMPTY, [entry], now))
    seal = (await log.store.read(f"{CHECKPOINTS}{number}", after=1)).seal
    return Checkpoint(log.store.id, number, head.hash, seal or b"")


async def _changed(store: db.Store, known: Mapping[str, Witnessed]) -> AsyncIterator[dict[str, Witnessed]]:
    changed: dict[str, Witnessed] = {}
    async for states in store.names():
        for name, head in (await store.heads(states)).items():
            if name.startswith((CHECKPOINTS, SNAPSHOTS)):
                continue
            if known.get(name, ())[:2] == (head.seq, head.hash.hex()):
                continue
            erasures = 0
            if states[name] == ERASED and (stone := tombstone(page := await store.read(name, limit=1))):
                head, erasures = page.head, stone.erasures
            changed[name] = head.seq, head.hash.hex(), erasures
            if len(changed) == HEADS_PER_EVENT:
                yield changed
                changed = {}
    if changed:
        yield changed


async def losses(store: db.Store, number: str, heads: Mapping[str, Witnessed]) -> AsyncIterator[BrokenLog]:
    """The streams that no longer lead on from these heads. Their own chains and seals aren't checked here."""
    for name, now in (await store.heads(heads)).items():
        if name.startswith(SNAPSHOTS):  # a cache, which a release that had none witnessed like any stream
            continue
        seq, hash, erasures = heads[name]
        then = db.Head(seq, bytes.fromhex(hash))
        if now == then or await store.hash_at(name, seq) == then.hash:
            continue
        page = await store.read(name)
        stone, length = tombstone(page), len(page.records)
        since = (stone.erasures if stone else 0) - erasures
        if stone and since > 0:
            if since > 1 or stone.events > seq or (stone.events, stone.hash) == (seq, hash):
                continue
            yield BrokenLog(name, 1, f"what was erased is not what checkpoint {number} saw")
        elif not length:
            yield BrokenLog(name, 1, f"the stream was deleted: checkpoint {number} saw {seq} events")
        elif since < 0:
            yield BrokenLog(name, 1, f"it is back, though checkpoint {number} saw it erased")
        elif length < seq:
            yield BrokenLog(name, length + 1, f"it was rolled back: checkpoint {number} saw {seq} events")
        else:
            yield BrokenLog(name, seq, f"the events up to here are not those that checkpoint {number} saw")
