"""What the operator's commands share: finding the store and keys, with or without the application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator.audit.verify import published_keys
from counterfoil.orchestrator.cli.output import console, safe
from counterfoil.orchestrator.cli.sources import load_app, open_log
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.store import Store

if TYPE_CHECKING:
    from rich.progress import Progress

    from counterfoil.orchestrator import Orchestrator


def application(
    name: str, db: str | None, keys: Path | None, *, write: bool, create: bool = False
) -> "Orchestrator":
    """Not yet open. Unlike the application's own start, a mistyped --db makes no database."""
    app = load_app(name, db, keys, write=True)
    own = app._setup.store
    location = (own._url or own.location) if isinstance(own, Store) else own
    app._setup = replace(app._setup, store=Store(location, read_only=not write, create=create))
    return app


@asynccontextmanager
async def app_log(app: "Orchestrator", *, create: bool = False) -> AsyncIterator[Log]:
    """An application's store, keys and clock, without starting its tools."""
    setup = app._setup
    assert isinstance(setup.store, Store)
    keys = setup.keys if isinstance(setup.keys, Keys | None) else Path(setup.keys)
    async with setup.store as store:
        yield Log(store, keys, setup.clock, create_keys=create)


@asynccontextmanager
async def keyed_log(
    app: str | None, db: str | None, keys: Path | None, *, write: bool = True
) -> AsyncIterator[Log]:
    """A log that knows where its signing key is, which for an application may not be a file."""
    opened = app_log(application(app, db, keys, write=write)) if app else open_log(db, keys, write=write)
    async with opened as log:
        yield log


@asynccontextmanager
async def keyless_log(app: str | None, db: str | None) -> AsyncIterator[Log]:
    """For reading. Seals are checked against the keys that the log publishes."""
    async with keyed_log(app, db, None, write=False) as log:
        yield Log(log.store, await published_keys(log.store), log.now)


def tenant_name(name: str) -> str:
    return Principal("user:any", tenant=name).tenant


def confirm(question: str, *, yes: bool) -> None:
    try:
        agreed = yes or typer.confirm(question)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise BadRequest("Not confirmed, so nothing was changed. In a script, give --yes.")


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    """Never wrapped, so that ids and commands can be copied."""
    console(stderr=stderr).print(safe(text, style), soft_wrap=True)


def line(text: object) -> str:
    """Someone else's text, whole, in a form that can't pass for a line of ours."""
    return str(text).replace("\n", "\\n")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def progress() -> "Progress":
    """Drawn only on a terminal."""
    from rich.progress import Progress

    shown = console(stderr=True)
    return Progress(console=shown, transient=True, disable=not shown.is_terminal)
