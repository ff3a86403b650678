"""Where Temporal is. Importing this doesn't need temporalio."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from counterfoil.agents import DefinitionError

if TYPE_CHECKING:
    from temporalio.service import TLSConfig


@dataclass(frozen=True)
class Temporal:
    """For `Orchestrator(temporal=...)`, when an address is not enough. Every process needs the same."""

    address: str
    _: KW_ONLY
    namespace: str = "default"
    task_queue: str | None = None
    """By default it is named for the store. Applications that share a store need one each."""
    tls: "bool | TLSConfig | None" = field(default=None, repr=False)
    """By default it is on if there is an API key."""
    api_key: str | None = field(default=None, repr=False)
    takeover_seconds: float = 10
    """How long a worker may be silent before its runs go to another."""

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or not self.address or {"/", "@"} & set(self.address):
            raise DefinitionError('temporal= takes an address such as "host:7233", or Temporal(address, ...)')
        if self.task_queue is not None and not 0 < len(self.task_queue.encode()) <= 200:
            raise DefinitionError("task_queue= takes a name of 1 to 200 bytes")
        if not 1 <= self.takeover_seconds <= 120:  # the most that Temporal allows a workflow task
            raise DefinitionError("takeover_seconds= takes a number from 1 to 120")
