"""The gate, as an outside agent's program uses it."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

from counterfoil.agents.calls import to_text
from counterfoil.agents.external import ExternalTool
from counterfoil.agents.messages import ToolDefinition
from counterfoil.agents.specs import DELEGATE
from counterfoil.agents.tools import Tool
from counterfoil.agents.values import nests_deeper
from counterfoil.credentials import Scope
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.requests import definitions
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden
from counterfoil.orchestrator.log.codec import storable
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.run import Run, describe
from counterfoil.orchestrator.runtime.gates.driver import GateDriver
from counterfoil.orchestrator.runtime.gates.holders import Holders
from counterfoil.orchestrator.runtime.gates.spans import VisitSpans
from counterfoil.orchestrator.runtime.gates.visits import Outcome, Reply, Visit, digest_of
from counterfoil.orchestrator.runtime.host import outside_tools
from counterfoil.orchestrator.runtime.prompts import Prompt, read_prompt, take_files
from counterfoil.orchestrator.runtime.services import Services
from counterfoil.orchestrator.runtime.telemetry import tracer_of

MAX_NAME_CHARACTERS = 256
"""Of a key, and of a tool's name."""
E = TypeVar("E", bound=ev.Input)
T = TypeVar("T")


class Gate:
    """One outside agent's way to its tools. It comes from `Orchestrator.open`, or from `delegate`."""

    run_id: str
    grant: str

    def __init__(self, services: Services, holders: Holders, driver: GateDriver, grant: str) -> None:
        self._services, self._holders, self._driver = services, holders, driver
        self._limits = driver.access.catalogue.limits
        self._files = Files(services.log, driver.journal.state.request)
        self.run_id, self.grant = driver.journal.state.id, grant

    def __repr__(self) -> str:
        return f"<Gate {self.grant} of run {self.run_id}>"

    async def tools(self, *, external: bool = True) -> list[ToolDefinition]:
        """What to show the model now. `external=False` leaves out the tools that need a `run=`."""
        shown = await self._driver.append(ev.ToolsRequested(grant=self.grant), self._offered)
        return [each for each in shown if external or not self.is_external(each.name)]

    def is_external(self, name: str) -> bool:
        """Whether this is an `ExternalTool`, whose body the caller brings."""
        return isinstance(self._services.toolkit.tools.get(name), ExternalTool)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        key: str | None = None,
        run: Callable[..., Any] | None = None,
    ) -> Reply:
        """Have a call judged, logged and run. `arguments` may be the model's own JSON text.

        The same `key` again gives the recorded reply, or runs the call if it has been approved since.
        `run` is the body of an `ExternalTool`, and gets the checked arguments as keywords.
        """
        outcome = await self._attend(name, self._as_text(arguments), key, body=self._body(name, run))
        return replace(outcome.reply, files=self._files.readable(outcome.reply.files))

    async def delegate(
        self, agent: str, *, scope: Scope | None = None, task: str = "", key: str | None = None
    ) -> "Gate":
        """A narrower gate, for a sub-agent of the caller's own. The same `key` again gives the same one."""
        if not isinstance(scope, Scope | None):
            raise BadRequest("scope= takes a Scope(...).")
        narrowing = scope.model_dump(mode="json") if scope else {}
        asked = self._as_text({"agent": agent, "task": task or "(not given)", **narrowing})
        outcome = await self._attend(DELEGATE, asked, key, outside=True)
        if outcome.child is None:
            raise Forbidden(f"The delegation to {agent} is denied: {outcome.why_denied}.")
        return Gate(self._services, self._holders, self._driver, outcome.child)

    async def prompt(self, prompt: Prompt) -> None:
        """Record the user's next message, whose own words make targets known."""
        outside_tools("speak for the user")
        if self.grant != ROOT:
            raise BadRequest(
                "Only the first agent hears from the user. Give a sub-agent's task to `delegate`."
            )
        text, own_words, files = read_prompt(prompt)
        self._check_size(text, self._limits.max_prompt_bytes, "A prompt", "max_prompt_bytes")
        files = await take_files(files, self._limits)
        if not self._driver.journal.state.ending:
            await self._files.save(files)
        prompted = self._storable(ev.UserPrompted(prompt=text, own_words=own_words, files=files))
        if await self._driver.append(prompted, lambda state: state.ending):
            raise Conflict(f"Run {self.run_id} has ended. Open a gate with another run_id.")

    async def finish(self, output: Any = None) -> Run:
        """End this agent and those below it, and deny their waiting calls. The first's end is the run's."""
        text = self._as_text({"grant": self.grant, "output": output})
        self._check_size(text, self._limits.max_reply_bytes, "An answer", "max_reply_bytes")
        if nests_deeper(output, self._limits.max_nesting):
            raise BadRequest(f"An answer may be nested at most {self._limits.max_nesting} deep.")
        await self._driver.append(self._storable(ev.AgentFinished.model_validate_json(text)), lambda _: None)
        journal = await Journal.load(self._services.log, self.run_id)
        return describe(journal.state, journal.events, {}, self._files)

    def _offered(self, state: State) -> tuple[ToolDefinition, ...]:
        agent = state.agents[self.grant]
        if agent.ending:
            return ()
        return definitions(state, agent, self._services.log.catalogues[state.catalogue])

    async def _attend(
        self, name: str, arguments: str, key: str | None, *, body: Tool | None = None, outside: bool = False
    ) -> Outcome:
        for text in (name,) if key is None else (name, key):
            if not isinstance(text, str) or not 0 < len(text) <= MAX_NAME_CHARACTERS:
                raise BadRequest(
                    f"A tool's name, and a key, is text of 1 to {MAX_NAME_CHARACTERS} characters."
                )
        self._check_size(arguments, self._limits.max_reply_bytes, "A call's arguments", "max_reply_bytes")
        opening = ev.CallOpened(
            call="",
            grant=self.grant,
            tool=name,
            arguments=arguments,
            digest=digest_of(name, arguments, outside=outside),
            key=key,
            holder=self._holders.new(),
            outside=outside,
        )
        tracer = tracer_of(self._services)
        spans = VisitSpans(tracer, self._services, self._driver.journal) if tracer else None
        return await self._driver.attend(Visit(self._storable(opening), body, spans))

    def _body(self, name: str, run: Callable[..., Any] | None) -> Tool | None:
        tool = self._services.toolkit.tools.get(name) if isinstance(name, str) else None
        if run is None or tool is None:  # an undeclared tool is denied, and logged
            return None
        if not isinstance(tool, ExternalTool) or not callable(run):
            raise BadRequest(f"run= takes a function, and is for an ExternalTool. Leave it out for {name}.")
        return tool.with_body(run, copy_context())

    def _as_text(self, value: Mapping[str, Any] | str | None) -> str:
        try:
            return value if isinstance(value, str) else to_text({} if value is None else value)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRequest(f"A gate takes JSON data: {error}") from None

    def _check_size(self, text: str, most: int, what: str, limit: str) -> None:
        if len(text) > most or len(text.encode(errors="replace")) > most:
            raise BadRequest(f"{what} may take at most {most} bytes (Limits.{limit}).")

    def _storable(self, event: E) -> E:
        return storable(event, self._driver.access.keys.redact)


async def read_state(gate: Gate, read: Callable[[State], T]) -> T:
    """Look at a gate's run as it stands in the log. This is not exported."""
    return await gate._driver.append(None, read)
