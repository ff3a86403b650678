"""Replay against today's code: would this run's models have been shown, and allowed, the same?"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from counterfoil.agents import ToolContext
from counterfoil.agents.toolkit import Toolkit
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.log.codec import decode, encode
from counterfoil.orchestrator.operations.recording import Recording, Walk
from counterfoil.orchestrator.operations.replay import Divergence, Replay, Replayer, verdict
from counterfoil.orchestrator.runtime.host import Host
from counterfoil.relations.evaluation import Question
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelSource


@dataclass(frozen=True, slots=True)
class Code:
    """An application as it is today."""

    toolkit: Toolkit
    catalogue: Catalogue
    model: ModelSource | None
    host: Host

    @classmethod
    def of(cls, toolkit: Toolkit, catalogue: Catalogue, model: ModelSource | None, host: Host) -> Self:
        stored = decode(encode(catalogue))  # as a run would read it back
        assert isinstance(stored, Catalogue)
        return cls(toolkit, stored, model, host)

    def model_for(self, recording: Recording) -> ModelSource | None:
        """A tenant keeps a model of its own until the application's changes."""
        return None if self.model == recording.configured else self.model


async def replay_against(recording: Recording, code: Code) -> Replay:
    return _AgainstCode(recording, code, await _instructions(recording, code)).run()


async def _instructions(recording: Recording, code: Code) -> dict[str, str]:
    """By grant, what today's instructions functions say. They are the only user code that is run."""
    functions = {name for name, spec in code.catalogue.agents.items() if spec.instructions is None}
    walk, found, context = Walk(recording), {}, recording.request.context
    for event in walk if functions else ():
        if (
            isinstance(event, ev.GrantIssued)
            and event.grant.agent in functions
            and not _is_outside(walk, event)
        ):
            ctx = ToolContext(
                user=walk.state.user,
                tenant=walk.state.tenant,
                context={} if context is None else deepcopy(context),
                run_id=recording.run_id,
            )
            try:
                async with asyncio.timeout(code.catalogue.limits.host_seconds):
                    text = await code.host.instruct(code.toolkit.agents[event.grant.agent], ctx)
            except Exception as error:
                text = f"(the instructions function failed: {error!r})"
            found[event.grant.id] = text
    return found


def _is_outside(walk: Walk, event: ev.GrantIssued) -> bool:
    """An outside agent has instructions of its own."""
    return walk.state.calls[event.call].outside if event.call else walk.state.request.gate


class _Consulted(Snapshot):
    """Notes whether anything is asked of it."""

    def __init__(self, graph: Snapshot, model: ModelSource, note: Callable[[], None]) -> None:
        super().__init__(graph.revision, model, graph.reader)
        self._note = note

    def question(self, *arguments: Any, **options: Any) -> Question:
        self._note()
        return super().question(*arguments, **options)


class _AgainstCode(Replayer):
    basis = "today's code leads to"

    def __init__(self, recording: Recording, code: Code, instructions: dict[str, str]) -> None:
        super().__init__(Walk(recording, self._today))
        self._code, self._instructions, self._model = code, instructions, code.model_for(recording)
        self._replaced_models: list[ModelSource | None] = []
        """The recorded models in whose place today's has been asked."""
        self._seen = set(_tools_seen(recording.events))
        self._reported: set[str] = set()

    def _today(self, facts: Facts) -> Facts:
        graph = facts.graph
        if self._model and _model_text(self._model) != _model_text(graph.source):
            graph = _Consulted(graph, self._model, partial(self._replaced_models.append, graph.source))
        return Facts(self._code.catalogue, graph, self._code.catalogue)

    def step(self, recorded: ev.Decision | None) -> ev.Decision | None:
        for what, was, now in self._shown(recorded):
            if was != now:
                self.report(was, now, f"{what} {'has changed' if now else 'no longer exists'}.")
        position, kept = len(self.divergences), super().step(recorded)
        if self._replaced_models and "model" not in self._reported:
            self._reported.add("model")
            old, new = ({"model": _model_text(source)} for source in (self._replaced_models[0], self._model))
            cause = Divergence(self.walk.seq, old, new, "The relation model has changed.")
            self.divergences.insert(position, cause)
        return kept

    def _shown(self, event: ev.Decision | None) -> Iterator[tuple[str, Any, Any]]:
        """The declarations that first bear on the run at this event, as they were and as they are."""
        state = self.walk.state
        both = self.walk.recording.catalogues[state.catalogue], self._code.catalogue
        if isinstance(event, ev.GrantIssued):
            call = state.calls.get(event.call or "")
            told = call.instructions if call else state.request.instructions
            name, texts = event.grant.agent, (told, self._instructions.get(event.grant.id))
            was, now = (_agent(catalogue, name, text) for catalogue, text in zip(both, texts, strict=True))
            yield f"Agent {name}", was, now
        elif isinstance(event, ev.ToolsOffered):
            for name in event.tools:
                if (old := both[0].tools.get(name)) != (new := both[1].tools.get(name)):
                    yield (
                        f"Tool {name}",
                        old and old.model_dump(mode="json"),
                        new and new.model_dump(mode="json"),
                    )
            for name, tools in event.delegates.items():
                yield f"Sub-agent {name}", _listing(both[0], name, tools), _listing(both[1], name, tools)

    def verdict(self, event: ev.Decision | None) -> dict[str, Any] | None:
        """A grant may hold tools that no model of this run was told of. Those may come and go."""
        fields = verdict(event)
        if fields and isinstance(event, ev.GrantIssued):
            tools = fields["grant"]["tools"]
            fields["grant"]["tools"] = {name: tools[name] for name in tools if name in self._seen}
        return fields

    def kept(self, recorded: ev.Decision | None, derived: ev.Decision | None) -> ev.Decision | None:
        """Go on with today's grant, so that a new tool is reported where it would be shown."""
        if isinstance(recorded, ev.GrantIssued) and isinstance(derived, ev.GrantIssued):
            return (
                derived
                if (recorded.call, recorded.grant.id) == (derived.call, derived.grant.id)
                else recorded
            )
        return recorded

    def report(self, recorded: dict[str, Any] | None, derived: dict[str, Any] | None, message: str) -> None:
        """One change would come up again at every turn."""
        if (key := repr((derived, message))) not in self._reported:
            self._reported.add(key)
            super().report(recorded, derived, message)


def _tools_seen(events: Sequence[ev.Event]) -> Iterator[str]:
    for event in events:
        if isinstance(event, ev.ToolsOffered):
            yield from event.tools
            yield from (tool for tools in event.delegates.values() for tool in tools)


def _agent(catalogue: Catalogue, name: str, instructions: str | None) -> dict[str, Any] | None:
    """Without its tools and sub-agents, which count only once they are on offer."""
    if (spec := catalogue.agents.get(name)) is None:
        return None
    fields = spec.model_dump(mode="json", exclude={"tools", "delegates"})
    return fields | {"instructions": instructions} if spec.instructions is None else fields


def _listing(catalogue: Catalogue, name: str, tools: tuple[str, ...]) -> dict[str, Any] | None:
    """What a parent's model is told of a sub-agent, and what it takes to be told."""
    if (spec := catalogue.agents.get(name)) is None:
        return None
    fields = spec.model_dump(mode="json", include={"description", "permission", "requires"})
    return fields | {"tools": {tool: [*catalogue.kinds[tool]] for tool in tools if tool in catalogue.kinds}}


def _model_text(source: ModelSource | None) -> str:
    """A model's text without its layout and its lines of comment."""
    texts = [source.text, *(text for _, text in source.modules)] if source else []
    lines = (line.strip() for text in texts for line in text.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))
