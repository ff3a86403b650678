"""One run's calls, put to the judge again in a world with some changes.

The run's events are folded as recorded, except that grants, offers and arguments are derived anew, and each
input keeps the version of the rules that judged it. Where the log lacks something, the retrial assumes
whatever would let a call through: a denial is then certain, and any other verdict that rests on the
assumption is "unknown".
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from counterfoil.agents.errors import ToolError
from counterfoil.agents.specs import DELEGATE
from counterfoil.credentials import ScopeError
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.delegation import root_grant
from counterfoil.orchestrator.core.evolve import evolve
from counterfoil.orchestrator.core.facts import Answers, FilterAnswers
from counterfoil.orchestrator.core.judge import judge, judge_approver, judge_entry
from counterfoil.orchestrator.core.outside import open_outside_call
from counterfoil.orchestrator.core.questions import is_question
from counterfoil.orchestrator.core.quotas import counting, covers
from counterfoil.orchestrator.core.state import ROOT, AgentState, CallState
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.orchestrator.core.turns import filter_tools, on_replied, take_turn
from counterfoil.orchestrator.operations.changes import Changes
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.quota import Quota
from counterfoil.orchestrator.runtime.sent import frozen_arguments
from counterfoil.relations.excerpt import NotInExcerpt

Verdict = Literal["allowed", "approval", "denied", "unknown"]


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str | None = None
    detail: str = ""


class Judged(NamedTuple):
    call: CallState | None
    """None for the run itself."""
    arguments: dict[str, Any]
    before: Outcome
    after: Outcome


ALLOWED, WAITS = Outcome("allowed"), Outcome("approval")
_EDIT_LOOKUPS = ("lookups", "approver_lookups")


def _outcome(decision: ev.Decision | Refusal | None) -> Outcome:
    if isinstance(decision, ev.CallDenied | Refusal):
        return Outcome("denied", decision.reason, decision.detail)
    return WAITS if isinstance(decision, ev.ApprovalRequested) else ALLOWED


def _outside(error: object) -> Outcome:
    return Outcome("unknown", "not_in_export", f"{error}: export the run again, with this change given")


def _bounds(quota: Quota) -> set[str]:
    limits = {"max calls": quota.max_calls, "max tokens": quota.max_tokens, **quota.totals}
    return {name for name, limit in limits.items() if limit is not None}


class _Guessing(FilterAnswers):
    """Gives the filter a set answer where an export doesn't have one."""

    def __init__(self, *, related: bool) -> None:
        super().__init__()
        self._guess = None if related else Refusal("relation", "the export doesn't say")
        self.missed: NotInExcerpt | None = None

    def get(self, relation: str, object: str, ask: Callable[[], Refusal | None]) -> Refusal | None:
        try:
            return super().get(relation, object, ask)
        except NotInExcerpt as error:
            self.missed = error
            return self._guess


class _Guessed(NamedTuple):
    """An offer that rests on a guess, and the part of it that doesn't."""

    sure: ev.ToolsOffered
    revision: int
    outcome: Outcome


