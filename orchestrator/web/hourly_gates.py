"""Which gate a request goes to, when its caller has no session.

A caller has one gate an hour. A call that repeats one whose result is still owed, such as one that waited
for an approval, goes to the earlier gate that has it. All of this is read from the log, so replicas agree.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from counterfoil import store as db
from counterfoil.credentials import Principal
from counterfoil.orchestrator.app import Orchestrator, dispatcher_of
from counterfoil.orchestrator.errors import Forbidden, Unavailable
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.log.records import RUNS
from counterfoil.orchestrator.operations.search import passing_over_damage
from counterfoil.orchestrator.runtime.gates.gate import Gate, read_state
from counterfoil.orchestrator.web.gate_ids import PREFIX, GateId, hour_of, parse, short_hash

RECHECK_SECONDS = 1.0
"""For this long, read-only calls reuse the choice of a gate. The gate itself checks each afresh."""
RETRY_SECONDS = 10
"""A gate that failed, as it does for a user who may not use its agent, is replaced no sooner."""
KEPT_CALLERS = 1_000
MAX_GATES_AN_HOUR = 500
"""Of one caller. Each new scope opens a gate, and every request lists them."""


class Entrance(NamedTuple):
    """The arguments of `Orchestrator.open` that a request gives."""

    user: Principal | None
    client: str
    agent: str


class _Earlier(NamedTuple):
    head: db.Head
    owed: frozenset[str]
    """The digests of the calls whose results nobody has had."""


@dataclass
class _Choice:
    """What this process last found out about one caller's gates."""

    gate: Gate | None = None
    earlier: Mapping[str, _Earlier] = field(default_factory=dict)
    """Their other open gates, by run id."""
    hour: str = ""
    oldest_open_hour: str = ""
    """No gate of an earlier hour is open, so those need not be listed again."""
    checked_at: float = -math.inf
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def owing(self, digest: str) -> str | None:
        return next((run_id for run_id, gate in self.earlier.items() if digest in gate.owed), None)


class HourlyGates:
    def __init__(self, app: Orchestrator) -> None:
        self._app, self._services = app, dispatcher_of(app).services
        self._log = self._services.log
        self._choices: OrderedDict[Entrance, _Choice] = OrderedDict()

    async def for_listing(self, entrance: Entrance) -> Gate:
        """Never an old choice, since the user's permissions decide what is shown."""
        return await self._current(entrance, self._choice(entrance), max_age_seconds=0)

    async def for_call(self, entrance: Entrance, digest: str, *, read_only: bool) -> Gate:
        """A write never goes by an old choice: another gate may have just begun the same one."""
        choice = self._choice(entrance)
        max_age_seconds = RECHECK_SECONDS if read_only and not choice.owing(digest) else 0
        gate = await self._current(entrance, choice, max_age_seconds)
        if run_id := choice.owing(digest):
            return await self._app.open(**entrance._asdict(), run_id=run_id)
        return gate

    def _choice(self, entrance: Entrance) -> _Choice:
        choice = self._choices[entrance] = self._choices.get(entrance) or _Choice()
        self._choices.move_to_end(entrance)
        if len(self._choices) > KEPT_CALLERS:
            self._choices.popitem(last=False)
        return choice

    async def _current(self, entrance: Entrance, choice: _Choice, max_age_seconds: float) -> Gate:
        oldest = time.monotonic() - max_age_seconds
        async with choice.lock:
            if choice.gate and choice.checked_at > oldest and choice.hour == hour_of(self._log.now()):
                return choice.gate
            began, choice.checked_at = time.monotonic(), -math.inf
            choice.gate = await self._choose(entrance, choice)
            choice.checked_at = began
            return choice.gate

    async def _choose(self, entrance: Entrance, choice: _Choice) -> Gate:
        user, client, agent = entrance
        caller = short_hash(16, user and (user.tenant, user.id), client, agent)
        permissions = await self._permissions(entrance)
        choice.hour = hour_of(self._log.now())
        # A replica whose clock is behind may still open a gate of the hour before.
        listed = await self._list(caller, min(choice.oldest_open_hour, hour_of(self._log.now() - 3600)))
        for id, info in listed.items():
            if info.state == "cancelled" and id.hour >= choice.hour:  # under whichever permissions
                raise Forbidden(f"This client's access was stopped for the rest of the hour, in run {id}.")
        access = await self._services.write_access()
        # The key tells this log's gates from those of another orchestrator in the same process.
        authority = short_hash(8, sorted(permissions), access.digest, access.keys.kid)
        first = GateId(caller, choice.hour, authority, 1)
        newest = max((id for id in listed if id.stem == first.stem), default=None)
        if newest is None:
            if sum(id.hour == choice.hour for id in listed) >= MAX_GATES_AN_HOUR:
                raise Forbidden(f"A client may open {MAX_GATES_AN_HOUR} gates an hour. Keep to one scope.")
            gate = await self._open(entrance, first)
        else:
            gate = await self._reopen(entrance, newest, listed[newest], choice.gate, permissions)
        choice.earlier = {
            str(id): await self._read_earlier(str(id), info.head, choice.earlier)
            for id, info in listed.items()
            if info.state == "open" and str(id) != gate.run_id
        }
        choice.oldest_open_hour = min([first, *(id for id in listed if str(id) in choice.earlier)]).hour
        return gate

    async def _permissions(self, entrance: Entrance) -> frozenset[str]:
        if entrance.user is None:
            return frozenset()
        wanted = self._services.catalogue.permissions(entrance.agent)
        user = await self._services.host.held(entrance.user, wanted)
        if user is None:
            raise Unavailable("The permission source gave no answer. Try again.")
        return user.permissions

    async def _list(self, caller: str, first_hour: str) -> dict[GateId, db.StreamInfo]:
        """The caller's gates from that hour on, oldest first."""
        prefix = f"{RUNS}{PREFIX}{caller}-"
        found = await self._log.store.between(prefix + first_hour, prefix + "~")
        return {id: info for info in found if (id := parse(info.name.removeprefix(RUNS)))}

    async def _reopen(
        self,
        entrance: Entrance,
        id: GateId,
        info: db.StreamInfo,
        kept: Gate | None,
        permissions: frozenset[str],
    ) -> Gate:
        """Or the next one, if this has ended or has lost a permission which the user now has again."""
        if info.state == "failed" and self._log.now() - info.created_at < RETRY_SECONDS:
            return await self._open(entrance, id)
        if info.state == "open":
            gate = kept if kept and kept.run_id == str(id) else await self._open(entrance, id)
            if await read_state(
                gate, lambda state: all(map(state.holds, permissions)) and not state.withheld
            ):
                return gate
        return await self._open(entrance, id._replace(number=id.number + 1))

    async def _open(self, entrance: Entrance, id: GateId) -> Gate:
        return await self._app.open(**entrance._asdict(), run_id=str(id))

    async def _read_earlier(self, run_id: str, head: db.Head, known: Mapping[str, _Earlier]) -> _Earlier:
        if run_id in known and known[run_id].head == head:
            return known[run_id]
        with passing_over_damage():
            state = (await GateJournal.load_recent(self._log, run_id)).state
            return _Earlier(head, frozenset(call.digest for call in state.uncollected.values()))
        return _Earlier(head, frozenset())
