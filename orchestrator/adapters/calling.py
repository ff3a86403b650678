"""Takes a framework's call through a gate, with the framework's own function as its body."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from counterfoil.agents import ToolError
from counterfoil.orchestrator import Gate, Reply
from counterfoil.orchestrator.runtime.gates.gate import MAX_NAME_CHARACTERS

PAUSED = "The framework paused this call. If it is resumed, it is judged again as a new one."
PAUSED_CODE = 307


@dataclass
class Call:
    """One call by the framework's model."""

    gate: Gate
    name: str
    arguments: Mapping[str, Any] | str
    origin: tuple[str | None, ...]
    """Equal when the call is resumed, and never otherwise. A model's ids won't do: it reuses them."""
    run: Callable[[dict[str, Any]], Awaitable[Any]] | None = None
    """Runs the framework's tool on the judged arguments, and gives what the model would read."""
    pauses: tuple[type[Exception], ...] = ()
    """What a function raises in order to be run again when the framework is resumed."""
    signals: tuple[type[Exception], ...] = ()
    """What it raises to steer the framework in other ways. These are no faults, so no operator is told."""

    def __post_init__(self) -> None:
        self.times_paused = 0
        self._returned: tuple[Any, Any] | None = None
        """The function's value, and the same as JSON."""
        self._raised: Exception | None = None

    async def reply(self) -> Reply:
        """Raises what the function raised, once that is in the log."""
        name = self.name[:MAX_NAME_CHARACTERS] or "?"  # whatever a model makes up is denied, and logged
        while True:
            reply = await self.gate.call(
                name, self.arguments, key=self._key(), run=self._body if self.run else None
            )
            if self._raised:
                raise self._raised
            if reply.code != PAUSED_CODE or PAUSED not in reply.content:
                return reply
            self.times_paused += 1

    def result(self, reply: Reply) -> Any:
        """The function's own value, which may be an image, if the gate passed all of it on."""
        if self._returned and reply.edited_arguments is None:
            value, as_json = self._returned
            if as_json == reply.result:
                return value
        return for_model(reply)

    def _key(self) -> str:
        """It covers the arguments, so that edited ones are a new call and inherit no approval."""
        identity = [self.origin, self.times_paused, self.name, self.arguments]
        return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:32]

    async def _body(self, /, **arguments: Any) -> Any:
        assert self.run
        try:
            value = await self.run(arguments)
        except ToolError:
            raise
        except Exception as error:
            self._raised = error
            if isinstance(error, self.pauses):
                raise ToolError(PAUSED, PAUSED_CODE) from error
            if isinstance(error, self.signals):
                raise ToolError(f"The function raised {type(error).__name__}.") from error
            raise
        as_json = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)
        self._returned = value, as_json
        return as_json


async def log_attempt(call: Call) -> None:
    """Log a call that the framework will reject by itself, because its model was not shown the tool."""
    # A tool that has been granted since is left alone, or it would run without the model hearing of it.
    if all(definition.name != call.name for definition in await call.gate.tools()):
        await call.reply()


def for_model(reply: Reply) -> Any:
    """The result, with word of it if an approver changed the arguments."""
    return reply.result if reply.edited_arguments is None else reply.content
