"""What a what-if supposes: today's code, another model, tuples added or removed, permissions withheld."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from counterfoil.credentials import Principal
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.checks import TRIAL_PERMISSION
from counterfoil.orchestrator.core.facts import Facts
from counterfoil.orchestrator.errors import BadRequest
from counterfoil.orchestrator.events import Lookups
from counterfoil.orchestrator.operations.code import Code
from counterfoil.orchestrator.operations.recording import Recording
from counterfoil.relations import InvalidTuple
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelLike, ModelSource, compiled, read_model
from counterfoil.relations.tuples import Triple, TupleLike, split


class Changes:
    def __init__(
        self,
        code: Code | None = None,
        model: ModelLike | None = None,
        add: Iterable[TupleLike] = (),
        remove: Iterable[TupleLike] = (),
        without: str | Iterable[str] = (),
        *,
        catalogue: Catalogue | None = None,
    ) -> None:
        """`catalogue` stands in for the code's own or, with no code, for each run's."""
        self.code, self.catalogue = code, catalogue or (code.catalogue if code else None)
        self.without = frozenset([without] if isinstance(without, str) else without)
        self._model = None if model is None else read_model(model)
        self._add = {split(item)[0]: item for item in add}
        self._remove = {split(item)[0] for item in remove}
        self._admitted: dict[ModelSource | None, list[TupleLike]] = {}
        # A misspelt change would flip nothing, and so pass for a safe one.
        self._idle: dict[str | Triple, str] = {
            name: f"No tool, agent or approval asks for the permission {name!r}. Check its spelling."
            for name in self.without - {EVERYTHING, TRIAL_PERMISSION}
        }
        for triple in *self._add, *self._remove:
            self._idle[triple] = (
                f"No relation model has a place for `{' '.join(triple)}`. Check its spelling."
            )

    def require_effect(self) -> None:
        """Once runs have been judged: every change must have made sense for at least one of them."""
        if self._idle:
            raise BadRequest(next(iter(self._idle.values())))

    def apply_to(self, recording: Recording) -> bool:
        """False for a run of another application that shares the log."""
        return self.catalogue is None or recording.request.agent in self.catalogue.agents

    def facts_for(self, recording: Recording) -> Callable[[Facts], Facts]:
        code, catalogue = self.code, self.catalogue
        model = self._model or (code.model_for(recording) if code else None)

        @lru_cache(maxsize=1)
        def graph(revision: int) -> Snapshot:
            base = recording.graphs.at(revision)
            return base.altered(model=model, add=self._admit(model or base.source), remove=self._remove)

        def alter(facts: Facts) -> Facts:
            current, previous = catalogue or facts.catalogue, catalogue or facts.previous
            return Facts(current, graph(facts.graph.revision), previous)

        return alter

    def _admit(self, source: ModelSource | None) -> list[TupleLike]:
        """History has had several models. As in the graph, a tuple counts under those that allow it."""
        if source not in self._admitted:
            model, self._admitted[source] = compiled(source), []
            for triple, item in self._add.items():
                try:
                    model.admit([item])
                except InvalidTuple as error:
                    if triple in self._idle and source:
                        self._idle[triple] = f"Can't add {error}."
                else:
                    self._admitted[source].append(item)
                    self._idle.pop(triple, None)
            for triple in self._remove:
                if triple[1] in model.types.get(triple[2].partition(":")[0], ()):
                    self._idle.pop(triple, None)
        return self._admitted[source]

    def permissions(self, recording: Recording) -> set[str]:
        """All that the run's code, then or today, asks for."""
        catalogues = [*recording.catalogues.values(), *([self.catalogue] if self.catalogue else [])]
        known = {name for catalogue in catalogues for name in _asked_for(catalogue) if name}
        for name in known & self.without:
            self._idle.pop(name, None)
        return known | {TRIAL_PERMISSION}

    def user(self, user: Principal, known: set[str], also: Iterable[str]) -> Principal:
        held = {*user.permissions, *also}
        if self.without and EVERYTHING in held - self.without:
            held = (held | known) - {EVERYTHING}
        return Principal(user.id, held - self.without, user.tenant)

    def lookups(self, lookups: Lookups) -> Lookups:
        return {key: tuple(t for t in found if t[:3] not in self._remove) for key, found in lookups.items()}


def _asked_for(catalogue: Catalogue) -> Iterator[str | None]:
    yield from (agent.permission for agent in catalogue.agents.values())
    for tool in catalogue.tools.values():
        yield from (tool.permission, tool.approval.permission if tool.approval else None)
