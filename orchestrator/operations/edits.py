"""An approver's changes to a waiting call, read as a model's arguments would be."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from counterfoil.agents.calls import to_text
from counterfoil.agents.errors import ToolError
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.lifecycle import bearing_on_calls
from counterfoil.orchestrator.core.state import CallState
from counterfoil.orchestrator.errors import BadRequest, Conflict
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.sent import parse
from counterfoil.orchestrator.runtime.services import Services


async def read_edit(
    services: Services, journal: Journal, call: CallState, changes: Mapping[str, Any], by: Principal
) -> ev.Edit | None:
    """With what the host says of the new arguments. None if they come to the same as the old ones."""
    state, catalogue = journal.state, journal.catalogue
    tool, today = catalogue.tools[call.tool], services.catalogue.tools.get(call.tool)
    if today is None:
        raise BadRequest(f"Only the application that has {call.tool} can read new arguments for it.")
    if bearing_on_calls(today) != bearing_on_calls(tool):
        raise Conflict(f"{call.tool} has changed since the call was made. The user has to ask again.")
    for agent in call.agent.lineage():  # today's lookups will be asked about each of them
        spec = services.catalogue.agents.get(agent.name)
        if spec is None or spec.requires != catalogue.agents[agent.name].requires:
            raise Conflict(f"{agent.name} has changed since the call was made. Answer it with no edit.")
    if not isinstance(changes, Mapping):
        raise BadRequest('arguments= takes those that change, by name, such as {"amount": 250}.')
    for name in changes.keys() - tool.kinds.keys():
        raise BadRequest(f"{call.tool} has no argument {name!r}. It has: {', '.join(tool.kinds) or 'none'}.")
    try:
        text = to_text(dict(changes))
        size_bytes = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise BadRequest(f"The new arguments are not JSON data. {error}") from None
    if size_bytes > (most := catalogue.limits.max_argument_bytes):
        raise BadRequest(f"Arguments may take at most {most} bytes (Limits.max_argument_bytes).")
    arguments = await in_thread_if_large(len(text) + len(call.raw), partial(_freeze, services, call, text))
    redact = (await journal.log.streams.keys()).redact
    arguments = storable(ev.CallPrepared(call=call.id, arguments=arguments), redact).arguments or {}
    if arguments == call.arguments:
        return None
    answers = await asking.about_call(services, catalogue, state, call, arguments)
    return ev.Edit(
        arguments=arguments,
        unanswered=answers.get("unanswered", False),
        lookups=answers.get("lookups", {}),
        agent_lookups=answers.get("agent_lookups", {}),
        approver_lookups=await asking.about_approver(services, catalogue, state, call, by, arguments),
    )


def _freeze(services: Services, call: CallState, text: str) -> dict[str, Any]:
    """An argument that is not changed stays as the approver saw it: no default or validator runs anew."""
    max_nesting, old = services.catalogue.limits.max_nesting, call.arguments or {}
    try:
        given = parse(text, max_nesting)
        changes = {name: value for name, value in given.items() if name not in old or value != old[name]}
        sent = parse(call.raw, max_nesting) | changes
        new = services.toolkit.tools[call.tool].freeze(sent, max_nesting)
    except ToolError as error:
        raise BadRequest(f"The new arguments don't fit {call.tool}. {error.message}") from None
    except Exception as error:  # the tool's own validator may raise anything
        raise BadRequest(f"{call.tool} could not read the new arguments. Give other values.") from error
    merged = {**old, **{name: new[name] for name in changes if name in new}}
    return {name: value for name, value in merged.items() if name in new or name not in changes}
