"""`counterfoil verify`, `checkpoint`, `erase` and `copy`."""

from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import (
    App,
    Db,
    Json,
    Jwks,
    KeyFile,
    Place,
    Tenant,
    User,
    Yes,
    command,
)

commands = typer.Typer()

Source = Annotated[str | None, Argument(metavar="[RUN]", help="Only this run, or an exported file.")]
Kept = Annotated[str | None, Option(metavar="TEXT|FILE", help="What `checkpoint` printed, once or often.")]
Age = Annotated[str | None, Option(metavar="TIME", help="With no event for this long (90d), or since then.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only list them. Needs no key.")]


@commands.command()
@command
async def verify(
    run: Source = None, jwks: Jwks = None, checkpoint: Kept = None, db: Db = None, json: Json = False
) -> bool:
    """Check that the log is as it was written. Takes public keys alone, and exits 1 if it is not."""
    from counterfoil.orchestrator.cli import log

    return await log.verify(Place(db), run, jwks, checkpoint, json=json)


@commands.command()
@command
async def checkpoint(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Print a signed line to keep elsewhere. With it, `verify` finds what was deleted or rolled back."""
    from counterfoil.orchestrator.cli import log

    await log.checkpoint(Place(db, keys, app))


@commands.command()
@command
async def erase(
    user: User = None,
    tenant: Tenant = None,
    older_than: Age = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> bool:
    """Erase finished sessions and runs. A session goes whole. Exits 1 if some had to stay."""
    from counterfoil.orchestrator.cli import log

    return await log.erase(Place(db, keys, app), user, tenant, older_than, dry_run=dry_run, yes=yes)


@commands.command(context_settings={"allow_extra_args": True})
@command
async def copy(
    context: typer.Context,
    source: Annotated[str, Argument(metavar="SOURCE", help="A SQLite file or a PostgreSQL URL.")],
    target: Annotated[str, Argument(metavar="TARGET", help="A new or empty store, of either kind.")],
) -> None:
    """Copy a store as it is now, with every hash and seal intact. The source is only read."""
    from counterfoil.orchestrator.cli import log

    if context.args:  # the parser's own complaint would repeat them, password and all
        raise typer.BadParameter("give one source and one target. Quote a URL or a path that holds spaces.")
    await log.copy(source, target)
