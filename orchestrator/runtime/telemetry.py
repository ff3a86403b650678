"""OpenTelemetry spans, under the GenAI semantic conventions.

OpenTelemetry is imported only once the application has loaded it. All that a span says is taken from
events, out of which tokens have already been removed, and never from a tool's own values or exceptions.
"""

import json
import os
import sys
from collections.abc import Awaitable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from counterfoil.agents.messages import Message, ModelReply, ModelRequest, Usage
from counterfoil.agents.specs import ASK, DELEGATE
from counterfoil.agents.workflows import Workflow
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import AgentState, CallState
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.services import Services

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_API = "opentelemetry.trace"

Attributes = dict[str, Any]
ModelOutcome = ev.ModelReplied | ev.ModelFailed


def fresh_context() -> Context:
    """Empty but for the ids of the caller's span: baggage, like any other variable, stays behind."""
    fresh = Context()
    if _API in sys.modules:
        from opentelemetry import context, trace

        if (ids := trace.get_current_span().get_span_context()).is_valid:
            fresh.run(
                context.attach, trace.set_span_in_context(trace.NonRecordingSpan(ids), context.Context())
            )
    return fresh


def tool_label(call: CallState, declared: Container[str]) -> str:
    """A name that is no tool's is the model's own text, which may say anything."""
    return call.tool if call.tool in (DELEGATE, ASK) or call.tool in declared else "_OTHER"


def spans_for(services: Services, journal: Journal, fence: ev.Fence | None = None) -> "Spans | None":
    tracer = tracer_of(services)
    return Spans(tracer, services, journal, fence) if tracer else None


def tracer_of(services: Services) -> "Tracer | None":
    """None unless there is a real provider: some frameworks import the API whether or not it is used."""
    if _API not in sys.modules:
        return None
    from opentelemetry import trace

    provider = services.tracer_provider or trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider.get_tracer("counterfoil")


