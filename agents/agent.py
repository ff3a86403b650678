"""An agent: a model, what it is told, and what it may reach."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from counterfoil.agents import threads
from counterfoil.agents.access import Requires, each
from counterfoil.agents.arguments import Input
from counterfoil.agents.callables import is_async, open_signature
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.leniency import read_json
from counterfoil.agents.messages import Message, Model
from counterfoil.agents.problems import explain
from counterfoil.credentials import Principal, Scope

Models = Model | str | Sequence[Model | str]
Instructions = str | Callable[..., str | Awaitable[str]]

_FENCED = re.compile(r"```[A-Za-z]*+(.*)```", re.DOTALL)


def wants_deps(instructions: Instructions) -> bool:
    """A parameter of that name with a default is the function's own affair."""
    try:
        found = None if isinstance(instructions, str) else open_signature(instructions).parameters.get("deps")
    except ValueError:  # compiled code may have no signature
        return False
    return found is not None and found.default is found.empty


@dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """Holds no state of any run, so one instance serves every user."""

    name: str
    _: KW_ONLY
    model: Models | None = None
    """An adapter, or `openai:NAME` or `anthropic:NAME`, or a list of those to fall back on in order.

    Without one, it can only be opened as a gate.
    """
    instructions: Instructions = ""
    """Text, or a function of `(user, context)` or `(user, context, deps)`. A sync one runs in a thread."""
    description: str = ""
    """What a parent's model reads when it chooses a sub-agent."""
    tools: Sequence[object] = ()
    """Tools, groups of tools (instances or classes) and tool sources."""
    delegates: Sequence["Agent | str"] = ()
    permission: str | None = None
    requires: Requires = None
    scope: Scope | None = None
    """The most that this agent is ever granted."""
    output: Any = None
    """The type of its answer, if that isn't text."""
    max_history: int | None = None
    """The most messages of a session's earlier runs that a request holds."""
    max_history_tokens: int | None = None
    """The most that a request's messages take, by an estimate. Older ones are replaced by a summary."""
    asks: bool = False
    """It may put a question to the user. The run waits for the answer."""
    checks: Sequence[Callable[[Message, ToolContext], Awaitable[None] | None]] = ()
    """Each sees every prompt and answer of this agent, and may raise `Refuse` or `SendBack`."""

    def __post_init__(self) -> None:
        for option in ("tools", "delegates", "checks"):
            given = getattr(self, option)
            if isinstance(given, str | set | frozenset) or not hasattr(given, "__iter__"):
                raise DefinitionError(f"Agent {self.name!r}: {option}= takes a list")
            object.__setattr__(self, option, tuple(given))
        object.__setattr__(self, "requires", each(self.requires))
        if self.output is str:
            object.__setattr__(self, "output", None)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    async def instruct(
        self,
        user: Principal | None,
        context: Any,
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = threads.in_thread,
        deps: Any = None,
    ) -> str:
        if isinstance(self.instructions, str):
            return self.instructions
        extra = {"deps": deps} if wants_deps(self.instructions) else {}
        make = partial(self.instructions, user, context, **extra)
        made = make() if is_async(self.instructions) else await in_thread(make)
        text = await made if inspect.isawaitable(made) else made
        if not isinstance(text, str):
            raise TypeError(
                f"The instructions of agent {self.name!r} returned {type(text).__name__}, not text."
            )
        return text

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return None if self.output is None else self._output.schema

    def parse_output(self, text: str) -> Any:
        """The answer as JSON data. Raises ValueError with a message for the model."""
        if self.output is None:
            return text
        fenced = _FENCED.fullmatch(text.strip())
        try:
            sent = read_json(fenced[1] if fenced else text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"That is not JSON ({error}). Answer with only JSON that fits the schema."
            ) from None
        try:
            return self._output.freeze(sent, drop_unknown_fields=True)
        except RecursionError:
            raise ValueError(
                "That is nested too deeply. Answer with only JSON that fits the schema."
            ) from None
        except ValueError as error:
            raise ValueError(f"Answer again, with only JSON that fits the schema. {explain(error)}") from None

    def load_output(self, value: Any) -> Any:
        """The typed object for what `parse_output` returned. Validators don't run a second time."""
        return value if self.output is None else self._output.thaw(value)

    @cached_property
    def _output(self) -> Input:
        return Input(self.output)
