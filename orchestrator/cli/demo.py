"""`counterfoil demo`."""

from typing import Annotated

import typer
from typer import Option

from counterfoil.orchestrator.cli.options import DEFAULT_DB, Db, KeyFile, command

commands = typer.Typer()

Model = Annotated[str | None, Option(metavar="PROVIDER:NAME", help="A real model instead of the script.")]


@commands.command()
@command
async def demo(model: Model = None, db: Db = None, keys: KeyFile = None) -> bool:
    """Watch a misled agent being stopped.

    In a water utility's back office, a note in an order tries to mislead an agent.
    """
    from counterfoil.orchestrator.demo import main

    return await main(db or DEFAULT_DB, keys, model)
