"""Printing. What users, models and tools wrote goes through `safe`, so that it stays text."""

from __future__ import annotations

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import typer

from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.words import UNSAFE_CHARACTERS

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, ProgressColumn
    from rich.text import Text

STATUS_STYLES = {"completed": "green", "failed": "red", "cancelled": "red", "waiting": "yellow"}

_UNSAFE = re.compile(rf"[\n{UNSAFE_CHARACTERS}]")


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def safe(value: object, style: str = "", *, width: int | None = None) -> Text:
    """Always one line, so that no part of it can pass for a line of ours. `width` cuts it."""
    from rich.text import Text

    text = str(value)
    if width is not None:
        text = (text if len(text) <= width else text[: width - 1] + "…").replace("\t", " ")
    return Text(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text), style)


def joined(*parts: Text) -> Text:
    """Each part keeps its own style, where `+` would give the first one's to all."""
    return safe("").join(parts)


class SafeFormatter(logging.Formatter):
    """A tool's exception may quote what a model sent."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(safe(line).plain for line in super().format(record).split("\n"))


def guard_terminal() -> None:
    """Escape what the terminal can't encode, and what is logged where the application has no handler."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:
        logging.lastResort.setFormatter(SafeFormatter())


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "red" if record.levelno >= logging.ERROR else "yellow", stderr=True)


@contextmanager
def printing_notices() -> Iterator[None]:
    """What a reader could not check goes to standard error, however the application has set up logging."""
    notices, printer = logging.getLogger("counterfoil.reading"), _NoticePrinter()
    notices.addHandler(printer)
    notices.setLevel(logging.WARNING)
    notices.propagate = False
    try:
        yield
    finally:
        notices.removeHandler(printer)
        notices.setLevel(logging.NOTSET)
        notices.propagate = True


def when(time: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ")


def who(user: str | None, tenant: str) -> str:
    return (user or "nobody") + ("" if tenant == "default" else f" ({tenant})")


def print_lines(lines: Iterable[Text], out: Console | None = None) -> None:
    """Never wrapped, so that ids can be copied and lines searched."""
    out = out or console()
    for line in lines:
        line.rstrip()
        out.print(line, soft_wrap=True)


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    print_lines([safe(text, style)], console(stderr=stderr))


def print_rows(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """One line for each, however narrow the terminal. A Rich table would fold or cut the ids."""
    from rich.text import Text

    lines = [[Text(heading, "bold") for heading in headings]]
    lines += ([cell if isinstance(cell, Text) else safe(cell, width=200) for cell in row] for row in rows)
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        for cell, width in zip(line, widths, strict=True):
            cell.align("left", width)
    print_lines(map(Text("  ").join, lines))


def print_json(value: Any) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(value, indent=2, default=to_jsonable_python))


def complain(error: BaseException) -> None:
    from pydantic import ValidationError

    message = str(error)
    if isinstance(error, ValidationError):
        message = "; ".join(problem["msg"].removeprefix("Value error, ") for problem in error.errors())
    first, *more = "\n".join([message, *getattr(error, "__notes__", ())]).split("\n")
    print_lines([joined(safe("Error: ", "bold red"), safe(first)), *map(safe, more)], console(stderr=True))


def confirm(question: str, *, yes: bool) -> None:
    try:
        agreed = yes or typer.confirm(question)
    except typer.Abort:
        agreed = False
    if not agreed:
        raise BadRequest("Not confirmed, so nothing was changed. In a script, give --yes.")


def progress(*columns: ProgressColumn | str) -> Progress:
    """Drawn only on a terminal."""
    from rich.progress import Progress

    out = console(stderr=True)
    return Progress(*columns, console=out, transient=True, disable=not out.is_terminal, redirect_stdout=False)