class Spans:
    """The spans of one driver's time with one run."""

    def __init__(
        self, tracer: "Tracer", services: Services, journal: Journal, fence: ev.Fence | None
    ) -> None:
        from opentelemetry import context, trace

        self._trace, self._context, self._tracer = trace, context, tracer
        self._toolkit, self._journal, self._fence = services.toolkit, journal, fence
        self._content = os.environ.get(CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")
        self._seen, self._driving = journal.head.seq, False
        self._agents: dict[str, Span] = {}
        self._open: dict[Span, None] = {}

    def saved(self) -> None:
        """Report what has become durable since the last time, unless another driver decided it."""
        events = self._journal.events
        for index in range(self._seen, len(events)):
            event = events[index]
            if isinstance(event, ev.RunStarted | ev.RunResumed):
                self._driving = event.fence == self._fence
                for missed in _commands_without_driver(events, index) if self._driving else ():
                    self._report(missed)
            elif self._driving:
                self._report(event)
        self._seen = len(events)

    def close(self) -> None:
        """The driver has stopped, or the run was refused one."""
        state = self._journal.state
        if state.ending and not state.agents:
            span = self._start_agent(state.request.agent, None, None)
            if state.ending.reason == "forbidden":
                span.set_attribute("counterfoil.denial.reason", "forbidden")
            self._end_agent(span, state.ending)
        outcome = {"waiting": "waiting", "queued": "paused"}.get(state.status, "interrupted")
        self._end_all(outcome if state.fence == self._fence else "superseded")

    def _end_all(self, outcome: str) -> None:
        for span in reversed([*self._open]):
            if span in self._agents.values():
                span.set_attribute("counterfoil.outcome", outcome)
                self._end(span, "interrupted" if outcome == "interrupted" else None)
            else:  # a tool or a model that ignores its cancellation
                self._end(span, "interrupted")

    def enter(self, agent: AgentState) -> None:
        """For the rest of this task, so that the spans of lookups and the permission source nest."""
        self._context.attach(self._trace.set_span_in_context(self._agent(agent)))

    async def chat(
        self, agent: AgentState, request: ModelRequest, asking: Awaitable[ModelOutcome]
    ) -> ModelOutcome:
        model = None
        with suppress(Exception):  # `asking` meets the same error, and reports it
            model = self._toolkit.model(agent.name, agent.model)
        if isinstance(model, Workflow):  # its turns would be counted as model calls
            self.enter(agent)
            return await asking
        name, provider = _label(model, "name"), _label(model, "provider")
        attributes: Attributes = {
            "gen_ai.provider.name": provider or (type(model).__name__ if model else "_OTHER"),
            "gen_ai.request.model": name,
            "gen_ai.output.type": "json" if request.output_schema else None,
        }
        if self._content:
            attributes["gen_ai.system_instructions"] = _json([_text(request.instructions)])
            attributes["gen_ai.input.messages"] = _json([_message(message) for message in request.messages])
        with self._current(self._start("chat", name, agent, attributes)) as span:
            outcome = await asking
            if isinstance(outcome, ev.ModelFailed):
                if outcome.usage and span in self._open:
                    span.set_attributes(_about_usage(outcome.usage))
                self._end(span, "model_error", outcome.error)
            elif span in self._open:
                span.set_attributes(self._about_reply(outcome.reply))
                self._end(span)
        return outcome

    async def execute_tool(self, call: CallState, running: Awaitable[ev.Input]) -> ev.Input:
        with self._current(self._start_call(call)) as span:
            outcome = await running
            if not isinstance(outcome, ev.CallReturned):
                self._end(span, "timeout")
            elif outcome.code is not None:
                self._end(span, str(outcome.code), outcome.detail or outcome.message)
            elif span in self._open:
                if self._content:
                    span.set_attribute("gen_ai.tool.call.result", _json(outcome.result))
                self._end(span)
        return outcome

    def _report(self, event: ev.Event) -> None:
        state = self._journal.state
        if isinstance(event, ev.GrantIssued):
            self._agent(state.agents[event.grant.id])
        elif isinstance(event, ev.AgentEnded):
            self._end_agent(self._agent(state.agents[event.grant]), event)
        elif isinstance(event, ev.CallDenied):
            span = self._start_call(state.calls[event.call], {"counterfoil.denial.reason": event.reason})
            self._end(span, "denied", event.detail)
        elif isinstance(event, ev.ApprovalRequested):
            call = state.calls[event.call]
            self._agent(call.agent).add_event(
                "counterfoil.approval.requested",
                {"gen_ai.tool.name": call.tool, "gen_ai.tool.call.id": call.id},
            )

    def _agent(self, agent: AgentState) -> "Span":
        """Opened when first needed, since a resumed run's agents began under another driver."""
        if agent.grant.id not in self._agents:
            self._agents[agent.grant.id] = self._start_agent(agent.name, agent.grant.id, agent.parent)
        return self._agents[agent.grant.id]

    def _start_agent(self, name: str, grant: str | None, parent: AgentState | None) -> "Span":
        attributes = {"gen_ai.agent.name": name, "counterfoil.grant.id": grant}
        return self._start("invoke_agent", name, parent, attributes)

    def _end_agent(self, span: "Span", ending: ev.AgentEnded | ev.RunEnded) -> None:
        span.set_attribute("counterfoil.outcome", "failed" if ending.reason else "completed")
        self._end(span, ending.reason, ending.message)

    def _start_call(self, call: CallState, extra: Attributes | None = None) -> "Span":
        name = tool_label(call, self._toolkit.tools)
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            **(extra or {}),
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = _json(call.shown_arguments)
        return self._start("execute_tool", name, call.agent, attributes)

    def _start(self, operation: str, name: str | None, under: AgentState | None, own: Attributes) -> "Span":
        state, kinds = self._journal.state, self._trace.SpanKind
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": state.request.session,
            "gen_ai.agent.name": under and under.name,
            "counterfoil.run.id": state.id,
            "counterfoil.grant.id": under and under.grant.id,
            "counterfoil.tenant": state.tenant,
            **own,
        }
        span = self._tracer.start_span(
            f"{operation} {name}" if name else operation,
            context=self._trace.set_span_in_context(self._agent(under)) if under else None,
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes={key: value for key, value in attributes.items() if value is not None},
        )
        self._open[span] = None
        return span

    def _end(self, span: "Span", error: str | None = None, text: str | None = None) -> None:
        if span in self._open:
            del self._open[span]
            if error:
                span.set_attribute("error.type", error)
                span.set_status(self._trace.StatusCode.ERROR, text if self._content else None)
            span.end()

    @contextmanager
    def _current(self, span: "Span") -> Iterator["Span"]:
        try:
            with self._trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield span
        finally:
            self._end(span, "interrupted")  # unless it has ended with an outcome

    def _about_reply(self, reply: ModelReply) -> Attributes:
        finish = {"length": "length", "refusal": "content_filter"}.get(reply.stop)
        finish = finish or ("tool_call" if reply.calls else "stop")
        attributes = _about_usage(reply.usage) | {"gen_ai.response.finish_reasons": [finish]}
        if reply.model:
            attributes["gen_ai.response.model"] = reply.model
        if self._content:
            said = Message(role="assistant", content=reply.text, calls=reply.calls, reasoning=reply.reasoning)
            attributes["gen_ai.output.messages"] = _json([{**_message(said), "finish_reason": finish}])
        return attributes


def _about_usage(usage: Usage) -> Attributes:
    attributes = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    if usage.cached_tokens:
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
    if usage.reasoning_tokens:
        attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
    return attributes


def _commands_without_driver(events: Sequence[ev.Event], end: int) -> Sequence[ev.Event]:
    """The commands just before `end` that found no driver, such as a rejection, with their decisions."""
    start = end
    for index in reversed(range(end)):
        if isinstance(events[index], ev.Command):
            start = index
        elif isinstance(events[index], ev.Input | ev.RunWaiting):
            break
    return events[start:end]


def _label(model: object, attribute: str) -> str | None:
    value = getattr(model, attribute, None)
    return value if isinstance(value, str) else None


def _message(message: Message) -> Attributes:
    parts: list[Attributes] = []
    if message.reasoning:
        parts.append({"type": "reasoning", "content": message.reasoning})
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.call_id, "response": message.content})
    elif message.content:
        parts.append(_text(message.content))
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.calls
    ]
    return {"role": message.role, "parts": parts}


def _text(content: str) -> Attributes:
    return {"type": "text", "content": content}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
