"""`counterfoil demo`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import DEFAULT_DB, Db, KeyFile, command

commands = typer.Typer()


@commands.command()
@command
async def demo(
    db: Db = None,
    keys: KeyFile = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PROVIDER:NAME", help="A real model instead of the script, such as openai:NAME."
        ),
    ] = None,
) -> None:
    """Run a water utility's back office, where a note in an order tries to mislead an agent."""
    from counterfoil.orchestrator.demo import main

    await main(db or DEFAULT_DB, keys, model)
