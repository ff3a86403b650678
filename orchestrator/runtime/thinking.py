"""Asking a model for its next reply."""

import asyncio
import math
from collections.abc import Sequence
from typing import Literal

from counterfoil.agents.messages import (
    Emit,
    Message,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ToolDefinition,
    is_prompt,
)
from counterfoil.agents.metering import Meter, current_meter
from counterfoil.agents.threads import in_thread_if_large
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.conversation import SUMMARY_HEADING, Overflow, clipped
from counterfoil.orchestrator.core.requests import definitions, model_request
from counterfoil.orchestrator.core.state import AgentState, State
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.runtime.attachments import attach
from counterfoil.orchestrator.runtime.host import is_ours, logger, report
from counterfoil.orchestrator.runtime.services import Services, WriteAccess
from counterfoil.orchestrator.runtime.telemetry import Spans

NO_SUMMARY = "There were earlier messages, which are left out."


class Thinking:
    def __init__(self, services: Services, access: WriteAccess, earlier: Sequence[Message]) -> None:
        self._toolkit, self._catalogue, self._redact = (
            services.toolkit,
            access.catalogue,
            access.keys.redact,
        )
        self._log, self._earlier = services.log, earlier
        self._definitions: dict[str, tuple[ev.ToolsOffered | None, tuple[ToolDefinition, ...]]] = {}

    async def think(
        self, state: State, agent: AgentState, emit: Emit | None, spans: Spans | None
    ) -> ev.ModelReplied | ev.ModelFailed:
        tools = self._tools(state, agent)
        request, too_many = model_request(state, agent, self._catalogue, self._earlier, tools)

        async def ask(request: ModelRequest) -> ev.ModelReplied | ev.ModelFailed:
            # A summary is not for the user, and an answer that has to be checked is not for them yet.
            is_private = too_many or agent.is_checked or agent.is_below_checks
            asking = self._ask(state, agent, request, None if is_private else emit, too_many)
            return await (spans.chat(agent, request, asking) if spans else asking)

        if not self._earlier and not agent.has_files:  # a long run is spared a pass over its messages
            return await ask(request)
        files, limits = Files(self._log, state.request), self._catalogue.limits
        outcome = await ask(sent := attach(request, files, limits))
        # An earlier run's file, which another model took, must not fail every later run of the session.
        if isinstance(outcome, ev.ModelFailed) and outcome.file_refused:
            earlier = _position_of_prompt(request)
            if any(message.files for message in sent.messages[:earlier]):
                return await ask(attach(request, files, limits, start=earlier))
        return outcome

    async def _ask(
        self,
        state: State,
        agent: AgentState,
        request: ModelRequest,
        emit: Emit | None,
        too_many: Overflow | None,
    ) -> ev.ModelReplied | ev.ModelFailed:
        grant, limits = agent.grant.id, self._catalogue.limits
        meter = Meter(limits.max_reply_bytes)
        try:
            async with asyncio.timeout(limits.model_seconds) as deadline:
                reply = await _metered(self._toolkit.model(agent.name, agent.model), request, emit, meter)
            if too_many:
                return storable(_summarized(agent, reply, too_many), self._redact)
            return await self._replied(agent, reply)
        except ModelError as error:
            if not error.retryable:  # such as a missing key: `run` raises nothing, and its output is None
                cause = self._redact(str(error))
                logger.warning("The model of %s failed in run %s: %s", agent.name, state.id, cause)
            after = error.retry_after if error.retry_after and math.isfinite(error.retry_after) else None
            failed = ev.ModelFailed(
                grant=grant,
                error=str(error),
                retryable=error.retryable,
                retry_after=after,
                usage=error.usage or (meter.estimate(request) if meter.answering else None),
                too_long=error.too_long,
                file_refused=error.file_refused,
            )
        except BaseException as error:
            if is_ours(error):
                raise
            if deadline.expired():
                cause = f"no reply in {limits.model_seconds:g} seconds (Limits.model_seconds)"
            else:
                cause = report(f"The model of {agent.name} failed in run {state.id}.", error, self._redact)
            # A provider bills a request that was given up on, even if none of the reply had arrived.
            usage = meter.estimate(request) if meter.sent or meter.answering else None
            failed = ev.ModelFailed(grant=grant, error=cause, retryable=deadline.expired(), usage=usage)
        return storable(failed, self._redact)

    def _tools(self, state: State, agent: AgentState) -> tuple[ToolDefinition, ...]:
        known = self._definitions.get(agent.grant.id)
        if known is None or known[0] is not agent.offer:
            known = self._definitions[agent.grant.id] = (
                agent.offer,
                definitions(state, agent, self._catalogue),
            )
        return known[1]

    async def _replied(self, agent: AgentState, reply: ModelReply) -> ev.ModelReplied:
        declared, grant = self._toolkit.agents[agent.name], agent.grant.id
        if declared.output is None or reply.calls or reply.stop != "done":
            return storable(ev.ModelReplied(grant=grant, reply=reply), self._redact)

        def with_typed_answer() -> ev.ModelReplied:
            try:
                replied = ev.ModelReplied(grant=grant, reply=reply, output=declared.parse_output(reply.text))
            except ValueError as error:
                replied = ev.ModelReplied(grant=grant, reply=reply, problem=str(error))
            return storable(replied, self._redact)

        return await in_thread_if_large(len(reply.text), with_typed_answer)


def _position_of_prompt(request: ModelRequest) -> int:
    """The messages before it are from earlier runs."""
    return max((at for at, message in enumerate(request.messages) if is_prompt(message)), default=0)


def _summarized(agent: AgentState, reply: ModelReply, too_many: Overflow) -> ev.ModelReplied:
    text = reply.text.strip()
    if not text or reply.stop == "refusal":  # failing the run would fail every later one of its session too
        logger.warning("The model of %s gave no summary, so older messages are left out.", agent.name)
        last = too_many.older[0]
        text = last.content.removeprefix(SUMMARY_HEADING) if last.keeps else NO_SUMMARY
    text = clipped(SUMMARY_HEADING + text, too_many.summary_tokens).removeprefix(SUMMARY_HEADING)
    summary = ev.Summary(text=text, keeps=too_many.keeps)
    return ev.ModelReplied(grant=agent.grant.id, reply=reply, summary=summary)


async def _metered(model: Model, request: ModelRequest, emit: Emit | None, meter: Meter) -> ModelReply:
    """The model's reply. One that is too large is refused before anything parses or copies it."""

    def count_and_emit(kind: Literal["text", "reasoning"], piece: str) -> None:
        assert emit
        if not meter.sent:  # our own adapters count for themselves, since they also see the calls
            meter.add(piece)
        emit(kind, piece)

    current_meter.set(meter)  # each attempt runs in a task of its own
    reply = await model.reply(request, count_and_emit if emit else None)
    whole = Meter(meter.max_bytes)
    try:
        whole.add_reply(reply)
    except ModelError as too_large:
        too_large.usage = reply.usage if reply.usage.total_tokens else whole.estimate(request)
        raise
    return reply
