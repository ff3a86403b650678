"""`counterfoil copy`."""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli.options import command

commands = typer.Typer()


# The parser's own complaint about a spare argument would repeat it, password and all.
@commands.command(context_settings={"allow_extra_args": True})
@command
async def copy(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A SQLite file or a PostgreSQL URL.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A new or empty store, of either kind.")],
) -> None:
    """Copy a store as it is now, with every hash and seal intact. The source is only read."""
    from counterfoil.orchestrator.cli.operating import count, progress, say
    from counterfoil.orchestrator.errors import BadRequest
    from counterfoil.store import Store, copy

    if context.args:
        raise BadRequest("Give one source and one target. Quote a URL or a path that holds spaces.")
    origin, destination, copied = Store(source, read_only=True), Store(target), 0
    if destination.location == ":memory:":
        raise BadRequest("A copy in memory would be gone at once. Give a file or a PostgreSQL URL.")
    async with origin, destination:
        with progress() as bar:
            task = bar.add_task("Copying", total=None)

            def advance(done: int, total: int) -> None:
                nonlocal copied
                copied = done
                bar.update(task, completed=done, total=total)

            await copy(origin, destination, advance)
    say(f"Copied {count(copied, 'event')} from {origin.location} to {destination.location}.")
    where = f"put the key file at {destination.path}.keys, or " if destination.path else ""
    say(f"The signing key was not copied. To write to the copy, {where}name it with keys= or --keys.")
    say("Check the copy with `counterfoil verify`. From now on, write to only one of the two.")
