"""The spans of one caller's call through a gate. The caller's own span stands for its agent."""

from typing import TYPE_CHECKING

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import AgentState, CallState
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.telemetry import Spans

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


class VisitSpans(Spans):
    """Made in the caller's task."""

    def __init__(self, tracer: "Tracer", services: Services, journal: Journal) -> None:
        super().__init__(tracer, services, journal, None)
        self._caller = self._trace.get_current_span()
        self._held: str | None = None
        """The id of the call whose jobs it does."""
        self._finished = False

    def hold(self, call: CallState) -> None:
        if self._held is None:
            self._seen = self._journal.head.seq
        self._held = call.id

    def saved(self) -> None:
        """Report what has become durable about our own agents that work for this call."""
        state = self._journal.state
        call = state.calls.get(self._held or "")
        if self._finished or call is None or call.child is None or call.child.outside:
            return
        for event in self._journal.events[self._seen :]:
            agent = self._agent_of(event)
            if agent and call.child in agent.lineage():
                self._report(event)
        self._seen = self._journal.head.seq

    def finish(self, call: CallState | None) -> None:
        """Give the call if it has a saved outcome. Only the first time counts."""
        if self._finished:
            return
        self._finished = True
        if call and call.denial:
            self._report(call.denial)
        elif call and call.phase == "waiting" and call.question is None and self._caller.is_recording():
            self._report(ev.ApprovalRequested(call=call.id, expires_at=call.expires_at or 0))
        self._end_all("waiting" if call and call.result is None else "interrupted")

    def _agent_of(self, event: ev.Event) -> AgentState | None:
        state = self._journal.state
        if isinstance(event, ev.CallDenied | ev.ApprovalRequested):
            return state.calls[event.call].agent
        if isinstance(event, ev.GrantIssued):
            return state.agents[event.grant.id]
        return state.agents[event.grant] if isinstance(event, ev.AgentEnded) else None

    def _agent(self, agent: AgentState) -> "Span":
        return self._caller if agent.outside else super()._agent(agent)
