"""What the orchestrator needs of a tool, whatever stands behind it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from counterfoil.agents import access
from counterfoil.agents.access import Approval, Related, Requires
from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import DefinitionError, ToolError, defining
from counterfoil.agents.problems import bad_arguments, too_deep
from counterfoil.agents.results import UNLIMITED, ResultLimits
from counterfoil.agents.specs import DELEGATE, ToolSpec, VouchSpec, template_fields
from counterfoil.agents.values import nests_deeper
from counterfoil.credentials import Kind
from counterfoil.credentials.subschemas import nested

MAX_NESTING = 100
"""The most that `Limits.max_nesting` can be."""


@dataclass(frozen=True, slots=True)
class Interface:
    """A tool's side of its spec; the rest is who may call it."""

    description: str
    parameters: dict[str, Any]
    kinds: dict[str, Kind]
    result_fields: tuple[str, ...] = ()
    vouches: tuple[VouchSpec, ...] = ()


class Tool:
    """Something a model can call. Make one with `@tool`.

    A subclass supplies `interface`, `coerce`, `invoke` and `project`. Declarations are checked at
    start-up, by `spec`, and not here: a method's permission may still come from its class.
    """

    blocking = False
    """If true, `invoke` does the work and needs a thread. Otherwise it returns an awaitable."""

    def __init__(
        self,
        name: str,
        *,
        permission: str | None = None,
        requires: Requires = None,
        public: bool = False,
        read_only: bool = False,
        idempotent: bool = False,
        approval: Approval | None = None,
        timeout: float | timedelta | None = None,
        open_keys: bool = False,
    ) -> None:
        self.name = name
        self.permission = permission
        self.requires = access.each(requires)
        self.public = public
        self.read_only = read_only
        self.idempotent = idempotent
        self.approval = approval
        self.open_keys = open_keys
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @property
    def identity(self) -> object:
        """Equal for two objects that are the same tool, which agents may then share."""
        return id(self)

    def interface(self) -> Interface:
        raise NotImplementedError

    def coerce(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Every argument as plain JSON, defaults included. Raises a ToolError that says what to fix."""
        raise NotImplementedError

    def invoke(self, frozen: dict[str, Any], ctx: ToolContext) -> Any:
        """Run on exactly these values, leaving `frozen` as it is."""
        raise NotImplementedError

    def project(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        """The declared fields of a result, as JSON. Raises TooLarge, or another error if it doesn't fit."""
        raise NotImplementedError

    async def project_on_loop(self, value: Any, limits: ResultLimits = UNLIMITED) -> Any:
        """`project`, for a caller that must not hold up the event loop."""
        return self.project(value, limits)

    def freeze(self, arguments: dict[str, Any], max_nesting: int = MAX_NESTING) -> dict[str, Any]:
        """The values that are checked, logged and run on."""
        if not isinstance(arguments, dict):
            raise ToolError("Send the arguments as one JSON object, with each under its name.")
        try:
            frozen = self.coerce(arguments)
        except RecursionError:
            raise too_deep(max_nesting) from None
        # A list or an object that was sent as text was not counted when the arguments were parsed.
        if nests_deeper(frozen, max_nesting):
            raise too_deep(max_nesting)
        for related in self.requires:
            for name in template_fields(related.object):
                if is_blank(frozen.get(name)):
                    raise bad_arguments([f"{name!r}: Input should not be blank"])
        return frozen

    def spec(self) -> ToolSpec:
        """The declaration as data. Raises DefinitionError if it can't be run safely."""
        with defining(f"Tool {self.name!r}"):
            self._check_options()
            interface = self.interface()
            approval = None if self.approval is None else access.approval_spec(self.approval, interface.kinds)
            spec = ToolSpec(
                name=self.name,
                description=interface.description,
                parameters=interface.parameters,
                kinds=interface.kinds,
                permission=self.permission,
                requires=access.related_specs(self.requires, interface.kinds),
                public=self.public,
                read_only=self.read_only,
                idempotent=self.idempotent,
                approval=approval,
                result_fields=interface.result_fields,
                open_keys=self.open_keys,
                vouches=interface.vouches,
            )
            _check_ids(spec)
            return spec

    def guarded(self, guards: Sequence[Related]) -> Self:
        """A copy that also requires these relations, and so is not public."""
        guarded = copy(self)
        guarded.requires = (*self.requires, *(guard for guard in guards if guard not in self.requires))
        guarded.public = False
        return guarded

    def _check_options(self) -> None:
        access.check_name(self.name)
        if self.name == DELEGATE:
            raise DefinitionError("that name is reserved for delegation. Give another with name=")
        for option in ("public", "read_only", "idempotent", "open_keys"):
            if not isinstance(getattr(self, option), bool):
                raise DefinitionError(f"{option}= takes True or False")
        if self.permission is not None:
            access.check_permission(self.permission)
        restricted = self.permission is not None or bool(self.requires)
        if self.public and restricted:
            raise DefinitionError(
                "it is both public and restricted. Remove public=True, or permission= and requires="
            )
        if not self.public and not restricted:
            raise DefinitionError(
                "it doesn't say who may use it. Give permission= or requires=, or else public=True"
            )
        if self.timeout is not None:
            access.seconds(self.timeout, "timeout")


class ToolSource(ABC):
    """Tools that can only be listed at start-up, such as a server's."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Sequence[Tool]]:
        """Entered once when the orchestrator starts, and left when it stops."""


def _check_ids(spec: ToolSpec) -> None:
    for related in (*spec.requires, *(spec.approval.requires if spec.approval else ())):
        for name in template_fields(related.object):
            parts = nested(spec.parameters["properties"][name])
            # As decimals, 7 and 7.0 would be one row and two objects, of which only one is blocked.
            no_id = spec.kinds[name] in ("number", "decimal", "boolean")
            if no_id or any("properties" in part for part in parts):
                raise DefinitionError(
                    f"the argument {name!r} can't be the id in {related.object!r}. "
                    "Make it text, an integer or a list of those"
                )


def is_blank(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_blank, value))
    return isinstance(value, str) and not value.strip()
