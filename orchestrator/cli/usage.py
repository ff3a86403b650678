"""`counterfoil usage`."""

from typing import Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import Db, Json, KeyFile, Place, Since, Tenant, Until, User, command
from counterfoil.orchestrator.cli.output import print_json, print_rows, say
from counterfoil.orchestrator.cli.sources import application

commands = typer.Typer()

By = Annotated[str, Option(metavar="FIELDS", help="Group by any of tenant,user,agent,model.")]
COUNTS = ("input", "cached", "output", "reasoning", "total")


@commands.command()
@command
async def usage(
    by: By = "tenant",
    tenant: Tenant = None,
    user: User = None,
    since: Since = None,
    until: Until = None,
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """Add up model tokens, the largest group first."""
    from counterfoil.orchestrator.operations.usage import grouping

    names = grouping([name.strip() for name in by.split(",")])
    async with application(Place(db, keys)) as app:
        groups = await app.usage(by=names, tenant=tenant, user=user, since=since, until=until)
    columns = [*names, *(f"{count}_tokens" for count in COUNTS)]
    rows = [{column: getattr(group, column) for column in columns} for group in groups]
    if json:
        print_json(rows)
    elif rows:
        cells = (["-" if value is None else value for value in row.values()] for row in rows)
        print_rows([heading.upper() for heading in (*names, *COUNTS)], cells)
    else:
        say("No tokens were spent.", "dim", stderr=True)
