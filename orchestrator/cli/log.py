"""Looking after the log as a whole: verifying it, taking checkpoints, erasing and copying."""

from pathlib import Path

from counterfoil import store as db
from counterfoil.credentials import Keys
from counterfoil.orchestrator.cli.options import Place, instant, span
from counterfoil.orchestrator.cli.output import confirm, print_json, print_rows, progress, say, when
from counterfoil.orchestrator.cli.sources import checking_keys, find_run, open_log, public_keys
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.operations import erase as erasing
from counterfoil.orchestrator.operations import verify as verifying
from counterfoil.orchestrator.operations.checkpoint import PREFIX, Checkpoint, take
from counterfoil.orchestrator.operations.export import DamagedExport, is_file, read_export
from counterfoil.orchestrator.operations.words import count

SHOWN = 20
LEFT = """\
This leaves:
  - tuples and loans, with all their history
  - catalogues: the agents' instructions and the tools' schemas
  - whatever other users' runs hold, such as an approver's id and reason
  - each erased run's id, time of creation, length and hash, and a hash of each session's name
  - backups, copies, exports, and whatever tools and model providers were sent"""
POSTGRES = "  - old bytes in PostgreSQL's data files (until VACUUM FULL), its WAL and its replicas"


async def verify(place: Place, run: str | None, jwks: Path | None, given: str | None, *, json: bool) -> bool:
    keys = None if jwks is None else public_keys(jwks)
    if run is not None and is_file(run):
        if given is not None:
            raise BadRequest("A checkpoint covers a database, not an exported file.")
        return _verify_file(run, keys, json=json)
    kept = [] if given is None else _checkpoints(given)
    async with open_log(place) as log:
        run_id = None if run is None else await find_run(log, run)
        found = await verifying.verify(log.store, keys, run_id=run_id, checkpoints=kept)
    problems, newest = len(found.findings) + found.more, max((line.number for line in kept), default=None)
    if json:
        verdict = {"ok": not problems, "keys": "outside" if keys else "log", "checkpoint": newest}
        counts = {"streams": found.streams, "events": found.events, "problems": problems}
        print_json({**verdict, **counts, "findings": [finding._asdict() for finding in found.findings]})
        return not problems
    for stream, seq, problem in found.findings:
        say(f"{stream}, event {seq}: {problem}.", "red")
    if found.more:
        say(f"… and {found.more:,} more.", "red")
    runs = count(found.streams["run"], "run")
    if erased := found.streams["erased"]:
        runs += f", {erased:,} more erased"
    checked = f"{count(found.events, 'event')} in {count(found.streams.total(), 'stream')} ({runs})"
    if problems:
        say(f"Not verified: {count(problems, 'problem')} among {checked}.", "bold red")
        return False
    say(f"Verified {checked}.", "bold green")
    if newest:
        say(f"Nothing that checkpoint {newest} saw is gone, but for sealed erasures.")
    if not keys:
        _own_keys("log")
    if not newest:
        say("Without --checkpoint, a deleted run or a rollback can go unseen.", "yellow")
    return True


def _verify_file(path: str, keys: Keys | None, *, json: bool) -> bool:
    basis = "outside" if keys else "file"
    try:
        found = read_export(path, keys)
    except DamagedExport as error:
        if json:
            print_json({"ok": False, "keys": basis, "problem": str(error)})
        else:
            say(f"Not verified: {error}", "bold red")
        return False
    run, head = found.recording.run_id, found.head
    if json:
        origin = {"key": found.key, "store": found.store, "run": run}
        print_json({"ok": True, "keys": basis, **origin, "events": head.seq, "hash": head.hash.hex()})
    else:
        say(f"Verified {count(head.seq, 'event')} of run {run}, signed by key {found.key}.", "bold green")
        if not keys:
            _own_keys("file")
    return True


def _own_keys(source: str) -> None:
    say(
        f"The keys came from the {source} itself, which proves less: whoever can edit it could have", "yellow"
    )
    say("added a key and sealed it all again. Give --jwks with public keys kept elsewhere.", "yellow")


def _checkpoints(given: str) -> list[Checkpoint]:
    """One line, or a file of any number of them."""
    if given.strip().startswith(PREFIX):
        return [Checkpoint.parse(given)]
    try:
        lines = Path(given).read_text("utf-8-sig").split()
    except OSError as error:
        raise BadRequest(f"--checkpoint is neither a checkpoint nor a file ({error.strerror}).") from None
    except UnicodeError:
        raise BadRequest(f"{given} is not UTF-8 text. Save it as that.") from None
    if not lines:
        raise BadRequest(f"{given} is empty. It should hold what `counterfoil checkpoint` printed.")
    return [Checkpoint.parse(line) for line in lines]


async def checkpoint(place: Place) -> None:
    async with open_log(place, write=True) as log:
        print(await take(log))


async def erase(
    place: Place, user: str | None, tenant: str | None, older_than: str | None, *, dry_run: bool, yes: bool
) -> bool:
    """Gives whether all that was selected could go."""
    if user is None and tenant is None and older_than is None:
        raise BadRequest("Say what to erase: --user, --tenant or --older-than. Several must all hold.")
    if older_than and span(older_than) is not None and older_than.strip().endswith("m"):
        raise BadRequest("Here m could be taken for months or minutes. Write days or hours, such as 180d.")
    async with open_log(place, write=not dry_run) as log:
        before = None if older_than is None else instant(older_than, moment(log.now()))
        if dry_run:
            log = Log(log.store, await checking_keys(log), log.now)
        else:
            await log.streams.signer(log.now())
        found = await erasing.plan(log, user=user, tenant=tenant, before=before)
        _list(found, None if dry_run else SHOWN)
        if dry_run:
            say(f"Would erase {_sum(found)}.")
        else:
            if found.groups:
                age = f", with no event since {when(before)}" if before else ""
                confirm(f"Erase {_sum(found)} from {log.store.location}{age}? This can't be undone.", yes=yes)
            found = await erasing.erase(log, found)
            say(f"Erased {_sum(found)}.")
        for run, why in found.kept:
            say(f"Kept {run}, because {why.rstrip('.')}.", "yellow")
        if not dry_run:
            try:
                await log.store.scrub()  # even after erasing nothing, to finish what was interrupted
            except db.StoreError as error:
                error.add_note("The runs are erased, but their bytes may remain. Run this command again.")
                raise
        print(LEFT if log.store.path else f"{LEFT}\n{POSTGRES}")
    return not found.kept


def _sum(found: erasing.Plan) -> str:
    runs = count(sum(len(group.runs) for group in found.groups), "run")
    sessions = sum(group.session is not None for group in found.groups)
    return f"{runs} and {count(sessions, 'session')}" if sessions else runs


def _list(found: erasing.Plan, most: int | None) -> None:
    if groups := found.groups[:most]:
        rows = ((g.runs[-1], len(g.runs), g.user or "", g.tenant, g.session or "") for g in groups)
        print_rows(["LAST RUN", "RUNS", "USER", "TENANT", "SESSION"], rows)
    if more := len(found.groups) - len(groups):
        say(f"… and {more:,} more, which --dry-run lists.")


async def copy(source: str, target: str) -> None:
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
