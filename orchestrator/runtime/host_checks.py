"""Running an agent's `checks` on what it was told, or on its answer."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from counterfoil.agents.callables import is_async
from counterfoil.agents.errors import DefinitionError, Refuse, SendBack
from counterfoil.agents.messages import Message
from counterfoil.agents.toolkit import name_of_check
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.runtime.asking import current_user
from counterfoil.orchestrator.runtime.services import Services, WriteAccess

MAX_REASON_CHARACTERS = 10_000


async def run_checks(
    services: Services, access: WriteAccess, state: State, agent: AgentState
) -> ev.CheckAnswered:
    """In their order, until one objects."""
    grant = agent.grant.id
    files = Files(services.log, state.request)
    for message in _to_check(agent):
        message = message.model_copy(update={"files": files.readable(message.files)})
        for check in services.toolkit.agents[agent.name].checks:
            name = name_of_check(check)
            asking = partial(_ask, services, access, state, agent, check, message)
            verdict = await services.host.ask(f"The check {name} of {agent.name}", asking)
            verdict = verdict or ev.CheckAnswered(grant=grant, outcome="unanswered")
            if verdict.outcome != "passed":
                return storable(verdict.model_copy(update={"check": name}), access.keys.redact)
    return ev.CheckAnswered(grant=grant, outcome="passed")


def _to_check(agent: AgentState) -> list[Message]:
    if agent.checking == "prompt":
        return list(agent.unchecked)
    is_text = isinstance(agent.output, str)
    content = agent.output if is_text else json.dumps(agent.output, ensure_ascii=False)
    return [Message(role="assistant", content=content)]


async def _ask(
    services: Services,
    access: WriteAccess,
    state: State,
    agent: AgentState,
    check: Callable[..., Any],
    message: Message,
) -> ev.CheckAnswered | None:
    """None if `deps` swallowed the check's exception."""
    ctx = services.context(state.request, current_user(state, access.catalogue))
    work, verdict = partial(check, message, ctx), partial(ev.CheckAnswered, grant=agent.grant.id)
    async with services.host.acting(ctx):
        try:
            returned = work() if is_async(check) else await services.in_thread(agent.name, work)
            returned = await returned if inspect.isawaitable(returned) else returned
        except SendBack as objection:
            return verdict(outcome="sent_back", message=str(objection)[:MAX_REASON_CHARACTERS])
        except Refuse as objection:
            return verdict(outcome="refused", message=str(objection)[:MAX_REASON_CHARACTERS])
        if returned is not None:  # a returned False must not pass for a yes
            raise DefinitionError("A check returns nothing. To object, raise Refuse(why) or SendBack(why)")
        return verdict(outcome="passed")
    return None
