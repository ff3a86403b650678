"""One caller's wait for a call: which input it needs, and when it has its reply."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from counterfoil.agents.files import File
from counterfoil.agents.tools import Tool
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import Conflict
from counterfoil.orchestrator.runtime.gates.spans import VisitSpans

WAITING = "The call needs an approval, and has not run. Repeat it later with the same arguments."


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    id: str
    """Of the call."""
    status: Literal["ok", "error", "denied", "waiting"]
    content: str
    """JSON text for the model."""
    result: Any = None
    code: int | None = None
    """The error code in `content`. 504 means that the call may have had its effect."""
    pending: tuple[str, ...] = ()
    """The ids to approve: the call's own or, for a delegation, those of its sub-agents' calls."""
    files: tuple[File, ...] = ()
    """Those that the tool returned. `content` only describes them."""
    edited_arguments: Mapping[str, Any] | None = None
    """What the call was made with, if an approver changed its arguments. `content` tells the model."""


class Outcome(NamedTuple):
    reply: Reply
    child: str | None
    """The grant that a delegation made."""
    why_denied: str


def outcome_of(call: CallState) -> Outcome:
    return Outcome(
        _reply_to(call),
        call.child.grant.id if call.child else None,
        call.denial.detail if call.denial else "",
    )


def _reply_to(call: CallState) -> Reply:
    if call.result is None:
        pending = tuple(below.id for below in call.with_those_below() if below.phase == "waiting")
        content = json.dumps({"status": "WAITING", "message": WAITING})
        return Reply(id=call.id, status="waiting", content=content, pending=pending)
    told = json.loads(call.result.content)
    code = told.get("code")
    status: Literal["ok", "error", "denied"] = "ok" if code is None else "error"
    if call.denial and code != 504:
        status = "denied"
    return Reply(
        id=call.id,
        status=status,
        content=call.result.content,
        result=told.get("result"),
        code=code,
        files=call.result.files,
        edited_arguments=None if call.original_arguments is None else call.arguments,
    )


@dataclass(eq=False)
class Visit:
    opening: ev.CallOpened
    """What is appended if the call turns out to be new. Its `call` is still blank."""
    body: Tool | None = None
    """The tool with the caller's own function in it."""
    spans: VisitSpans | None = None
    call_id: str | None = None
    """Which call it is. Until `is_saved`, that may change when an append conflicts."""
    is_saved: bool = False
    alive: dict[str, bool] = field(default_factory=dict)
    """What it has found out about other holders."""
    doubted: str | None = None
    """A holder that has to be looked at before it can go on."""
    keys_known_from: int = 1
    """It has made sure that its key was not used before this event."""
    conflict: Conflict | None = None
    caller_left: bool = False

    @property
    def holder(self) -> str:
        return self.opening.holder

    def next_input(self, state: State, first_event: int) -> ev.Input | None:
        """`first_event` is where the state begins."""
        if self.call_id is None:  # it has let go of any call that was saved, and may get an unsaved one now
            self.is_saved = False
        call = self.earlier_call(state)
        self.call_id, self.doubted, self.conflict = None, None, None
        if self.caller_left:
            return None
        if call is None:
            if self.opening.key is not None and first_event > self.keys_known_from:
                return None
            self.call_id = f"{self.opening.grant}-{state.opened_calls + 1}"
            return self.opening.model_copy(update={"call": self.call_id})
        if not self._is_same(call):
            self.conflict = Conflict(
                f"The key {self.opening.key!r} belongs to a different call. Use a new key."
            )
            return None
        if call.holder and call.holder != self.holder and call.holder not in self.alive:
            self.doubted = call.holder
            return None
        self.call_id = call.id
        return ev.CallClaimed(call=call.id, holder=self.holder) if self.should_claim(state, call) else None

    def earlier_call(self, state: State) -> CallState | None:
        """Without a key, a call repeats an identical one whose result nobody has had, or is waiting for."""
        if self.call_id and self.is_saved:
            return state.calls[self.call_id]
        if self.opening.key is not None:
            return state.keys.get((self.opening.grant, self.opening.key))
        unattended = (call for call in state.uncollected.values() if not self.alive.get(call.holder or ""))
        return next((call for call in unattended if self._is_same(call)), None)

    def should_claim(self, state: State, call: CallState) -> bool:
        if call.holder:
            return self.alive.get(call.holder) is False
        if call.phase == "settled":
            return call.id in state.uncollected
        return any(state.outside_call_of(job) is call for job in state.jobs)

    def _is_same(self, call: CallState) -> bool:
        return (call.agent.grant.id, call.digest) == (self.opening.grant, self.opening.digest)


def digest_of(tool: str, arguments: str, *, outside: bool) -> str:
    """Equal for two calls that differ only in how their JSON is laid out."""
    with suppress(ValueError, RecursionError):
        arguments = json.dumps(json.loads(arguments), sort_keys=True)
    return hashlib.sha256(json.dumps([tool, arguments, outside]).encode()).hexdigest()[:24]
