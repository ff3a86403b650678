"""A session's conversation, put together from its runs, newest first."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from io import BytesIO
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.agents.messages import Message
from counterfoil.agents.specs import AgentSpec
from counterfoil.orchestrator.core.conversation import usable
from counterfoil.orchestrator.core.evolve import extend_history, message_json
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.log.copies import (
    LEAST_MESSAGES,
    Copies,
    Part,
    batches,
    joined,
    not_what_was_said,
    pack,
)
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.pacing import Pacer
from counterfoil.orchestrator.log.records import session_stream
from counterfoil.orchestrator.log.streams import BrokenLog, notices

PART_OVERHEAD_BYTES = 500
"""What a part takes in memory besides its messages: a tuple, two ids and two hashes."""
MOST_BYTES_AT_ONCE = 2**22
"""Of messages that are serialized with no pause, or of copies that are written in one commit."""


class History(NamedTuple):
    messages: tuple[Message, ...] = ()
    digest: str = ""
    turn: int = 0


async def read_history(log: Log, run_id: str, *, messages: bool, trusted: bool) -> History:
    """Up to and including an ended run, from the runs alone. Without `messages`, only the hash and turn."""
    history = await _Reader(log, None if messages else 0, trusted=trusted).read(run_id)
    return history if messages else history._replace(messages=())


class _Remembered(NamedTuple):
    """The end of a session, as far back as it was last needed."""

    parts: list[Part]
    turn: int | None
    """None if none of these parts has a message."""
    size_bytes: int


class Histories:
    """An ended run never changes, so the history up to it can be remembered.

    Messages are held as JSON. So their size is known, and the garbage collector has nothing to walk.
    """

    def __init__(self, log: Log, max_bytes: int) -> None:
        self._log, self._max_bytes = log, max_bytes
        self._by_last_run: OrderedDict[str, _Remembered] = OrderedDict()
        self._size_bytes = 0

    def knows(self, run_id: str) -> bool:
        """True only if this run and all before it have ended."""
        return run_id in self._by_last_run

    def remember(self, state: State) -> None:
        after = state.request.after
        had_its_turn = state.start or after is None or self.knows(after)
        if not (state.request.session and state.ending and had_its_turn) or self.knows(state.id):
            return
        lines = bytearray()
        for line in _lines(state):
            lines += line
            if len(lines) > MOST_BYTES_AT_ONCE:
                return
        earlier, turn = self._forget(after), _end_turn(state)
        self._keep([*earlier.parts, _part(state, lines)], earlier.turn if turn is None else turn)

    async def before(self, state: State, agent: AgentSpec | None) -> History:
        """As much as the agent needs of the history that its run starts from. That must have ended."""
        request = state.request
        most, to_summary = (agent.max_history, bool(agent.max_history_tokens)) if agent else (0, False)
        if not (request.after and request.user and request.session):
            return History()
        copies = Copies(self._log.streams, session_stream(request.user, request.session))
        reader = _Reader(self._log, most, self._by_last_run, copies, to_summary=to_summary)
        try:
            history = await reader.read(request.after)
            parts = reader.parts
            # The first release can't read a copy, and may still be serving a session that has only its runs.
            if len(history.messages) >= LEAST_MESSAGES and request.rules > 1:
                parts = await self._copy(parts, copies)
        except BrokenLog as error:
            if error.stream != copies.stream:
                raise
            notices.warning("Reading a session's history from its runs, and not from its copies. %s", error)
            reader = _Reader(self._log, most, to_summary=to_summary)
            history, parts = await reader.read(request.after), reader.parts
        for run_id in reader.recalled:
            self._forget(run_id)
        self._keep(parts, history.turn)
        return history

    async def _copy(self, parts: list[Part], copies: Copies) -> list[Part]:
        """Write the copies that are due. Gives the same history, with one part for each copy."""
        merged: list[Part] = []
        entries: list[db.Entry] = []
        done = size_bytes = 0
        pacer = Pacer(asyncio.Lock())
        for batch in batches(parts):
            whole = joined(parts[batch])
            merged += [*parts[done : batch.start], whole]
            done = batch.stop
            if await copies.lacks(whole.run):
                entries.append(pack(whole))
                size_bytes += len(entries[-1].body)
            if size_bytes > MOST_BYTES_AT_ONCE:
                break
            await pacer.pause()
        with suppress(db.Conflict):  # a prompt has just joined, and its run will try again
            if entries:
                await copies.add(entries, self._log.now())
            return merged + parts[done:]
        return parts

    def _keep(self, parts: list[Part], turn: int | None) -> None:
        self._forget(parts[-1].run)
        size_bytes = sum(len(part.lines) + PART_OVERHEAD_BYTES for part in parts)
        if size_bytes > self._max_bytes:
            return
        self._by_last_run[parts[-1].run] = _Remembered(parts, turn, size_bytes)
        self._size_bytes += size_bytes
        while self._size_bytes > self._max_bytes:
            self._forget(next(iter(self._by_last_run)))

    def _forget(self, run_id: str | None) -> _Remembered:
        forgotten = self._by_last_run.pop(run_id or "", _Remembered([], None, 0))
        self._size_bytes -= forgotten.size_bytes
        return forgotten


class _Reader:
    """Goes back through a session until it has `most` messages that can be sent, or with None to its start.

    With `to_summary`, it stops once it has the newest summary and the messages which that one keeps.

    It takes each part from memory, or else from a copy, or else from its run. The hash and the turn always
    come from a run, and each copy has to fit between the hashes of its neighbours.
    """

    def __init__(
        self,
        log: Log,
        most: int | None,
        memory: Mapping[str, _Remembered] = {},
        copies: Copies | None = None,
        *,
        trusted: bool = True,
        to_summary: bool = False,
    ) -> None:
        self._to_summary = to_summary
        self._log, self._most, self._memory, self._copies = log, most, memory, copies
        self._trusted, self._pacer = trusted, Pacer(asyncio.Lock())
        self._known: dict[str, Part] = {}
        self._turn: int | None = None
        self.parts: list[Part] = []
        """Those that were read, oldest first."""
        self.recalled: list[str] = []
        """The keys of `memory` that were used."""

    async def read(self, run_id: str | None) -> History:
        parts: dict[str, Part] = {}
        said: list[list[Message]] = []
        digest = needed_hash = ""
        sendable = 0
        while run_id and run_id not in parts:
            part = parts[run_id] = await self._part_ending_with(run_id, may_be_copy=bool(said))
            run_id = part.after
            if part.lines:
                self._check_fit(part.end_hash, needed_hash if said else part.end_hash)
                digest, needed_hash = digest or part.end_hash, part.start_hash
                said.append(await self._messages(part))
                for message in reversed(usable(said[-1])):
                    if message.keeps is None:
                        sendable += 1
                    elif self._to_summary and self._most is None:
                        self._most = sendable + message.keeps
                if self._most is not None and sendable >= self._most:
                    break
        else:
            self._check_fit("", needed_hash)
        self.parts = list(reversed(parts.values()))
        messages = tuple(message for messages in reversed(said) for message in messages)
        return History(messages, digest, self._turn or 0)

    def _check_fit(self, found_hash: str, needed_hash: str) -> None:
        """Runs that don't fit each other are for replay to report."""
        if found_hash != needed_hash and self._copies and self._copies.last_used:
            raise not_what_was_said(self._copies.stream, self._copies.last_used)

    async def _part_ending_with(self, run_id: str, *, may_be_copy: bool) -> Part:
        await self._pacer.pause()
        if remembered := self._memory.get(run_id):
            self.recalled.append(run_id)
            self._known.update((part.run, part) for part in remembered.parts)
            self._note_turn(remembered.turn)
        if run_id in self._known:
            return self._known[run_id]
        if may_be_copy and self._copies and (copy := await self._copies.ending_with(run_id)):
            return copy
        state = (await Journal.load(self._log, run_id, trusted=self._trusted)).state
        self._note_turn(_end_turn(state))
        lines = bytearray()
        for line in _lines(state):
            lines += line
            await self._pacer.pause()
        return _part(state, lines)

    def _note_turn(self, turn: int | None) -> None:
        if self._turn is None:
            self._turn = turn

    async def _messages(self, part: Part) -> list[Message]:
        messages = []
        for line in BytesIO(part.lines):
            messages.append(Message.model_validate_json(line))
            await self._pacer.pause()
        return messages


# A session's first run hands on the history that it was given, even if it ended before it could start.


def end_hash(state: State) -> str:
    """The hash of the session's messages after an ended run. Empty if the run added none."""
    return state.agents[ROOT].history if state.agents else reduce(extend_history, state.request.history, "")


def _end_turn(state: State) -> int | None:
    """None if the run added no message."""
    if state.agents:
        return state.agents[ROOT].turn
    return state.request.fork.turn_at_prompt if state.request.fork else None


def _lines(state: State) -> Iterator[bytes]:
    for message in state.agents[ROOT].messages if state.agents else state.request.history:
        yield message_json(message) + b"\n"


def _part(state: State, lines: bytearray) -> Part:
    start_hash = state.start.history if state.start and state.agents else ""
    return Part(state.request.after, state.id, bytes(lines), start_hash, end_hash(state), events=state.seq)
