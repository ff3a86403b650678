"""`counterfoil relations`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import App, Db, Json, KeyFile, Place, command

commands = typer.Typer()
group = typer.Typer(help="Load, ask and test a tenant's relation graph.", no_args_is_help=True)
commands.add_typer(group, name="relations")

Tenant = Annotated[str, Option(metavar="NAME", help="Whose graph.")]
Lender = Annotated[str, Argument(metavar="LENDER")]
Borrower = Annotated[str, Argument(metavar="BORROWER")]
Relation = Annotated[str, Argument(metavar="RELATION")]
Object = Annotated[str, Argument(metavar="OBJECT")]
At = Annotated[str | None, Option(metavar="REVISION|TIME", help="Answer as the graph did then.")]
Params = Annotated[str, Option(metavar="JSON", help="Values for the model's conditions.")]


@group.command()
@command
async def load(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="A model, store files, or tuple files.")],
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Write all of the files as one revision, or nothing. Tuples that are there already stay."""
    from counterfoil.orchestrator.cli import relations

    await relations.load(Place(db, keys, app), tenant, files)


@group.command()
@command
async def check(
    user: Annotated[str, Argument(metavar="USER")],
    relation: Relation,
    object: Object,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    json: Json = False,
) -> bool:
    """Say whether a user has a relation on an object, and why. Exits 1 if not."""
    from counterfoil.orchestrator.cli import relations

    asked = await relations.asked(Place(db), tenant, at, params)
    return relations.check(asked, user, relation, object, json=json)


@group.command("list")
@command
async def list_(
    user: Annotated[str, Argument(metavar="USER|TYPE")],
    relation: Relation,
    object: Annotated[str, Argument(metavar="TYPE|OBJECT")],
    limit: Annotated[int | None, Option(min=1, metavar="N", help="The most to list.")] = None,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    json: Json = False,
) -> None:
    """List a user's objects, or an object's users. Write `user:ann viewer order` or `user viewer order:7`."""
    from counterfoil.orchestrator.cli import relations

    asked = await relations.asked(Place(db), tenant, at, params)
    relations.listing(asked, user, relation, object, limit, json=json)


@group.command()
@command
async def lend(
    lender: Lender,
    borrower: Borrower,
    relation: Relation,
    object: Object,
    expires: Annotated[str, Option(metavar="TIME", help="After how long (8h, 14d), or when.")],
    depth: Annotated[int, Option(metavar="N", help="Over how many hops it may be passed on.")] = 0,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Lend a relation that the lender has. It counts only while the lender still has it."""
    from counterfoil.orchestrator.cli import relations

    await relations.lend(Place(db, keys, app), tenant, (lender, borrower, relation, object), expires, depth)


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
    from counterfoil.orchestrator.cli import relations

    await relations.withdraw(Place(db, keys, app), tenant, (lender, borrower, relation, object))


@group.command()
@command
async def test(
    files: Annotated[list[Path], Argument(metavar="FILE.fga.yaml...", help="OpenFGA's store files.")],
    json: Json = False,
) -> None:
    """Run the tests in store files, with no database. Exits 1 if an assertion fails."""
    from counterfoil.orchestrator.cli import relations

    raise typer.Exit(relations.test(files, json=json))
