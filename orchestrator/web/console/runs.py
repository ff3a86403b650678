"""Finding runs and calls, and one run in the viewer."""

from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from counterfoil.agents import File
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.viewer.page import data_in
from counterfoil.orchestrator.web.console.carrying import carry_on
from counterfoil.orchestrator.web.console.visit import AUDIT, OPERATE, PAGE_SIZE, Visit


def _filters(visit: Visit, *names: str) -> dict[str, Any]:
    """The tenant is never the query's to choose. Nor is the user, for one who doesn't audit."""
    user = visit.query("user")
    if user not in (None, visit.user.id):
        visit.require(AUDIT, "Seeing what others did")
    filters: dict[str, Any] = {name: visit.query(name) for name in ("session", "agent", "tool", *names)}
    filters |= {"since": _time(visit, "since"), "until": _time(visit, "until")}
    return filters | {"tenant": visit.user.tenant, "user": user if visit.audits else visit.user.id}


def _time(visit: Visit, name: str) -> datetime | None:
    if (text := visit.query(name)) is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise BadRequest(f"{name} takes a time in UTC, such as 2030-01-31T09:30.") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


async def find_runs(visit: Visit) -> Response:
    filters = _filters(visit, "status", "had", "client")
    if before := visit.query("before"):
        await visit.run_of_tenant(before)
    runs = await visit.app.runs(**filters, before=before, limit=PAGE_SIZE + 1)
    more = visit.link(before=runs[PAGE_SIZE - 1].id) if runs[PAGE_SIZE:] else None
    return visit.page("runs.html", runs=runs[:PAGE_SIZE], more=more)


async def find_calls(visit: Visit) -> Response:
    filters = _filters(visit, "object", "reason")
    before, verdict = visit.query("before"), visit.query("verdict")
    if verdict not in (None, "allowed", "denied"):
        raise BadRequest("verdict is allowed or denied.")
    allowed = None if verdict is None else verdict == "allowed"
    calls = await visit.app.calls(**filters, allowed=allowed, before=before, limit=PAGE_SIZE + 1)
    more = visit.link(before=calls[PAGE_SIZE - 1].cursor) if calls[PAGE_SIZE:] else None
    return visit.page("calls.html", calls=calls[:PAGE_SIZE], more=more)


async def _run(visit: Visit, permission: str, action: str) -> Run:
    run = await visit.run_of_tenant(visit.request.path_params["run"])
    if not visit.owns(run):
        visit.require(permission, f"{action} another user's run")
    return run


async def _viewer_data(visit: Visit, run: Run) -> str:
    """Proofs name other people's tuples, and instructions are the host's, so they are for auditors."""
    return data_in(await visit.app.view(run.id, internals=visit.audits))


def _files(visit: Visit, run: Run) -> list[File]:
    results = [file for call in run.calls for file in call.files] if visit.audits else []
    return [*run.files, *results]


async def show(visit: Visit) -> Response:
    run = await _run(visit, AUDIT, "Seeing")
    may_stop = visit.owns(run) or OPERATE in visit.held
    data = await _viewer_data(visit, run)
    return visit.page("run.html", run=run, data=data, files=_files(visit, run), may_stop=may_stop)


async def data(visit: Visit) -> Response:
    """For a page that has `events` events. It gets nothing until there are more."""
    run = await _run(visit, AUDIT, "Seeing")
    if visit.query("events") == str(len(run.events)):
        return Response(status_code=204)
    return Response(await _viewer_data(visit, run), media_type="application/json")


async def download(visit: Visit) -> Response:
    return await visit.download(_files(visit, await _run(visit, AUDIT, "Seeing")))


async def cancel(visit: Visit) -> Response:
    run = await _run(visit, OPERATE, "Stopping")
    await visit.app.cancel(run.id, by=visit.user, reason=visit.form.get("reason", ""))
    return _back_to(visit, run)


async def revoke(visit: Visit) -> Response:
    run = await _run(visit, OPERATE, "Stopping")
    if not (grant := visit.form.get("grant")):
        raise BadRequest("Choose the agent whose grant is to be revoked.")
    await visit.app.revoke(run.id, grant, by=visit.user, reason=visit.form.get("reason", ""))
    if run.status == "waiting":  # it has no driver, and the agents above the revoked one can go on
        await carry_on(visit.app, run.id)
    return _back_to(visit, run)


def _back_to(visit: Visit, run: Run) -> Response:
    return visit.redirect(f"/runs/{run.id}" if visit.audits or visit.owns(run) else "/runs")
