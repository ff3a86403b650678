"""The replies that are arriving in this process. The log gets each one only when it is whole."""

import asyncio
from collections.abc import Iterator
from io import SEEK_END, StringIO
from typing import Literal
from weakref import WeakValueDictionary

from counterfoil.agents.messages import Emit
from counterfoil.orchestrator.core.state import AgentState, Job

Kind = Literal["text", "reasoning"]
KINDS: tuple[Kind, ...] = ("reasoning", "text")


class LiveRun:
    """A run's driver writes here, and its watchers read, each at its own pace."""

    def __init__(self) -> None:
        self.was_watched = False
        """It stays set, so that the model goes on streaming while a page reloads."""
        self.watchers: set[asyncio.Event] = set()
        self._replies: dict[str, tuple[Job | None, dict[Kind, StringIO]]] = {}

    def begin_reply(self, agent: AgentState) -> Emit:
        texts = {kind: StringIO() for kind in KINDS}
        self._replies[agent.grant.id] = agent.job, texts

        def keep(kind: Kind, piece: str) -> None:
            texts[kind].seek(0, SEEK_END)
            texts[kind].write(piece)
            for watcher in self.watchers:
                watcher.set()

        return keep

    def replies(self) -> Iterator[tuple[Job, Kind, StringIO]]:
        """Each agent's latest attempt, which the log may show to be over."""
        for job, texts in list(self._replies.values()):
            for kind, text in texts.items():
                if job:
                    yield job, kind, text


class LiveRuns:
    """Each is forgotten when its driver and its watchers have gone."""

    def __init__(self) -> None:
        self._runs: WeakValueDictionary[str, LiveRun] = WeakValueDictionary()

    def of(self, run_id: str) -> LiveRun:
        return self._runs.setdefault(run_id, LiveRun())
