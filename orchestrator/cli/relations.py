"""`counterfoil relations`."""

from pathlib import Path
from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import App, Db, Json, KeyFile, command

commands = typer.Typer()
group = typer.Typer(help="Load, ask and test a tenant's relation graph.", no_args_is_help=True)
commands.add_typer(group, name="relations")

Tenant = Annotated[str, typer.Option(metavar="NAME", help="Whose graph.")]
Lender = Annotated[str, typer.Argument(metavar="LENDER")]
Borrower = Annotated[str, typer.Argument(metavar="BORROWER")]
Relation = Annotated[str, typer.Argument(metavar="RELATION")]
Object = Annotated[str, typer.Argument(metavar="OBJECT")]
At = Annotated[str | None, typer.Option(metavar="REVISION|TIME", help="Answer as the graph did then.")]
Params = Annotated[str, typer.Option(metavar="JSON", help="Values for the model's conditions.")]


@group.command()
@command
async def load(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A model, store files, or tuples as YAML, JSON or CSV."),
    ],
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Write all of the files as one revision, or nothing. Tuples that are there already stay."""
    from counterfoil.orchestrator.cli import relating

    await relating.load(files, tenant, app, db, keys)


@group.command()
@command
async def check(
    user: Annotated[str, typer.Argument(metavar="USER")],
    relation: Relation,
    object: Object,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    json: Json = False,
) -> None:
    """Say whether a user has a relation on an object, and why. Exits 1 if not."""
    from counterfoil.orchestrator.cli import relating

    if not relating.check(await relating.asked(tenant, at, params, db), user, relation, object, json=json):
        raise typer.Exit(1)


@group.command("list")
@command
async def list_(
    user: Annotated[str, typer.Argument(metavar="USER|TYPE")],
    relation: Relation,
    object: Annotated[str, typer.Argument(metavar="TYPE|OBJECT")],
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Print at most this many.")] = None,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    json: Json = False,
) -> None:
    """List objects (user:ann viewer order) or users (user viewer order:7)."""
    from counterfoil.orchestrator.cli import relating

    relating.listing(await relating.asked(tenant, at, params, db), user, relation, object, limit, json=json)


@group.command()
@command
async def lend(
    lender: Lender,
    borrower: Borrower,
    relation: Relation,
    object: Object,
    expires: Annotated[str, typer.Option(metavar="SPAN|TIME", help="After how long (8h, 14d), or when.")],
    depth: Annotated[int, typer.Option(metavar="N", help="Over how many hops it may be passed on.")] = 0,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Lend a relation that the lender has. It counts only while the lender still has it."""
    from counterfoil.orchestrator.cli import relating

    await relating.lend((lender, borrower, relation, object), expires, depth, tenant, app, db, keys)


@group.command()
@command
async def withdraw(
    lender: Lender,
    borrower: Borrower,
    relation: Relation,
    object: Object,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """End a loan, and those that were passed on from it."""
    from counterfoil.orchestrator.cli import relating

    await relating.withdraw((lender, borrower, relation, object), tenant, app, db, keys)


@group.command()
@command
async def test(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.fga.yaml...", help="OpenFGA's store files.")],
    json: Json = False,
) -> None:
    """Run the tests in store files, with no database. Exits 1 if an assertion fails."""
    from counterfoil.orchestrator.cli import relating

    raise typer.Exit(relating.test(files, json=json))
