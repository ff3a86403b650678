"""From the flags to what a command works on: an orchestrator, a log, a run."""

from __future__ import annotations

import logging
import pkgutil
import sys
import traceback
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.orchestrator.cli.options import DEFAULT_DB, Place
from counterfoil.orchestrator.cli.output import SafeFormatter
from counterfoil.orchestrator.errors import BadRequest, NotFound

if TYPE_CHECKING:
    from counterfoil.orchestrator import Orchestrator
    from counterfoil.orchestrator.log.log import Log

_LOADERS = "<", str(Path(pkgutil.__file__).parent / "importlib"), pkgutil.__file__


def application(
    place: Place, *, write: bool = False, create: bool = False, itself: bool = False
) -> Orchestrator:
    """The one in --app, or else one with no agent. It is not yet open.

    Unlike at the application's own start, a mistyped --db makes no database, and memory is no log.
    It is a copy, unless `itself` is wanted: a tool that will run may refer to it.
    """
    from counterfoil.orchestrator.app import Orchestrator, replace_setup, setup_of
    from counterfoil.store import Store

    if not place.app:
        store = Store(place.db or DEFAULT_DB, read_only=not write, create=create)
        return Orchestrator(store=store, keys=place.keys)
    app = import_app(place.app) if itself else copy(import_app(place.app))
    setup = setup_of(app)
    given = Store(place.db or setup.store)
    location = DEFAULT_DB if given.location == ":memory:" and not place.db else given
    store = Store(location, read_only=not write, create=create)
    replace_setup(app, replace(setup, store=store, keys=place.keys or setup.keys, one_shot=True))
    return app


def without_agents(place: Place, *, write: bool = False) -> Orchestrator:
    """With the application's store, keys and clock. It works even if the application's tools can't start."""
    from counterfoil.orchestrator.app import Orchestrator, setup_of

    setup = setup_of(application(place, write=write))
    return Orchestrator(store=setup.store, keys=setup.keys, clock=setup.clock)


def application_to_serve(name: str, db: str | None, keys: Path | None) -> Orchestrator:
    """For a process that goes on until it is stopped. It opens its store as the application itself would."""
    from counterfoil.orchestrator.app import replace_setup, setup_of

    app = import_app(name)
    setup = setup_of(app)
    replace_setup(app, replace(setup, store=db or setup.store, keys=keys or setup.keys))
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])  # unless the app has its own
    return app


def import_app(name: str) -> Orchestrator:
    from counterfoil.agents import DefinitionError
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


def require_server_extra() -> None:
    try:
        import_module("counterfoil.orchestrator.web")
    except ImportError as error:
        raise BadRequest(str(error)) from None


def check_permission_flags(app: Orchestrator, permissions: Collection[str] | None) -> None:
    from counterfoil.orchestrator.app import setup_of

    if permissions and setup_of(app).permission_source is not None:
        raise BadRequest("This application's permission source says what users hold. Leave --permission out.")


@asynccontextmanager
async def open_log(place: Place, *, write: bool = False) -> AsyncIterator[Log]:
    async with without_agents(place, write=write) as app:
        yield log_of(app)


def log_of(app: Orchestrator) -> Log:
    from counterfoil.orchestrator.app import dispatcher_of

    return dispatcher_of(app).log


async def find_run(app: Orchestrator, prefix: str) -> str:
    from counterfoil.orchestrator.operations.search import run_by_prefix

    return await run_by_prefix(log_of(app), prefix)


@asynccontextmanager
async def run_or_file(app: Orchestrator, source: str) -> AsyncIterator[str | Path]:
    """A run's whole id, with the orchestrator open, or an exported file's path, which needs no database."""
    from counterfoil.orchestrator.operations.run_or_file import RunId, is_file
    from counterfoil.store.errors import Missing

    async with AsyncExitStack() as stack:
        found: str | Path = Path(source)
        try:
            if not is_file(source):
                await stack.enter_async_context(app)
                found = RunId(await find_run(app, source))
        except (Missing, NotFound):
            # A name that ends in .json is taken for a file, and reading it will say that it is missing.
            if not source.endswith(".json"):
                raise
        yield found
