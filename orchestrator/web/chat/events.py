"""A thread as the protocol's events. Each response begins with a snapshot, so a client needs no cursor."""

import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass

import anyio
from ag_ui import core as ag
from pydantic_core import to_jsonable_python

from counterfoil.orchestrator.core.state import ROOT
from counterfoil.orchestrator.operations.conversations import Said
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.runtime.updates import Update
from counterfoil.orchestrator.web.chat.interrupts import interrupts_of
from counterfoil.orchestrator.web.chat.messages import OUR_MESSAGE, shown
from counterfoil.orchestrator.web.chat.threads import Threads

HOLD_SECONDS = 60
"""How long a response waits for someone else's answer. The client then asks, and is authenticated, again."""


@dataclass(frozen=True)
class Following:
    threads: Threads
    asked: ag.RunAgentInput
    approval_url: str | None
    drive: Callable[[str], None]

    async def events(self, run: Run | None, said: list[Said]) -> AsyncGenerator[ag.BaseEvent, None]:
        """The run is always read before the transcript, so the last snapshot has all that it said."""
        app, thread = self.threads.app, self.asked.thread_id
        may_hold = any(entry.payload is None for entry in self.asked.resume or ())
        yield ag.RunStartedEvent(
            thread_id=thread, run_id=self.asked.run_id, protocol_version=ag.PROTOCOL_VERSION
        )
        if run and run.status == "waiting":  # it goes on if what it waited for has expired
            self.drive(run.id)
            run = await app.wait(run.id)
        while True:
            said = await self.threads.read_again(thread, said)
            messages = shown(said, self.threads.endpoint)
            yield ag.MessagesSnapshotEvent(messages=messages)
            if run and run.status in ("queued", "running"):
                cursor = next((each.cursor for each in reversed(said) if each.run_id == run.id), None)
                progress = Progress(messages)
                self.drive(run.id)
                async with aclosing(app.watch(run.id, after=cursor)) as updates:
                    async for update in updates:
                        for event in progress.events(update):
                            yield event
                for event in progress.close():
                    yield event
            elif run and run.status == "waiting" and may_hold:
                with anyio.move_on_after(HOLD_SECONDS):
                    await app.wait_for_change(run)
            else:
                break
            run, may_hold = await app.get(run.id), False
        yield await self._last_event(run)

    async def _last_event(self, run: Run | None) -> ag.BaseEvent:
        if run and run.status == "failed":
            return ag.RunErrorEvent(message="The assistant could not answer.", code=run.reason)
        last = ag.RunFinishedEvent(thread_id=self.asked.thread_id, run_id=self.asked.run_id)
        if run and run.status == "waiting":
            interrupts = await interrupts_of(self.threads, run, self.approval_url)
            last.outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif run and run.status == "cancelled":
            last.outcome = ag.RunFinishedCancelledOutcome()
        else:
            last.outcome = ag.RunFinishedSuccessOutcome()
            last.result = to_jsonable_python(run.output) if run else None
        return last


class Progress:
    """The first agent's text, and a step for each tool at work. The next snapshot replaces the text."""

    def __init__(self, messages: list[ag.Message]) -> None:
        self._messages = list(messages)
        self._message_id: str | None = None
        self._pieces: list[str] = []
        self._calls: dict[str, set[str | None]] = {}
        """By tool, since two steps of one name can't be open at once."""

    def events(self, update: Update) -> Iterator[ag.BaseEvent]:
        if update.grant == ROOT:
            if update.type == "text":
                yield from self._text(update.text)
            elif update.type == "retry" and self._message_id:
                yield from self._end_message()
                self._messages.pop()
                yield ag.MessagesSnapshotEvent(messages=self._messages)
            elif update.type != "reasoning":
                yield from self._end_message()
        tool = update.tool or ""
        if update.type == "tool_started":
            if tool not in self._calls:
                yield ag.StepStartedEvent(step_name=tool)
            self._calls.setdefault(tool, set()).add(update.call)
        elif update.type == "tool_finished" and tool in self._calls:
            self._calls[tool].discard(update.call)
            if not self._calls[tool]:
                del self._calls[tool]
                yield ag.StepFinishedEvent(step_name=tool)

    def close(self) -> Iterator[ag.BaseEvent]:
        yield from self._end_message()
        for tool in self._calls:
            yield ag.StepFinishedEvent(step_name=tool)

    def _text(self, piece: str) -> Iterator[ag.BaseEvent]:
        if self._message_id is None:
            self._message_id, self._pieces = OUR_MESSAGE + secrets.token_hex(8), []
            yield ag.TextMessageStartEvent(message_id=self._message_id, role="assistant")
        self._pieces.append(piece.encode(errors="replace").decode())  # JSON can't carry half a character
        yield ag.TextMessageContentEvent(message_id=self._message_id, delta=self._pieces[-1])

    def _end_message(self) -> Iterator[ag.BaseEvent]:
        if self._message_id:
            self._messages.append(ag.AssistantMessage(id=self._message_id, content="".join(self._pieces)))
            yield ag.TextMessageEndEvent(message_id=self._message_id)
            self._message_id = None
