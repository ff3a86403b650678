"""`counterfoil relations`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from counterfoil.orchestrator.cli.options import App, Db, Json, KeyFile, Place, command, instant
from counterfoil.orchestrator.cli.output import complain, print_json, print_lines, progress, safe, say
from counterfoil.orchestrator.cli.sources import application, open_log
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.operations.words import compact, count

if TYPE_CHECKING:
    from counterfoil.relations.changes import Change
    from counterfoil.relations.planning import Planner
    from counterfoil.relations.snapshot import Snapshot

commands = typer.Typer()
group = typer.Typer(help="Load, ask and test a tenant's relation graph.", no_args_is_help=True)
commands.add_typer(group, name="relations")

Tenant = Annotated[str, Option(metavar="NAME", help="Whose graph.")]
Subject = Annotated[str, Argument(metavar="USER")]
Lender = Annotated[str, Argument(metavar="LENDER")]
Borrower = Annotated[str, Argument(metavar="BORROWER")]
Relation = Annotated[str, Argument(metavar="RELATION")]
Object = Annotated[str, Argument(metavar="OBJECT")]
At = Annotated[str | None, Option(metavar="REVISION|TIME", help="Answer as the graph did then.")]
Params = Annotated[str, Option(metavar="JSON", help="Values for the model's conditions.")]
EncodeIds = Annotated[bool, Option("--encode-ids", help="Encode the ids in the files, as encode_id does.")]
External = Annotated[
    bool, Option("--allow-external-files", help="Let a store file name files outside its folder.")
]


@group.command()
@command
async def load(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="A model, store files, or tuple files.")],
    encode_ids: EncodeIds = False,
    allow_external_files: External = False,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Write all of the files as one revision, or nothing. Tuples that are there already stay."""
    from counterfoil.relations import Graph
    from counterfoil.relations.files import load_files

    with progress() as bar:
        model, tuples = load_files(
            bar.track(files, description="Reading files"),
            encode_ids=encode_ids,
            allow_external_files=allow_external_files,
        )
        if model is None and not tuples:
            raise BadRequest(f"There is neither a model nor a tuple in {', '.join(map(str, files))}.")

        def plan(graph: Planner, now: datetime | None) -> Change:
            return graph.plan(model=model, write=bar.track(tuples, description="Checking tuples"), now=now)

        # With a model of their own the files are judged first, so that a refusal makes no database.
        ready = model and plan(Graph(), None)
        bar.add_task("Writing", total=None)
        change, revision = await _change(
            Place(db, keys, app),
            tenant,
            (lambda _, now: ready.model_copy(update={"at": now})) if ready else plan,
            brings_model=model is not None,
        )
    what = f"{'a model and ' if model else ''}{count(len(change.write), 'tuple')}"
    say(f"Loaded {what} into tenant {tenant}, as revision {revision}.")


