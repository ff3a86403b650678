"""Printing. What users, models and tools wrote goes through `safe`, so that it stays text."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Control characters, and those that reorder or hide what is around them.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff]"
)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def safe(value: object, style: str = "", *, width: int | None = None) -> Text:
    """With `width` it is one line, cut to that many characters."""
    text = str(value)
    if width is not None:
        text = text[: width + 1].replace("\n", "\\n").replace("\t", " ")
        text = text if len(text) <= width else text[: width - 1] + "…"
    return Text(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text), style)


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)


def signature(tool: str, arguments: Any) -> str:
    return f"{tool}({', '.join(f'{name}={compact(value)}' for name, value in arguments.items())})"


def when(time: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Cells fold rather than being cut, since an id is of no use without its end."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(
            *(
                cell if isinstance(cell, Text) else safe("" if cell is None else cell, width=200)
                for cell in row
            )
        )
    return made


def print_lines(lines: Iterable[Text]) -> None:
    """Never wrapped, so that ids can be copied and lines searched."""
    out = console()
    for line in lines:
        line.rstrip()
        out.print(line, soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=to_jsonable_python))


def complain(error: BaseException) -> None:
    message = str(error)
    if isinstance(error, ValidationError):
        message = "; ".join(problem["msg"].removeprefix("Value error, ") for problem in error.errors())
    lines = [message, *getattr(error, "__notes__", ())]
    console(stderr=True).print(Text("Error: ", "bold red") + safe("\n".join(lines)), soft_wrap=True)