class Retrial:
    def __init__(self, recording: Recording, changes: Changes) -> None:
        self.walk = Walk(recording, changes.facts_for(recording))
        self._changes, self._state, self._known = changes, self.walk.state, changes.permissions(recording)
        self._settled: dict[str, Outcome] = {}
        """By grant or call: a denial or a doubt, which holds for all that comes under it."""
        self._guessed: dict[str, _Guessed] = {}
        self._unasked: set[str] = set()
        request = recording.request
        if request.sourced and changes.code and changes.apply_to(recording):
            asked = recording.catalogues[request.catalogue].permissions(request.agent)
            self._unasked = set(changes.code.catalogue.permissions(request.agent) - asked)
        self._state.user = request.user and changes.user(request.user, self._known, self._unasked)

    def __iter__(self) -> Iterator[Judged]:
        walk, state = self.walk, self._state
        for event in walk:
            match event:
                case ev.GrantIssued(call=None) | ev.RunEnded(reason="forbidden"):
                    yield self._admit(event)
                case ev.ModelRequested():
                    self._offer(state.agents[event.grant])
                case ev.ModelReplied():
                    walk.fold(event)
                    self._open_calls(event)
                case ev.CallOpened():
                    walk.fold(event)
                    self._open_outside_call(state.calls[event.call])
                case ev.ToolsOffered() if offer := self._outside_offer(event.grant):
                    walk.fold(offer)
                case ev.RunResumed():  # today's grants may have deadlines where the recorded had none
                    walk.fold(event)
                    evolve(state, ev.DeadlinesShifted(seconds=max(0, state.idle_seconds)))
                    state.seq = walk.seq
                case ev.DeadlinesShifted():
                    walk.fold(ev.DeadlinesShifted(seconds=0))
                case ev.CallDenied(reason="approval_expired"):
                    call = state.calls[event.call]
                    lapsed = (call.expires_at or 0) <= state.now
                    yield Judged(
                        call, call.shown_arguments, _outcome(event), _outcome(event) if lapsed else WAITS
                    )
                case ev.ApprovalGranted() | ev.ApprovalRefused() | ev.CallDenied(reason="rejected"):
                    yield self._answer(state.calls[event.call], event)
                case ev.QuestionAsked():
                    yield self._call(state.calls[event.call], event)
                case ev.CallAllowed() | ev.CallDenied() | ev.ApprovalRequested() | ev.GrantIssued():
                    yield self._call(state.calls[event.call or ""], event)

    def _admit(self, event: ev.GrantIssued | ev.RunEnded) -> Judged:
        state, facts, request = self._state, self.walk.facts, self._state.request
        before = (
            Outcome("denied", event.reason, event.message or "")
            if isinstance(event, ev.RunEnded)
            else ALLOWED
        )
        if (spec := facts.catalogue.agents.get(request.agent)) is None:
            after = Outcome("denied", "agent_changed", f"{request.agent} no longer exists")
        else:
            lookups = self._changes.lookups(request.lookups)
            after = self._ask(lambda: judge_entry(state, facts, lookups).refusal, before)
            after = self._unless_asked(after, [spec.permission])
            if isinstance(event, ev.GrantIssued):
                try:
                    self.walk.fold(ev.GrantIssued(grant=root_grant(state, facts.catalogue)))
                except ScopeError as error:
                    self.walk.fold(event)
                    after = Outcome("denied", "agent_changed", f"the run's scope {error}")
        if after != ALLOWED:
            self._settled[ROOT] = after
        return Judged(None, {}, before, after)

    def _ask(self, judge_again: Callable[[], ev.Decision | Refusal | None], before: Outcome) -> Outcome:
        try:
            after = _outcome(judge_again())
        except NotInExcerpt as error:
            return _outside(error)
        # A lookup that ran and failed is a denial that stands. An entry agent's is known only by its message.
        if after.reason == "host_unavailable" and after.detail not in before.detail:
            return Outcome("unknown", "no_lookup", "it needs a lookup that did not run then")
        return after

    def _unless_asked(self, after: Outcome, permissions: Iterable[str | None]) -> Outcome:
        if after.verdict != "denied" and (unasked := sorted(filter(None, self._unasked & {*permissions}))):
            return Outcome(
                "unknown", "not_asked", f"the permission source was never asked about {unasked[0]}"
            )
        return after

    def _inherited(self, agent: AgentState, verdict: Verdict) -> Outcome | None:
        found = (self._settled.get(holder.grant.id) for holder in agent.lineage())
        return next((outcome for outcome in found if outcome and outcome.verdict == verdict), None)

    def _filter(self, agent: AgentState, guessing: _Guessing) -> ev.Decision:
        """The filter's result, or the agent's end."""
        agent.offer = None  # so that the turn begins with one of those
        decide = filter_tools if agent.outside else take_turn
        return next(decide(self._state, agent, replace(self.walk.facts, filter_answers=guessing)))

    def _offer(self, agent: AgentState) -> None:
        if self._inherited(agent, "denied"):
            return
        grant, hoping = agent.grant.id, _Guessing(related=True)
        self._guessed.pop(grant, None)
        offer = self._filter(agent, hoping)
        if isinstance(offer, ev.AgentEnded):
            self._settled[grant] = Outcome("denied", offer.reason, offer.message or "")
        elif isinstance(offer, ev.ToolsOffered):
            if hoping.missed:
                sure = self._filter(agent, _Guessing(related=False))
                assert isinstance(sure, ev.ToolsOffered)
                self._guessed[grant] = _Guessed(sure, self.walk.cause.revision, _outside(hoping.missed))
            agent.offer = offer

    def _open_calls(self, event: ev.ModelReplied) -> None:
        if self._inherited(self._state.agents[event.grant], "denied"):
            return
        facts = replace(self.walk.facts, filter_answers=_Guessing(related=True))
        for decision in on_replied(self._state, event, facts):
            if isinstance(decision, ev.CallDenied):
                self._settled[decision.call] = _outcome(decision)

    def _outside_offer(self, grant: str) -> ev.ToolsOffered | None:
        """It was derived anew when the agent's call opened, and the recorded one must not replace it."""
        agent = self._state.agents[grant]
        return agent.offer if agent.outside else None

    def _open_outside_call(self, call: CallState) -> None:
        if self._inherited(call.agent, "denied") or call.agent.ending:
            return
        self._offer(call.agent)
        facts = replace(self.walk.facts, filter_answers=_Guessing(related=True))
        for decision in open_outside_call(self._state, call, facts):
            if isinstance(decision, ev.CallDenied):
                self._settled[call.id] = _outcome(decision)

    def _call(self, call: CallState, event: ev.Decision) -> Judged:
        cause, before, arguments = self.walk.cause, _outcome(event), call.shown_arguments
        prepared = cause if isinstance(cause, ev.CallPrepared) and cause.call == call.id else None
        on_its_merits = (
            not prepared.unanswered if prepared else isinstance(cause, ev.ModelReplied | ev.CallOpened)
        )
        beyond_saving = before.reason in ("expired", "question_expired", "token")
        if not on_its_merits or call.agent.ending or beyond_saving:
            return Judged(call, arguments, before, before)
        derived: list[ev.Decision | None] = []

        def judge_again() -> ev.Decision | None:
            derived.append(judge(self._state, call, self.walk.facts, self._answers(call, prepared)).decision)
            return derived[0]

        after = self._barred(call) or self._ask(judge_again, before)
        if after.verdict in ("allowed", "approval"):
            doubt = self._doubt(call) or self._uncounted(call) or self._unsearched(derived[0], prepared)
            after = doubt or self._unless_asked(after, self._needed(call))
        if (
            derived
            and derived[0]
            and type(derived[0]) is type(event)
            and not isinstance(event, ev.CallDenied)
        ):
            self.walk.fold(derived[0])
        if isinstance(event, ev.GrantIssued) and after != ALLOWED:
            detail = f"the delegation to {event.grant.agent} is {after.verdict}: {after.detail}"
            self._settled[event.grant.id] = after._replace(detail=detail)
        return Judged(call, arguments, before, after)

    def _barred(self, call: CallState) -> Outcome | None:
        """Why the call would not have got as far as being prepared."""
        if outcome := self._inherited(call.agent, "denied") or self._settled.get(call.id):
            return outcome
        for grant in (agent.grant for agent in call.agent.lineage()):
            if grant.expires_at is not None and grant.expires_at <= self._state.active_at:
                return Outcome("denied", "expired", f"grant {grant.id} has expired")
        return None

    def _answers(self, call: CallState, prepared: ev.CallPrepared | None) -> Answers:
        """As recorded, less the changes. A call that was never prepared is assumed to have had a token."""
        recorded, changed = prepared or ev.CallPrepared(call=call.id), self._changes.lookups
        # An approver's arguments are logged only as they were coerced, so they are not coerced again.
        keeps_arguments = prepared and (not self._changes.code or call.original_arguments is not None)
        return Answers(
            problem=recorded.problem if keeps_arguments else self._coerce(call),
            token_valid=True,
            host_answered=True,
            lookups=changed(recorded.lookups),
            agent_lookups={name: changed(found) for name, found in recorded.agent_lookups.items()},
            earlier_targets=recorded.earlier_targets,
        )

    def _coerce(self, call: CallState) -> str | None:
        """Give the call the arguments that it would be checked on, or else say why it has none."""
        code = self._changes.code
        try:
            call.arguments = frozen_arguments(call, self.walk.facts.catalogue, code.toolkit if code else None)
        except Exception as error:  # a tool's own validator may raise anything, and the call is then denied
            call.arguments = None
            return str(error.message) if isinstance(error, ToolError) else repr(error)
        return None

    def _doubt(self, call: CallState) -> Outcome | None:
        if guessed := self._guessed.get(call.agent.grant.id):
            if call.tool == DELEGATE:
                shown = (call.arguments or {})["agent"] in guessed.sure.delegates
            else:  # a check that passes shows that the filter would have, on the same graph
                shown = call.tool in guessed.sure.tools or guessed.revision == self.walk.cause.revision
            if not shown:
                return guessed.outcome
        return self._inherited(call.agent, "unknown")

    def _uncounted(self, call: CallState) -> Outcome | None:
        """The log has a user's or a tenant's spending only for what a quota counted then."""
        catalogue = self.walk.facts.catalogue
        then = self.walk.recording.catalogues[self._state.catalogue].shared_quotas
        calls = counting(catalogue, call) if call.tool in catalogue.tools else []
        tokens = [q for q in catalogue.quotas if q.max_tokens is not None and covers(q, call.agent)]
        for quota in (*calls, *tokens):
            counted = {bound for old in then.get(quota.counter, ()) for bound in _bounds(old)}
            if quota.per != "run" and not _bounds(quota) <= counted:
                return Outcome("unknown", "not_counted", f"the spending under {quota} was not counted then")
        return None

    def _unsearched(self, decision: ev.Decision | None, prepared: ev.CallPrepared | None) -> Outcome | None:
        request = self._state.request
        if not isinstance(decision, ev.ApprovalRequested) or not (request.after or request.fork):
            return None
        searched = {(target.kind, target.value) for target in prepared.earlier_targets} if prepared else set()
        for target in decision.targets:
            if target.value and not target.known and (target.kind, target.value) not in searched:
                detail = f"the session's earlier runs were not searched for {target.argument}"
                return Outcome("unknown", "not_searched", detail)
        return None

    def _needed(self, call: CallState) -> list[str | None]:
        """The permissions without which a call that passed would not have."""
        catalogue, arguments, offer = self.walk.facts.catalogue, call.arguments or {}, call.agent.offer
        if is_question(catalogue, call.tool):
            return []
        if call.tool != DELEGATE:
            return [catalogue.tools[call.tool].permission]
        named = [
            catalogue.tools[name].permission for name in arguments.get("tools", ()) if name in catalogue.tools
        ]
        usable = (
            [catalogue.tools[name].permission for name in offer.delegates[arguments["agent"]]]
            if offer
            else []
        )
        # A sub-agent is on offer for as long as one of its tools is.
        return [
            catalogue.agents[arguments["agent"]].permission,
            *named,
            *(usable if {*usable} <= self._unasked else ()),
        ]

    def _answer(self, call: CallState, event: ev.Decision) -> Judged:
        """An answer that the rules refuse leaves the call waiting."""
        state, facts, answer = self._state, self.walk.facts, call.answer
        assert answer
        before = (
            Outcome("approval", event.reason, event.detail)
            if isinstance(event, ev.ApprovalRefused)
            else _outcome(event)
        )
        tool = facts.catalogue.tools.get(call.tool)
        if not (rule := tool and tool.approval):  # the call has flipped already, at its first check
            return Judged(call, call.shown_arguments, before, before)
        asked = self.walk.recording.catalogues[state.catalogue].tools[call.tool].approval
        unasked = asked and asked.permission != rule.permission  # the log keeps only the one that mattered
        by = self._changes.user(answer.by, self._known, [rule.permission] if unasked else [])
        changed = answer.model_copy(update={"by": by, "lookups": self._changes.lookups(answer.lookups)})
        if answer.edit and self._inherited(call.agent, "denied"):  # its agent may no longer exist
            return Judged(call, call.shown_arguments, before, before)
        if edit := answer.edit:
            lookups = {name: self._changes.lookups(getattr(edit, name)) for name in _EDIT_LOOKUPS}
            changed = changed.model_copy(update={"edit": edit.model_copy(update=lookups)})
        after = self._ask(lambda: judge_approver(state, changed, rule, facts).refusal, before)
        if (call.expires_at or 0) <= state.now:
            after = Outcome("denied", "approval_expired", "the answer comes too late")
        elif after.verdict == "denied":
            after = Outcome("approval", after.reason, f"{by.id} may not answer: {after.detail}")
        elif after == ALLOWED and unasked:
            after = Outcome("unknown", "not_asked", f"the log doesn't say if {by.id} holds {rule.permission}")
        elif after == ALLOWED and not answer.approved:
            after = Outcome("denied", "rejected", f"{by.id} rejected it")
        return Judged(call, call.shown_arguments, before, after)