@group.command()
@command
async def write(
    user: Subject,
    relation: Relation,
    object: Object,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Write one tuple."""

    def plan(graph: Planner, now: datetime) -> Change:
        return graph.plan(write=[(user, relation, object)], now=now)

    _, revision = await _change(Place(db, keys, app), tenant, plan)
    say(f"Wrote {user} {relation} {object}. Revision {revision}.")


@group.command()
@command
async def delete(
    user: Subject,
    relation: Relation,
    object: Object,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Delete one tuple. It has to be there, since a misspelt name would leave the access in place."""
    from counterfoil.relations.tuples import kind_of

    def plan(graph: Planner, now: datetime) -> Change:
        change = graph.plan(delete=[(user, relation, object)], now=now)
        if graph.at().reader.find(user, kind_of(user), relation, object) is None:
            raise NotFound(
                f"Tenant {tenant} has no tuple {user} {relation} {object}, so nothing was deleted. "
                "`counterfoil relations check` shows the tuples that give a user a relation."
            )
        return change

    _, revision = await _change(Place(db, keys, app), tenant, plan)
    say(f"Deleted {user} {relation} {object}. Revision {revision}.")


@group.command()
@command
async def check(
    user: Subject,
    relation: Relation,
    object: Object,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> bool:
    """Say whether a user has a relation on an object, and why. Exits 1 if not."""
    values = _params(params)
    graph, now = await _graph(Place(db, keys), tenant, at)
    decision = graph.check(user, relation, object, params=values, now=now)
    if json:
        proof = decision.proof
        print_json(
            {
                "allowed": decision.allowed,
                "revision": decision.revision,
                "at": now,
                "tuples": [item[:3] for item in proof.tuples],
                "loans": proof.loans,
                "explanation": decision.explain(),
            }
        )
    else:
        print_lines(map(safe, decision.explain().split("\n")))
    return decision.allowed


@group.command("list")
@command
async def list_(
    user: Annotated[str, Argument(metavar="USER|TYPE")],
    relation: Relation,
    object: Annotated[str, Argument(metavar="TYPE|OBJECT")],
    limit: Annotated[int | None, Option(min=1, metavar="N", help="The most to list.")] = None,
    at: At = None,
    params: Params = "{}",
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    json: Json = False,
) -> None:
    """List a user's objects, or an object's users. Write `user:ann viewer order` or `user viewer order:7`."""
    values = _params(params)
    graph, now = await _graph(Place(db, keys), tenant, at)
    if (":" in user) == (":" in object):
        raise BadRequest(
            "Give a type at one end: `user:ann viewer order` lists objects, `user viewer order:7` users."
        )
    if ":" in user:
        names = graph.list_objects(user, relation, object, params=values, now=now, limit=limit)
    else:
        names = graph.list_users(object, relation, user, params=values, now=now, limit=limit)
    if json:
        found = {"names": names, "excluded": names.excluded, "truncated": names.truncated}
        print_json({**found, "revision": graph.revision, "at": now})
        return
    print_lines(map(safe, [*names, *(f"but not {name}" for name in names.excluded)]))
    if names.truncated:
        say(f"There are more than these {limit}.", "yellow", stderr=True)


@group.command()
@command
async def lend(
    lender: Lender,
    borrower: Borrower,
    relation: Relation,
    object: Object,
    expires: Annotated[str, Option(metavar="TIME", help="After how long (8h, 14d), or when.")],
    depth: Annotated[int, Option(metavar="N", help="Over how many hops it may be passed on.")] = 0,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """Lend a relation that the lender has. It counts only while the lender still has it."""

    def plan(graph: Planner, now: datetime) -> Change:
        until = instant(expires, now, +1)
        return graph.plan_lend(lender, borrower, relation, object, expires=until, depth=depth, now=now)

    change, revision = await _change(Place(db, keys, app), tenant, plan)
    say(f"{change.lend[0]}. Revision {revision}.")


@group.command()
@command
async def withdraw(
    lender: Lender,
    borrower: Borrower,
    relation: Relation,
    object: Object,
    tenant: Tenant = "default",
    db: Db = None,
    keys: KeyFile = None,
    app: App = None,
) -> None:
    """End a loan, and those that were passed on from it."""

    def plan(graph: Planner, now: datetime) -> Change:
        return graph.plan_withdraw(lender, borrower, relation, object, now=now)

    change, revision = await _change(Place(db, keys, app), tenant, plan)
    for lender, borrower, relation, object in change.withdraw:
        say(f"{borrower} no longer has {relation} on {object} from {lender}.")
    say(f"Withdrew {count(len(change.withdraw), 'loan')}. Revision {revision}.")


@group.command()
@command
async def test(
    files: Annotated[list[Path], Argument(metavar="FILE.fga.yaml...", help="OpenFGA's store files.")],
    encode_ids: EncodeIds = False,
    allow_external_files: External = False,
    json: Json = False,
) -> bool:
    """Run the tests in store files, with no database. Exits 1 if an assertion fails."""
    from counterfoil.relations import RelationError
    from counterfoil.relations.store_tests import run_tests

    results: list[dict[str, Any]] = []
    for path in files:
        try:
            outcomes = run_tests(path, encode_ids=encode_ids, allow_external_files=allow_external_files)
        except (RelationError, OSError) as error:  # one that can't be read doesn't stop the others
            complain(error)
            results.append({"file": str(path), "passed": 0, "failures": [], "error": str(error)})
            continue
        failures = [outcome for outcome in outcomes if not outcome.passed]
        passed = len(outcomes) - len(failures)
        results.append(
            {"file": str(path), "passed": passed, "failures": [*map(asdict, failures)], "error": None}
        )
        if json:
            continue
        say(f"{path}: {passed} of {len(outcomes)} passed", "red" if failures else "")
        for failure in failures:
            got = "an error" if failure.actual is None else compact(failure.actual)
            say(f"  line {failure.line}, {failure.test}: {failure.question}")
            say(f"    expected {compact(failure.expected)}, got {got}")
            print_lines(safe(f"    {line}") for line in failure.detail.splitlines())
    failed, unread = sum(len(r["failures"]) for r in results), sum(bool(r["error"]) for r in results)
    if json:
        print_json(results)
    else:
        skipped = f"; {count(unread, 'file')} could not be run" if unread else ""
        say(f"{sum(r['passed'] for r in results):,} passed, {failed:,} failed{skipped}.", "bold")
    if unread:
        raise typer.Exit(2)
    return not failed


async def _change(
    place: Place, tenant: str, plan: Callable[[Planner, datetime], Change], *, brings_model: bool = False
) -> tuple[Change, int]:
    """Only a model, the files' or the application's, can be the first thing in a database."""
    from counterfoil.credentials.principal import checked_tenant
    from counterfoil.orchestrator.app import setup_of
    from counterfoil.orchestrator.operations.relations import change_graph
    from counterfoil.relations.sources import read_model

    tenant, create = checked_tenant(tenant), brings_model or bool(place.app)
    setup = setup_of(application(place, write=True, create=create))
    configured = None if setup.relation_model is None else read_model(setup.relation_model)
    log = setup.log(create=create)
    async with log.store:
        return await change_graph(log, tenant, plan, configured=configured, brings_model=brings_model)


async def _graph(place: Place, tenant: str, at: str | None) -> tuple[Snapshot, datetime]:
    from counterfoil.orchestrator.operations.relations import graph_at

    moment: int | datetime | None = None
    if at is not None and at.isdecimal() and len(at) < 19:
        moment = int(at)
    elif at is not None:
        moment = instant(at, datetime.now(UTC), wanted="a revision or a time")
    async with open_log(place) as log:
        return await graph_at(log, tenant, moment)


def _params(text: str) -> dict[str, Any]:
    try:
        values = loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise BadRequest("""--params takes a JSON object, such as '{"amount": 50}'.""")
    return values
