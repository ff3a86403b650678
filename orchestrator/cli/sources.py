"""From the options to what a command works on: a log, an application, a run."""

import pkgutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from counterfoil.agents import DefinitionError
from counterfoil.credentials import CredentialsError
from counterfoil.orchestrator.cli.options import DEFAULT_DB
from counterfoil.orchestrator.errors import BadRequest, CounterfoilError, NotFound
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.relations import RelationError
from counterfoil.store import EMPTY, Store, StoreError

if TYPE_CHECKING:
    from counterfoil.orchestrator import Orchestrator

REFUSALS = (
    CounterfoilError,
    CredentialsError,
    DefinitionError,
    OSError,
    RelationError,
    StoreError,
    ValidationError,
)


@asynccontextmanager
async def open_log(
    db: str | None, keys: Path | None = None, *, write: bool = False, create: bool = False
) -> AsyncIterator[Log]:
    """Reading never writes, and needs no key. Only `create` makes a database or a key."""
    async with Store(db or DEFAULT_DB, read_only=not (write or create), create=create) as store:
        yield Log(store, keys, create_keys=create)


def load_app(
    name: str, db: str | None = None, keys: Path | None = None, *, write: bool = False, itself: bool = False
) -> "Orchestrator":
    """The application, not yet open. `db` and `keys` replace its own.

    It is a copy, unless `itself` is wanted: a tool may refer to it, and needs it open.
    """
    from counterfoil.orchestrator import Orchestrator

    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except DefinitionError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise BadRequest(
            f"Can't load {name}: {error}. Give module:name, such as myapp.agents:app."
        ) from error
    app = found() if callable(found) else found
    if not isinstance(app, Orchestrator):
        raise BadRequest(f"{name} is not an Orchestrator, or a function that returns one. Give module:name.")
    setup, app = app._setup, app if itself else copy(app)
    store = db or setup.store
    if not write and not isinstance(store, Store) and store != ":memory:":
        store = Store(store, read_only=True, create=False)
    app._setup = replace(setup, store=store, keys=keys or setup.keys)
    return app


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
