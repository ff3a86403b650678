"""The flags that several commands take, and how a failure becomes an exit code."""

import functools
import re
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, NamedTuple, ParamSpec

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.output import complain, guard_terminal, printing_notices
from counterfoil.orchestrator.errors import BadRequest

P = ParamSpec("P")
DEFAULT_DB = "counterfoil.db"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Place(NamedTuple):
    """Where the log and its keys are: `--db`, `--keys`, and the `--app` whose own they replace."""

    db: str | None
    keys: Path | None = None
    app: str | None = None


def span(text: str) -> timedelta | None:
    found = re.fullmatch(r"([0-9]{1,8}) ?([smhdw])", text.strip())
    return timedelta(**{_UNITS[found[2]]: int(found[1])}) if found else None


def instant(text: str, now: datetime, sign: int = -1, wanted: str = "a time") -> datetime:
    """A time, in UTC unless it has an offset, or a span before `now`, or after it."""
    try:
        if (length := span(text)) is not None:
            return now + sign * length
        time = datetime.fromisoformat(text.strip())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text[:40]!a} is not {wanted}. Write 2030-01-31, 2030-01-31T09:30+08:00, "
            "or a span such as 8h or 90d."
        ) from None


def _ago(text: str) -> datetime:
    return instant(text, datetime.now(UTC))


RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or the start of it.")]
Db = Annotated[
    str | None,
    Option(
        "--db",
        envvar="COUNTERFOIL_DB",
        metavar="PATH|URL",
        help=f"The log: a SQLite file or a PostgreSQL URL. By default the app's, or else {DEFAULT_DB}.",
    ),
]
KeyFile = Annotated[
    Path | None,
    Option("--keys", envvar="COUNTERFOIL_KEYS", metavar="FILE", help="The key file, if not beside the log."),
]
APP = "Your Orchestrator, or a function that returns it."
App = Annotated[str | None, Option("--app", metavar="MODULE:NAME", help=APP)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Yes = Annotated[bool, Option("--yes", help="Don't ask.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Jwks = Annotated[
    Path | None, Option("--jwks", metavar="FILE", help="Trust these keys, from `keys jwks`, not the log's.")
]
Permissions = Annotated[
    list[str] | None, Option("--permission", metavar="NAME", help="One that this user holds. Repeatable.")
]
User = Annotated[str | None, Option("--user", metavar="USER", help="Only this user's, such as user:ann.")]
Tenant = Annotated[str | None, Option("--tenant", metavar="NAME", help="Only this tenant's.")]
Session = Annotated[str | None, Option(metavar="NAME", help="Only this session's.")]
Agent = Annotated[str | None, Option(metavar="NAME", help="Only with this agent.")]
Tool = Annotated[str | None, Option(metavar="NAME", help="Only with a call of this tool.")]
Status = Annotated[
    str | None, Option(metavar="NAME", help="queued, running, waiting, open, completed, failed or cancelled.")
]
Had = Annotated[str | None, Option(metavar="WHAT", help="denial, approval, or unknown (an outcome).")]
Since = Annotated[
    datetime | None,
    Option("--since", parser=_ago, metavar="TIME", help="From this ISO time (UTC), or 2h or 7d ago."),
]
Until = Annotated[datetime | None, Option("--until", parser=_ago, metavar="TIME", help="Before this time.")]
Model = Annotated[Path | None, Option(metavar="FILE", help="What if the relation model were this one.")]
Add = Annotated[list[str] | None, Option(metavar="TUPLE", help='What if with "user:ann viewer order:7".')]
Remove = Annotated[list[str] | None, Option(metavar="TUPLE", help="What if there were not this tuple.")]


def tuples(texts: list[str] | None) -> list[tuple[str, str, str]]:
    found = []
    for text in texts or ():
        if len(parts := text.split()) != 3:
            raise BadRequest(
                f'{text!r} is no tuple. Write its three parts in quotes: "user:ann viewer order:7".'
            )
        found.append((parts[0], parts[1], parts[2]))
    return found


def command(work: Callable[P, Coroutine[Any, Any, bool | None]]) -> Callable[P, None]:
    """Run an async command. It returns False for a finding, which exits 1. A refusal is a line, and 2."""

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        import asyncio

        guard_terminal()
        try:
            with printing_notices():
                fine = asyncio.run(work(*args, **kwargs))
        except BrokenPipeError:
            raise  # Typer ends quietly, as `| head` expects
        except _refusals() as error:
            complain(error)
            raise typer.Exit(2) from None
        if fine is False:
            raise typer.Exit(1)

    return run


def _refusals() -> tuple[type[Exception], ...]:
    from pydantic import ValidationError

    from counterfoil.agents import DefinitionError
    from counterfoil.credentials import CredentialsError
    from counterfoil.orchestrator import CounterfoilError
    from counterfoil.relations import RelationError
    from counterfoil.store import StoreError

    ours = CounterfoilError, CredentialsError, DefinitionError, RelationError, StoreError
    return *ours, OSError, ValidationError
