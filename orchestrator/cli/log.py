"""`counterfoil verify`, `checkpoint`, `erase` and `copy`."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import (
    App,
    Db,
    Json,
    Jwks,
    KeyFile,
    Place,
    Tenant,
    User,
    Yes,
    command,
    instant,
    span,
)
from counterfoil.orchestrator.cli.output import confirm, print_json, print_rows, progress, say, when
from counterfoil.orchestrator.cli.sources import application, log_of, run_or_file, without_agents
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.operations.words import count

if TYPE_CHECKING:
    from counterfoil.credentials import Keys
    from counterfoil.orchestrator.operations.erase import Erasure
    from counterfoil.orchestrator.operations.verify import Report

commands = typer.Typer()

Source = Annotated[str | None, Argument(metavar="[RUN]", help="Only this run, or an exported file.")]
Kept = Annotated[str | None, Option(metavar="TEXT|FILE", help="What `checkpoint` printed, once or often.")]
Age = Annotated[str | None, Option(metavar="TIME", help="With no event for this long (90d), or since then.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only list them. Needs no key.")]

SHOWN_BEFORE_ERASING = 20
LEFT = """\
This leaves:
  - tuples and loans, with all their history
  - catalogues: the agents' instructions and the tools' schemas
  - whatever other users' runs hold, such as an approver's id and reason
  - each erased run's id, time of creation, length and hash, and a hash of each session's name
  - backups, copies, exports, and whatever tools and model providers were sent"""
LEFT_IN_POSTGRES = "  - old bytes in PostgreSQL's data files (until VACUUM FULL), its WAL and its replicas"


@commands.command()
@command
async def verify(
    run: Source = None, jwks: Jwks = None, checkpoint: Kept = None, db: Db = None, json: Json = False
) -> bool:
    """Check that the log is as it was written. Takes public keys alone, and exits 1 if it is not."""
    from counterfoil.orchestrator.operations.keys import read_key_set

    keys: Keys | Literal["log"] = read_key_set(jwks) if jwks else "log"
    app = application(Place(db))
    if run is None:
        async with app:
            _print_log_report(report := await app.verify(checkpoint=checkpoint, keys=keys), json=json)
        return report.ok
    async with run_or_file(app, run) as source:
        report = await app.verify(source, checkpoint=checkpoint, keys=keys)
    if isinstance(source, str):
        _print_log_report(report, json=json)
    else:
        _print_file_report(report, json=json)
    return report.ok


def _print_log_report(report: Report, *, json: bool) -> None:
    problems = len(report.findings) + report.more
    if json:
        verdict = {"ok": report.ok, "keys": report.keys, "checkpoint": report.checkpoint}
        counts = {"streams": report.streams, "events": report.events, "problems": problems}
        print_json({**verdict, **counts, "findings": [finding._asdict() for finding in report.findings]})
        return
    for stream, seq, problem in report.findings:
        say(f"{stream}, event {seq}: {problem}.", "red")
    if report.more:
        say(f"… and {report.more:,} more.", "red")
    runs = count(report.streams["run"], "run")
    if erased := report.streams["erased"]:
        runs += f", {erased:,} more erased"
    checked = f"{count(report.events, 'event')} in {count(report.streams.total(), 'stream')} ({runs})"
    if problems:
        say(f"Not verified: {count(problems, 'problem')} among {checked}.", "bold red")
        return
    say(f"Verified {checked}.", "bold green")
    if report.checkpoint:
        say(f"Nothing that checkpoint {report.checkpoint} saw is gone, but for sealed erasures.")
    _warn_of_own_keys(report)
    if not report.checkpoint:
        say("Without --checkpoint, a deleted run or a rollback can go unseen.", "yellow")


def _print_file_report(report: Report, *, json: bool) -> None:
    origin, verdict = report.origin, {"ok": report.ok, "keys": report.keys}
    if origin and json:
        print_json({**verdict, **origin._asdict(), "events": report.events})
    elif origin:
        events = count(report.events, "event")
        say(f"Verified {events} of run {origin.run}, signed by key {origin.key}.", "bold green")
        _warn_of_own_keys(report)
    elif json:
        print_json({**verdict, "problem": report.findings[0].problem})
    else:
        say(f"Not verified: {report.findings[0].problem}", "bold red")


def _warn_of_own_keys(report: Report) -> None:
    if report.keys != "outside":
        source = f"The keys came from the {report.keys} itself"
        say(f"{source}, which proves less: whoever can edit it could have", "yellow")
        say("added a key and sealed it all again. Give --jwks with public keys kept elsewhere.", "yellow")


@commands.command()
@command
async def checkpoint(db: Db = None, keys: KeyFile = None, app: App = None) -> None:
    """Print a signed line to keep elsewhere. With it, `verify` finds what was deleted or rolled back."""
    async with without_agents(Place(db, keys, app), write=True) as opened:
        print(await opened.checkpoint())


@commands.command()
@command
async def erase(
    user: User = None,
    tenant: Tenant = None,
    older_than: Age = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> bool:
    """Erase finished sessions and runs. A session goes whole. Exits 1 if some had to stay."""
    if user is None and tenant is None and older_than is None:
        raise BadRequest("Say what to erase: --user, --tenant or --older-than. Several must all hold.")
    age = None if older_than is None else _age(older_than)
    async with without_agents(Place(db, keys, app), write=not dry_run) as opened:
        store = log_of(opened).store

        def ask(planned: Erasure) -> bool:
            _print_groups(planned, SHOWN_BEFORE_ERASING)
            idle = f", with no event since {when(planned.idle_since)}" if planned.idle_since else ""
            confirm(f"Erase {_total(planned)} from {store.location}{idle}? This can't be undone.", yes=yes)
            return True

        erasure = await opened.erase(user=user, tenant=tenant, older_than=age, dry_run=dry_run, confirm=ask)
    if dry_run:
        _print_groups(erasure, None)
    say(f"{'Would erase' if dry_run else 'Erased'} {_total(erasure)}.")
    for run, why in erasure.kept:
        say(f"Kept {run}, because {why.rstrip('.')}.", "yellow")
    print(LEFT if store.path else f"{LEFT}\n{LEFT_IN_POSTGRES}")
    return not erasure.kept


def _age(text: str) -> timedelta | datetime:
    if (length := span(text)) is None:
        return instant(text, datetime.now(UTC))
    if text.strip().endswith("m"):
        raise BadRequest("Here m could be taken for months or minutes. Write days or hours, such as 180d.")
    return length


def _total(erasure: Erasure) -> str:
    runs = count(len(erasure.runs), "run")
    sessions = sum(group.session is not None for group in erasure.groups)
    return f"{runs} and {count(sessions, 'session')}" if sessions else runs


def _print_groups(erasure: Erasure, most: int | None) -> None:
    if groups := erasure.groups[:most]:
        rows = ((g.runs[-1], len(g.runs), g.user or "", g.tenant, g.session or "") for g in groups)
        print_rows(["LAST RUN", "RUNS", "USER", "TENANT", "SESSION"], rows)
    if more := len(erasure.groups) - len(groups):
        say(f"… and {more:,} more, which --dry-run lists.")


@commands.command(context_settings={"allow_extra_args": True})
@command
async def copy(
    context: typer.Context,
    source: Annotated[str, Argument(metavar="SOURCE", help="A SQLite file or a PostgreSQL URL.")],
    target: Annotated[str, Argument(metavar="TARGET", help="A new or empty store, of either kind.")],
) -> None:
    """Copy a store as it is now, with every hash and seal intact. The source is only read."""
    from counterfoil import store as db

    if context.args:  # the parser's own complaint would repeat them, password and all
        raise typer.BadParameter("give one source and one target. Quote a URL or a path that holds spaces.")
    origin, destination = db.Store(source, read_only=True), db.Store(target)
    if destination.location == ":memory:":
        raise BadRequest("A copy in memory would be gone at once. Give a file or a PostgreSQL URL.")
    async with origin, destination:
        with progress() as bar:
            task = bar.add_task("Copying", total=None)
            await db.copy(
                origin, destination, lambda done, total: bar.update(task, completed=done, total=total)
            )
    copied = count(int(bar.tasks[0].completed), "event")
    say(f"Copied {copied} from {origin.location} to {destination.location}.")
    where = f"put the key file at {destination.path}.keys, or " if destination.path else ""
    say(f"The signing key was not copied. To write to the copy, {where}name it with keys= or --keys.")
    say("Check the copy with `counterfoil verify`. From now on, write to only one of the two.")
