"""Reading the arguments that a model sent. Each refusal is a ToolError that tells it what to fix."""

import json
from typing import Any

from pydantic import ValidationError

from counterfoil.agents.arguments import explain
from counterfoil.agents.errors import ToolError
from counterfoil.orchestrator.core.delegation import asked_scope
from counterfoil.orchestrator.log.codec import nests_deeper


def parse(raw: str, max_nesting: int) -> dict[str, Any]:
    too_deep = ToolError(f"The arguments may be nested at most {max_nesting} deep.")
    try:
        sent = json.loads(raw) if raw.strip() else {}
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ToolError(f"The arguments are not valid JSON ({error}). Send one JSON object.") from None
    if not isinstance(sent, dict):
        raise ToolError("Send the arguments as one JSON object, with each under its name.")
    if nests_deeper(sent, max_nesting):
        raise too_deep
    return sent


def freeze_delegation(sent: dict[str, Any]) -> dict[str, Any]:
    for name in ("agent", "task"):
        if not isinstance(sent.get(name), str) or not sent[name].strip():
            raise ToolError(f"Fix the arguments and call again. {name!r}: give it as text.")
    try:
        scope = asked_scope({name: value for name, value in sent.items() if value is not None})
    except ValidationError as error:
        raise ToolError(f"Fix the arguments and call again. {explain(error)}") from None
    return {"agent": sent["agent"], "task": sent["task"], **scope.model_dump(mode="json")}
