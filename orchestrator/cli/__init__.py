"""The `counterfoil` command. Each noun has one file, which parses its flags and prints.

`--help` loads all of these files, so they import the library and Rich only inside functions.
"""

from typing import Annotated

import typer

from counterfoil.orchestrator.cli import (
    console,
    control,
    demo,
    export,
    feed,
    fork,
    keys,
    log,
    propose,
    relations,
    replay,
    runs,
    serve,
    show,
    tools,
    usage,
    worker,
)

app = typer.Typer(
    help="Run, inspect and replay teams of AI agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's locals could hold keys
    rich_markup_mode=None,
)
for noun in (
    demo,
    runs,
    usage,
    feed,
    show,
    console,
    replay,
    export,
    fork,
    propose,
    control,
    log,
    tools,
    keys,
    relations,
    serve,
    worker,
):
    app.add_typer(noun.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("counterfoil"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="counterfoil")
