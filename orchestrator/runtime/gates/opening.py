"""Opening a gate, for the first time or again, and the gates that this process has in memory."""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from counterfoil import store as db
from counterfoil.agents.files import File
from counterfoil.credentials.principal import tenant_of
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden, NotFound, Unavailable
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.runtime import asking
from counterfoil.orchestrator.runtime.gates.driver import GateDriver
from counterfoil.orchestrator.runtime.gates.gate import Gate
from counterfoil.orchestrator.runtime.gates.holders import Holders
from counterfoil.orchestrator.runtime.host import outside_tools
from counterfoil.orchestrator.runtime.prompts import take_files
from counterfoil.orchestrator.runtime.services import Services

KEPT_GATES = 256
"""How many stay in memory after their callers have let go of them. Another is read from its summary."""
MAX_CLIENT_CHARACTERS = 256


class Gates:
    def __init__(self, services: Services) -> None:
        self._services, self._holders = services, Holders(services.log.store)
        self._drivers: WeakValueDictionary[str, GateDriver] = WeakValueDictionary()
        self._recent: OrderedDict[str, GateDriver] = OrderedDict()
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._closed = False

    async def open(self, request: ev.RunRequested, client: str | None) -> Gate:
        outside_tools("open a gate")
        if client is not None and not (isinstance(client, str) and 0 < len(client) <= MAX_CLIENT_CHARACTERS):
            raise BadRequest(f"client= takes text of 1 to {MAX_CLIENT_CHARACTERS} characters.")
        files = await take_files(request.files, self._services.catalogue.limits)
        request = request.model_copy(update={"gate": True, "client": client, "files": files})
        request = await self._completed(request)
        async with self._loading.setdefault(request.run, asyncio.Lock()):
            driver, is_new = self._drivers.get(request.run), False
            if driver is None:
                driver, is_new = await self._load_or_create(request, files)
            self._keep(driver)
        gate = Gate(self._services, self._holders, driver, ROOT)
        if not is_new:
            await self._reopen(driver, request, files)
        return gate

    def notify(self, state: State) -> None:
        """A command has been appended to a run."""
        if driver := self._drivers.get(state.id):
            driver.poke(state)

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(driver.close() for driver in list(self._drivers.values())))
        await self._holders.close()

    async def _completed(self, request: ev.RunRequested) -> ev.RunRequested:
        services, access = self._services, await self._services.write_access()
        access.keys.refresh()
        await self._holders.announce()
        await services.tenants.use(tenant_of(request.user))
        request = await asking.about_request(services, request)
        if request.unanswered:  # a gate lives long, and would hold no permission for all that time
            raise Unavailable("The permission source gave no answer, so no gate was opened. Try again.")
        return storable(request.model_copy(update={"catalogue": access.digest}), access.keys.redact)

    async def _load_or_create(
        self, request: ev.RunRequested, files: tuple[File, ...]
    ) -> tuple[GateDriver, bool]:
        log, access = self._services.log, await self._services.write_access()
        journal, is_new = None, False
        while journal is None:
            try:
                journal = await GateJournal.load_recent(log, request.run)
            except NotFound:
                journal = await self._create(request, files)
                is_new = journal is not None
        if not journal.state.request.gate:
            raise Conflict(f"The run id {request.run} is taken by a run that is no gate. Use a new one.")
        if is_new and (ending := journal.state.ending):
            raise Forbidden(ending.message)
        if self._closed:
            raise Conflict("This orchestrator is closing. Open the gate in another.")
        return GateDriver(self._services, access, journal, self._holders), is_new

    async def _create(self, request: ev.RunRequested, files: tuple[File, ...]) -> GateJournal | None:
        """None if another process was first."""
        log = self._services.log
        appends = await Files(log, request).appends(files)
        revision = await log.tenant(tenant_of(request.user)).refresh()
        now = log.now()  # one time for both inputs, since the index dates a run by its first append
        journal = GateJournal(log, request.model_copy(update={"at": now}))
        journal.begin(revision)
        self._services.advice.consider(journal)
        if not journal.state.ending:
            journal.feed(ev.GateOpened(catalogue=request.catalogue), now, revision)
        try:
            await journal.commit(*(() if journal.state.ending else appends))
        except db.Conflict:
            return None
        return journal

    def _keep(self, driver: GateDriver) -> None:
        run_id = driver.journal.state.id
        self._drivers[run_id] = self._recent[run_id] = driver
        self._recent.move_to_end(run_id)
        if len(self._recent) > KEPT_GATES:
            self._recent.popitem(last=False)

    async def _reopen(self, driver: GateDriver, request: ev.RunRequested, files: tuple[File, ...]) -> None:
        """The user may have lost permissions since it was first opened, and can't gain any."""
        first = driver.journal.state.request
        if _identity(first) != _identity(request):
            raise Conflict(
                f"The run id {request.run} is taken by a gate of another user, agent, scope or client. "
                "Use a new one."
            )
        withheld, ending = await driver.append(None, lambda state: (state.withheld, state.ending))
        if not ending and (lost := self._lost_permissions(first, request) - withheld):
            opened = ev.GateOpened(catalogue=request.catalogue, withheld=tuple(sorted(lost)))
            ending = await driver.append(opened, lambda state: state.ending)
        if not ending and (request.prompt or files):
            await Files(self._services.log, first).save(files)
            prompted = ev.UserPrompted(
                prompt=request.prompt, own_words=request.own_words, files=request.files
            )
            ending = await driver.append(prompted, lambda state: state.ending)
        if ending:
            if ending.status == "completed":
                raise Conflict(f"Run {request.run} has finished. Open a gate with another run_id.")
            raise Forbidden(f"Run {request.run} has ended. {ending.message}")

    def _lost_permissions(self, first: ev.RunRequested, now: ev.RunRequested) -> set[str]:
        if first.user is None or now.user is None:
            return set()
        wanted = self._services.catalogue.permissions(now.agent)
        return {name for name in wanted if first.user.has(name) and not now.user.has(name)}


def _identity(request: ev.RunRequested) -> object:
    user = request.user and (request.user.id, request.user.tenant)
    return user, request.agent, request.scope, request.client
