"""`counterfoil erase`."""

from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.orchestrator.cli.options import App, Db, KeyFile, command

if TYPE_CHECKING:
    from counterfoil.orchestrator.audit.erase import Plan

commands = typer.Typer()
SHOWN = 20
LEFT = """\
This leaves:
  - tuples and loans, with all their history
  - catalogues: the agents' instructions and the tools' schemas
  - whatever other users' runs hold, such as an approver's id and reason
  - each erased run's id, time of creation, length and hash, and a hash of each session's name
  - backups, copies, exports, and whatever tools and model providers were sent"""
POSTGRES = "  - old bytes in PostgreSQL's data files (until VACUUM FULL), its WAL and its replicas"


@commands.command()
@command
async def erase(
    user: Annotated[str | None, typer.Option(metavar="ID", help="This user's, in every tenant.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="This tenant's.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE|TIME", help="With no event for this long (90d), or since then.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them. Needs no key.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask.")] = False,
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Erase finished sessions, whole, and finished runs that have none. Exits 1 if some had to stay."""
    from counterfoil.orchestrator.audit.erase import erase, plan
    from counterfoil.orchestrator.cli.inputs import instant, span
    from counterfoil.orchestrator.cli.operating import confirm, keyed_log, keyless_log, say
    from counterfoil.orchestrator.errors import BadRequest
    from counterfoil.store import StoreError

    if user is None and tenant is None and older_than is None:
        raise BadRequest("Say what to erase: --user, --tenant or --older-than. Several must all hold.")
    async with keyless_log(app, db) if dry_run else keyed_log(app, db, keys) as log:
        before = None
        if older_than is not None and (age := span(older_than)) is not None:
            before = log.now() - age.total_seconds()
        elif older_than is not None:
            before = instant(older_than, "--older-than", "an age such as 90d or 12h").timestamp()
        if not dry_run:
            await log.streams.signer(log.now())
        found = await plan(log, user=user, tenant=tenant, before=before)
        _list(found, None if dry_run else SHOWN)
        if dry_run:
            say(f"Would erase {_sum(found)}.")
        else:
            if found.groups:
                confirm(f"Erase {_sum(found)} from {log.store.location}? This can't be undone.", yes=yes)
            found = await erase(log, found)
            say(f"Erased {_sum(found)}.")
        for run, why in found.kept:
            say(f"Kept {run}, because {why.rstrip('.')}.", "yellow")
        if not dry_run:
            try:
                await log.store.scrub()  # even after erasing nothing, to finish what was interrupted
            except StoreError as error:
                error.add_note("The runs are erased, but their bytes may remain. Run this command again.")
                raise
        say(LEFT if log.store.path else f"{LEFT}\n{POSTGRES}")
    if found.kept:
        raise typer.Exit(1)


def _sum(found: "Plan") -> str:
    from counterfoil.orchestrator.cli.operating import count

    runs = count(sum(len(group.runs) for group in found.groups), "run")
    sessions = sum(group.session is not None for group in found.groups)
    return f"{runs} and {count(sessions, 'session')}" if sessions else runs


def _list(found: "Plan", most: int | None) -> None:
    from counterfoil.orchestrator.cli.operating import say
    from counterfoil.orchestrator.cli.output import console, table

    groups = found.groups[:most]
    if groups:
        rows = (
            (group.runs[-1], len(group.runs), group.user, group.tenant, group.session) for group in groups
        )
        console().print(table(["Last run", "Runs", "User", "Tenant", "Session"], rows))
    if more := len(found.groups) - len(groups):
        say(f"… and {more:,} more, which --dry-run lists.")
