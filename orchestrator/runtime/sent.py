"""Reading the arguments that a model sent. Each refusal is a ToolError that tells it what to fix."""

from typing import Any

from pydantic import ValidationError

from counterfoil.agents.errors import ToolError
from counterfoil.agents.leniency import forgive, read_json
from counterfoil.agents.places import Place
from counterfoil.agents.problems import bad_arguments, problems, too_deep
from counterfoil.agents.specs import DELEGATE
from counterfoil.agents.toolkit import Toolkit
from counterfoil.agents.values import nests_deeper
from counterfoil.credentials.subschemas import within
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.delegation import asked_scope
from counterfoil.orchestrator.core.questions import is_question
from counterfoil.orchestrator.core.state import CallState

_ANY_ARGUMENTS = Place([{"type": ["object", "null"]}], within({}))
_DELEGATION = Place(
    [
        {
            "properties": {
                "tools": {"type": "array"},
                "arguments": {"type": "object"},
                "totals": {"type": "object"},
            }
        }
    ],
    within({}),
)


def parse(raw: str, max_nesting: int) -> dict[str, Any]:
    try:
        sent = read_json(raw) if raw.strip() else None
    except RecursionError:
        raise too_deep(max_nesting) from None
    except ValueError as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send one JSON object.") from None
    sent = forgive(sent, _ANY_ARGUMENTS)
    if sent is None:
        return {}
    if not isinstance(sent, dict):
        raise ToolError("Send the arguments as one JSON object, with each under its name.")
    if nests_deeper(sent, max_nesting):
        raise too_deep(max_nesting)
    return sent


def frozen_arguments(call: CallState, catalogue: Catalogue, toolkit: Toolkit | None) -> dict[str, Any]:
    """Those that the call is checked on. Without the code, a tool's are taken as they were sent."""
    max_nesting = catalogue.limits.max_nesting
    sent = parse(call.raw, max_nesting)
    if call.tool == DELEGATE:
        return freeze_delegation(sent)
    if is_question(catalogue, call.tool):
        return freeze_question(sent)
    return sent if toolkit is None else toolkit.tools[call.tool].freeze(sent, max_nesting)


def freeze_question(sent: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(sent.get("question"), str) or not sent["question"].strip():
        raise bad_arguments(["'question': give it as text"])
    if others := sent.keys() - {"question"}:
        raise bad_arguments(
            [f"{name!r}: leave it out, and put it in the question" for name in sorted(others)[:9]]
        )
    return sent


def freeze_delegation(sent: dict[str, Any]) -> dict[str, Any]:
    for name in ("agent", "task"):
        if not isinstance(sent.get(name), str) or not sent[name].strip():
            raise bad_arguments([f"{name!r}: give it as text"])
    given = {name: value for name, value in sent.items() if value is not None}
    try:
        scope = asked_scope(forgive(given, _DELEGATION))
    except ValidationError as error:
        raise bad_arguments(problems(error)) from None
    return {"agent": sent["agent"], "task": sent["task"], **scope.model_dump(mode="json")}
