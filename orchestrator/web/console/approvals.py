"""The calls that wait for this person, and their answers."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json
from starlette.responses import Response

from counterfoil.orchestrator.errors import BadRequest, CounterfoilError
from counterfoil.orchestrator.operations.approval_request import ApprovalRequest
from counterfoil.orchestrator.web.console.carrying import carry_on, is_left_to_chat
from counterfoil.orchestrator.web.console.rendering import UNSAFE, as_json
from counterfoil.orchestrator.web.console.visit import PAGE_SIZE, Visit


async def inbox(visit: Visit) -> Response:
    if after := visit.query("after"):
        await visit.run_of_tenant(after.partition("/")[0])
    calls = await visit.app.approvals(by=visit.user, after=after, limit=PAGE_SIZE + 1)
    shown = calls[:PAGE_SIZE]
    more = visit.link(after=f"{shown[-1].run_id}/{shown[-1].id}") if calls[PAGE_SIZE:] else None
    return visit.page("approvals.html", calls=shown, more=more)


async def _request(visit: Visit) -> ApprovalRequest:
    ids = visit.request.path_params
    return await visit.app.approval(ids["run"], ids["call"], by=visit.user)


async def show(visit: Visit) -> Response:
    return _page(visit, await _request(visit), editing=bool(visit.query("edit")))


async def download(visit: Visit) -> Response:
    return await visit.download((await _request(visit)).files)


def _page(
    visit: Visit, asked: ApprovalRequest, *, editing: bool, error: CounterfoilError | None = None
) -> Response:
    """After a refusal, the form keeps what was typed."""
    typed = [_typed(visit.form, number, value) for number, value in enumerate(asked.call.arguments.values())]
    return visit.page(
        "approval.html",
        error.status if error else 200,
        asked=asked,
        is_left_to_chat=is_left_to_chat(asked.call.run_id),
        typed=typed if editing and asked.status == "waiting" else None,
        error=error and str(error),
    )


async def answer(visit: Visit) -> Response:
    app, asked, verdict = visit.app, await _request(visit), visit.form.get("answer")
    run_id, call_id = asked.call.run_id, asked.call.id
    reason = visit.form.get("reason", "").replace("\r\n", "\n").strip()
    try:
        if verdict == "reject":
            await app.reject(run_id, call_id, by=visit.user, reason=reason)
        elif verdict == "approve":
            await app.approve(run_id, call_id, by=visit.user, reason=reason)
        elif verdict == "edit":
            edited = _edited(asked.call.arguments, visit.form)
            await app.approve(run_id, call_id, by=visit.user, reason=reason, arguments=edited)
        else:
            raise BadRequest("The form gave no answer. Approve or reject.")
    except CounterfoilError as error:
        if error.status == 500:
            raise
        return _page(visit, await _request(visit), editing=verdict == "edit", error=error)
    goes_on = asked.gate or await carry_on(app, run_id)
    return visit.redirect(f"/approvals/{run_id}/{call_id}{'' if goes_on else '?stalled=1'}")


def _is_plain(value: Any) -> bool:
    """Whether a field can hold it as it is. Any other value is edited as JSON."""
    return isinstance(value, str) and not UNSAFE.search(value)


def _as_field(value: Any) -> str:
    return value if _is_plain(value) else as_json(value)


def _typed(form: Mapping[str, str], number: int, value: Any) -> str:
    return form.get(f"argument-{number}", _as_field(value)).replace("\r\n", "\n")


def _edited(arguments: Mapping[str, Any], form: Mapping[str, str]) -> dict[str, Any] | None:
    """Those that were changed, or None."""
    changes = {}
    for number, (name, value) in enumerate(arguments.items()):
        if (text := _typed(form, number, value)) != _as_field(value):
            try:
                changes[name] = text if _is_plain(value) else from_json(text, allow_inf_nan=False)
            except ValueError:
                raise BadRequest(f'Write {name} as JSON: 12.5, true, "text" or ["a", "list"].') from None
    return changes or None
