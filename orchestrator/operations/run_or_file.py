"""Whether a caller's text names a run in the log, or an exported file."""

import os
from pathlib import Path

from counterfoil import store as db
from counterfoil.orchestrator.log.journal import checked_id
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RUNS


class RunId(str):
    """Text that is known to name a run, even if a file has the same name."""


def is_file(source: str | os.PathLike[str]) -> bool:
    """Whether this names an exported file, whatever runs there are. No run's id holds a slash."""
    if isinstance(source, os.PathLike):
        return True
    if isinstance(source, RunId):
        return False
    return "/" in checked_id(source) or os.path.isfile(source)  # noqa: PTH113 (it never raises)


async def run_or_path(source: str | os.PathLike[str], log: Log | None) -> str | Path:
    """Text may mean either. A file that exists wins, and a run wins over a file that doesn't."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else checked_id(source)
    is_run = log is not None and await log.store.head(RUNS + name) != db.EMPTY
    return Path(name) if is_file(source) or (name.endswith(".json") and not is_run) else name
