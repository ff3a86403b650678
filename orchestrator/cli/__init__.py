"""The `counterfoil` command.

`commands/NOUN.py` declares commands and their flags, and is all that `--help` loads. `NOUN.py` does their
work, and is imported when one of them runs. `options`, `sources` and `output` are shared.
"""

from importlib import import_module
from typing import Annotated

import typer

app = typer.Typer(
    help="Run, inspect and replay teams of AI agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's locals could hold keys
    rich_markup_mode=None,
)
# By name, since `from commands import keys` would hide this package's own `keys`.
for noun in "demo", "runs", "show", "replay", "control", "log", "tools", "keys", "relations", "worker":
    app.add_typer(import_module(f"{__name__}.commands.{noun}").commands)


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
