"""`counterfoil feed`."""

from __future__ import annotations

from contextlib import aclosing
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import Db, Json, KeyFile, Place, command
from counterfoil.orchestrator.cli.output import safe
from counterfoil.orchestrator.cli.sources import application

if TYPE_CHECKING:
    from counterfoil.orchestrator.operations.feed import FeedItem

commands = typer.Typer()

After = Annotated[str | None, Option(metavar="CURSOR", help="Go on after the event with this cursor.")]
Follow = Annotated[bool, Option("--follow", help="Wait for new events, until interrupted.")]


@commands.command()
@command
async def feed(
    after: After = None, follow: Follow = False, db: Db = None, keys: KeyFile = None, json: Json = False
) -> None:
    """Print the events of all runs, one a line, oldest first."""
    async with application(Place(db, keys)) as app, aclosing(app.feed(after=after, follow=follow)) as items:
        async for item in items:
            print(_as_json(item) if json else _as_text(item), flush=True)


def _as_json(item: FeedItem) -> str:
    event = {"type": item.event.type, **item.event.model_dump(mode="json")}
    return dumps({"cursor": item.cursor, "run_id": item.run_id, "seq": item.seq, "event": event})


def _as_text(item: FeedItem) -> str:
    return safe(f"{item.cursor}  {item.run_id}  {item.seq}  {item.event.type}").plain
