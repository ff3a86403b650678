"""The events of all runs, for notifications and for other systems' copies."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from counterfoil.orchestrator.errors import BadRequest, LogError
from counterfoil.orchestrator.events import Event
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.log.streams import BrokenLog
from counterfoil.store.errors import BadCursor


@dataclass(frozen=True, slots=True)
class FeedItem:
    cursor: str
    """Given as `after`, it yields the items that follow this one."""
    run_id: str
    seq: int
    """The event's position in its run."""
    event: Event


async def feed(log: Log, after: str | None, *, follow: bool) -> AsyncGenerator[FeedItem, None]:
    try:
        async with aclosing(log.store.feed(RUNS, after=after, follow=follow)) as records:
            async for cursor, record in records:
                try:
                    event = decode(record.body)
                except LogError as error:
                    problem = f"{error}. To pass over it, read the feed after the cursor {cursor}"
                    raise BrokenLog(record.stream, record.seq, problem) from error
                yield FeedItem(cursor, record.stream.removeprefix(RUNS), record.seq, event)
    except BadCursor as error:
        raise BadRequest(str(error)) from None
