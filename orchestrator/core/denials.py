"""How a refused or interrupted call is put to the model and to the log."""

from typing import Any

from counterfoil.agents.specs import ToolSpec
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.core.related import named
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.trace import Refusal

UNKNOWN = "Outcome unknown: the call was interrupted and may have taken effect. Do not repeat it unchecked."
_MODEL_FAULTS = {"invalid_arguments", "limit", "truncated"}


def deny(state: State, call: CallState, refusal: Refusal, facts: Facts) -> ev.CallDenied:
    code, message = _told_to_model(call, refusal, facts)
    return ev.CallDenied(
        call=call.id,
        reason=refusal.reason,
        code=code,
        message=message,
        detail=refusal.detail,
        objects=_objects_of_denied(state, call, refusal, facts),
    )


def _told_to_model(call: CallState, refusal: Refusal, facts: Facts) -> tuple[int, str]:
    if refusal.hidden:
        return 400, f"This {refusal.hidden} is not supported."
    if refusal.reason in _MODEL_FAULTS:
        return 400, refusal.hint
    if refusal.reason == "question_expired":
        return 408, refusal.hint
    if call.attempts and not facts.previous.tools[call.tool].read_only:
        return 504, UNKNOWN  # the retry is denied, but the first attempt may have had its effect
    return 403, f"Not allowed: {refusal.hint}." if refusal.hint else "Not allowed."


def _objects_of_denied(state: State, call: CallState, refusal: Refusal, facts: Facts) -> tuple[str, ...]:
    if not state.rules.names_unread_objects:
        return () if refusal.hidden or call.arguments is None else objects_of(call, facts)
    too_large = len(call.raw) > facts.catalogue.limits.max_argument_bytes
    if call.arguments is None and (
        too_large or len(call.agent.awaited) > facts.catalogue.limits.max_calls_per_turn
    ):
        return ()
    return objects_of(call, facts)


def objects_of(call: CallState, facts: Facts) -> tuple[str, ...]:
    """What a call's arguments name, so that an auditor can search by object."""
    tool = facts.catalogue.tools.get(call.tool)
    if not tool or not tool.requires:
        return ()
    arguments = {**_defaults(tool), **call.sent} if call.arguments is None else call.arguments
    found = named(tool.requires, arguments, facts.catalogue.limits.max_objects)
    return tuple(dict.fromkeys(name for names in found.values() for name in names))


def _defaults(tool: ToolSpec) -> dict[str, Any]:
    schemas = tool.parameters.get("properties", {})
    return {
        name: part["default"]
        for name, part in schemas.items()
        if isinstance(part, dict) and "default" in part
    }


def interrupt(call: CallState, facts: Facts, *, retry: bool) -> ev.CallInterrupted:
    tool = facts.previous.tools[call.tool]  # as it was when the call started
    repeatable = tool.read_only or tool.idempotent
    if retry and repeatable and call.attempts < facts.catalogue.limits.max_attempts:
        return ev.CallInterrupted(call=call.id, outcome="retry")
    if tool.read_only:
        return ev.CallInterrupted(
            call=call.id, outcome="harmless", message="The call did not finish in time."
        )
    return ev.CallInterrupted(call=call.id, outcome="unknown", message=UNKNOWN)
