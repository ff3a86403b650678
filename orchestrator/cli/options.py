"""What the commands share on their way in: options, and how a failure becomes an exit code."""

import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer

P = ParamSpec("P")
DEFAULT_DB = "counterfoil.db"

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="COUNTERFOIL_DB",
        metavar="PATH|URL",
        help=f"The log: a SQLite file or a PostgreSQL URL. By default the app's, or else {DEFAULT_DB}.",
    ),
]
KeyFile = Annotated[
    Path | None,
    typer.Option("--keys", envvar="COUNTERFOIL_KEYS", help="The key file, if it is not beside the database."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
App = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:NAME", help="Your Orchestrator, or a function that returns it."),
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or the start of it.")]


def command(work: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Run an async command. A refusal is one line and exit code 2; 1 is kept for findings."""

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        import asyncio

        from counterfoil.orchestrator.cli.output import complain
        from counterfoil.orchestrator.cli.sources import REFUSALS

        try:
            asyncio.run(work(*args, **kwargs))
        except BrokenPipeError:
            raise  # Typer ends quietly, as `| head` expects
        except REFUSALS as error:
            complain(error)
            raise typer.Exit(2) from None

    return run
