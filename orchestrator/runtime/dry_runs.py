"""What a dry fork's calls get in place of running: the results that the original run recorded."""

import json

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.errors import Gone
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.log.log import Log

NOT_RECORDED = "This is a dry run, and the original run has no result for this call."


class RecordedResults:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._by_call: dict[str, list[tuple[int, ev.CallReturned]]] | None = None
        self._given: dict[str, int] = {}

    async def result_for(self, state: State, call: CallState) -> ev.CallReturned:
        """Equal calls get their results in the recorded order from the fork's point on, then the last."""
        fork = state.request.fork
        assert fork
        if self._by_call is None:
            self._by_call = await self._read(fork.run)
            for _, made, _ in state.results:  # under an earlier driver
                self._count(_keys(made)[0])
        recorded = next(filter(None, map(self._by_call.get, _keys(call))), None)
        if not recorded:
            return ev.CallReturned(call=call.id, code=501, message=NOT_RECORDED)
        position = sum(seq <= fork.at for seq, _ in recorded) + self._count(_keys(call)[0])
        _, returned = recorded[min(position, len(recorded) - 1)]
        return returned.model_copy(update={"call": call.id})

    def _count(self, key: str) -> int:
        """Gives how many such calls there were before this one."""
        self._given[key] = self._given.get(key, 0) + 1
        return self._given[key] - 1

    async def _read(self, run_id: str) -> dict[str, list[tuple[int, ev.CallReturned]]]:
        found: dict[str, list[tuple[int, ev.CallReturned]]] = {}
        try:
            original = (await Journal.load(self._log, run_id)).state
        except Gone:
            return found
        files = Files(self._log, original.request)
        for seq, call, returned in original.results:
            returned = returned.model_copy(update={"files": files.readable(returned.files)})
            for key in set(_keys(call)):
                found.setdefault(key, []).append((seq, returned))
        return found


def _keys(call: CallState) -> list[str]:
    """As it was made. Then as the model wrote it, since a default such as a new id differs in each run."""
    forms = [call.arguments] if call.original_arguments is not None else [call.arguments, call.sent]
    return [json.dumps([call.tool, arguments], sort_keys=True) for arguments in forms]
