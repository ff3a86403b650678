"""The `counterfoil` command. Each noun has a file, which imports the library only when it runs."""

import typer

from counterfoil.orchestrator.cli import (
    approvals,
    control,
    copy,
    demo,
    erase,
    export,
    keys,
    relations,
    replay,
    runs,
    show,
    tools,
    verify,
    view,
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
    show,
    replay,
    export,
    view,
    approvals,
    control,
    verify,
    erase,
    keys,
    relations,
    tools,
    copy,
    worker,
):
    app.add_typer(noun.commands)


def main() -> None:
    app(prog_name="counterfoil")
