"""From the flags to what a command works on: a log, an application, a run, keys."""

import json
import pkgutil
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from counterfoil.agents import DefinitionError
from counterfoil.credentials import CredentialsError, Keys, KeysError
from counterfoil.orchestrator.cli.options import DEFAULT_DB, Place
from counterfoil.orchestrator.cli.output import say
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, LogError, NotFound
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.verify import published_keys
from counterfoil.relations import RelationError
from counterfoil.store import EMPTY, Store, StoreError

if TYPE_CHECKING:
    from counterfoil.orchestrator import Orchestrator
    from counterfoil.orchestrator.runtime.setup import Setup

_LOADERS = "<", str(Path(pkgutil.__file__).parent / "importlib"), pkgutil.__file__
REFUSALS = (
    CounterfoilError,
    CredentialsError,
    DefinitionError,
    OSError,
    RelationError,
    StoreError,
    ValidationError,
)


def load_app(
    name: str, db: str | None, keys: Path | None, *, write: bool, itself: bool = False
) -> "Orchestrator":
    """Not yet open. It is a copy, unless `itself` is wanted: a tool that will run may refer to it."""
    app = _import(name)
    setup, app = app._setup, app if itself else copy(app)
    store = db or setup.store
    app._setup = replace(
        setup, store=store if write else Store(store, read_only=True), keys=keys or setup.keys
    )
    return app


def application(
    place: Place, *, write: bool = False, create: bool = False, itself: bool = False
) -> "Orchestrator":
    """Unlike at the application's own start, a mistyped --db makes no database, and memory is no log."""
    app = load_app(place.app or "", place.db, place.keys, write=write, itself=itself)
    own = Store(app._setup.store)
    location = DEFAULT_DB if own.location == ":memory:" and not place.db else own
    app._setup = replace(app._setup, store=Store(location, read_only=not write, create=create))
    return app


def _import(name: str) -> "Orchestrator":
    from counterfoil.orchestrator import Orchestrator

    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
        app = found() if callable(found) else found
    except DefinitionError:
        raise
    except Exception as error:  # or Python would exit 1, which passes for a finding
        refusal = BadRequest(f"Can't load {name}: {error!r}. Give module:name, such as myapp.agents:app.")
        frames = traceback.extract_tb(error.__traceback__)[1:]
        if own := [frame for frame in frames if not frame.filename.startswith(_LOADERS)]:
            refusal.add_note(f"It was raised in {own[-1].filename}, line {own[-1].lineno}.")
        raise refusal from error
    if not isinstance(app, Orchestrator):
        raise BadRequest(f"{name} is not an Orchestrator, or a function that returns one. Give module:name.")
    return app


def open_log(place: Place, *, write: bool = False, create: bool = False) -> AbstractAsyncContextManager[Log]:
    """Reading never writes, and needs no key. Only `create` makes a database or a key."""
    if place.app:
        return log_of(application(place, write=write, create=create)._setup, create=create)
    store = Store(place.db or DEFAULT_DB, read_only=not write, create=create)
    return _opened(Log(store, place.keys, create_keys=create))


def log_of(setup: "Setup", *, create: bool = False) -> AbstractAsyncContextManager[Log]:
    """A loaded application's store, keys and clock, without starting its tools."""
    assert isinstance(setup.store, Store)
    keys = setup.keys if isinstance(setup.keys, Keys | None) else Path(setup.keys)
    return _opened(Log(setup.store, keys, setup.clock, create_keys=create))


@asynccontextmanager
async def _opened(log: Log) -> AsyncIterator[Log]:
    async with log.store:
        yield log


async def checking_keys(log: Log) -> Keys | None:
    """For a reader that checks seals: the log's own word is taken only for want of the key file."""
    try:
        return await log.streams.keys()
    except (LogError, KeysError, OSError):
        say("No key file can be read, so seals are checked with the log's own keys.", "yellow", stderr=True)
        return await published_keys(log.store)


def public_keys(path: Path) -> Keys:
    try:
        return Keys.from_jwks(json.loads(path.read_bytes()))
    except (ValueError, RecursionError, KeysError) as error:
        raise BadRequest(f"{path} is not what `counterfoil keys jwks` prints: {error}.") from None


async def find_run(log: Log, prefix: str) -> str:
    if await log.store.head(RUNS + prefix) != EMPTY:
        return prefix
    found = [info.name.removeprefix(RUNS) for info in await log.store.streams(RUNS + prefix, limit=4)]
    if not found or not prefix:
        raise NotFound(
            f"No run in {log.store.location} starts with {prefix!r}. `counterfoil runs` lists them."
        )
    if len(found) > 1:
        raise BadRequest(
            f"Several runs start with {prefix!r}, such as {', '.join(found)}. Give more of the id."
        )
    return found[0]
