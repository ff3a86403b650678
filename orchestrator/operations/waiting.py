"""Why a call waits for an approval, and for whose, in words for the approver."""

from counterfoil.agents.specs import ToolSpec
from counterfoil.credentials.constraints import admits
from counterfoil.orchestrator.core.related import named
from counterfoil.orchestrator.core.state import CallState

MOST_OBJECTS_NAMED = 10


def why_it_waits(tool: ToolSpec, call: CallState) -> list[str]:
    """A sentence for each condition of `unless` that the call doesn't meet."""
    assert tool.approval
    arguments = call.original_arguments or call.arguments or {}
    reasons = [
        f'It runs unasked only if "{name}" is {constraint}.'
        for name, constraint in tool.approval.unless.items()
        if name not in arguments or not admits(constraint, arguments[name], tool.kinds[name])
    ]
    unknown = {target.argument: target.kind for target in call.targets if not target.known}
    reasons += [f'It runs unasked only if "{name}" is a known {kind}.' for name, kind in unknown.items()]
    return reasons or [f"Every call of {tool.name} needs an approval."]


def needed_of_approver(tool: ToolSpec, call: CallState) -> str:
    assert tool.approval
    rule = tool.approval
    objects = named(rule.requires, call.arguments or {}, MOST_OBJECTS_NAMED)
    relations = [
        f"{need.relation} of {', '.join(objects.get(need, [need.object]))}" for need in rule.requires
    ]
    words = f"A holder of {rule.permission}"
    if relations:
        words += f" who is {' and '.join(relations)}"
    return words if rule.allow_self else f"{words}, other than the requester"
