"""The options that pick runs and calls, and those that suppose a change."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _time(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        time = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!a} is no time. Write 2030-01-31, 2030-01-31T09:30+08:00, or 90m, 2h or 7d for a time ago."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


User = Annotated[str | None, typer.Option("--user", metavar="ID", help="Only this user's, such as user:ann.")]
Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Only this tenant's.")]
Session = Annotated[str | None, typer.Option("--session", metavar="NAME", help="Only this session's.")]
Agent = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Only with this agent.")]
Tool = Annotated[str | None, typer.Option("--tool", metavar="NAME", help="Only with a call of this tool.")]
Since = Annotated[
    datetime | None,
    typer.Option(
        "--since", parser=_time, metavar="TIME", help="From this ISO time (UTC by default), or 2h or 7d ago."
    ),
]
Until = Annotated[
    datetime | None, typer.Option("--until", parser=_time, metavar="TIME", help="Before this time.")
]
Limit = Annotated[int, typer.Option("--limit", min=1, metavar="N", help="The most to list.")]
Source = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, the start of it, or an exported file.")
]
Model = Annotated[
    Path | None, typer.Option("--model", metavar="FILE", help="What if the relation model were this one.")
]
Add = Annotated[
    list[str] | None,
    typer.Option("--add", metavar="TUPLE", help='What if there were this tuple: "user:ann viewer order:7".'),
]
Remove = Annotated[
    list[str] | None, typer.Option("--remove", metavar="TUPLE", help="What if there were not this tuple.")
]
