"""A request to narrow a grant, from a host, an agent's definition or a parent model."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from counterfoil.credentials.constraints import Constraint
from counterfoil.credentials.model import Stored, by_key, omitted
from counterfoil.credentials.values import Point, number, show, storable


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else _not_boolean(value)


def _limit(value: object) -> Decimal:
    exact = number(value)
    if exact is None or exact < 0:
        raise ValueError("a total must be a finite number, zero or more")
    return Decimal(str(Point("number", exact).spell()))


Count = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_not_boolean)]
Constraints = Annotated[dict[str, Constraint], AfterValidator(by_key)]
Totals = Annotated[dict[str, Annotated[Decimal, BeforeValidator(_limit)]], AfterValidator(by_key)]


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Scope(Stored):
    """What to keep of a grant. Whatever is left unset stays as it is."""

    tools: tuple[str, ...] | None = omitted(None)
    arguments: Constraints = omitted({})
    """By `"order_id"`, which drops the tools that lack it unless `tools` lists them, or `"tool.order_id"`."""
    ttl: Annotated[float, Field(gt=0), BeforeValidator(_seconds)] | None = omitted(None)
    """Seconds of life."""
    depth: Count | None = omitted(None)
    max_calls: Count | None = omitted(None)
    max_tokens: Count | None = omitted(None)
    totals: Totals = omitted({})
    """The most that a numeric argument may add up to, over every tool that has it."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            tools: Iterable[str | Named] | None = None,
            arguments: Mapping[str, Constraint] = {},
            ttl: float | timedelta | None = None,
            depth: int | None = None,
            max_calls: int | None = None,
            max_tokens: int | None = None,
            totals: Mapping[str, float | Decimal | str] = {},
        ) -> None: ...

    @field_validator("tools", mode="before")
    @classmethod
    def _tool_names(cls, tools: Any) -> tuple[str, ...] | None:
        if tools is None:
            return None
        if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise ValueError('tools is a list of tool names, such as ["get_order"]')
        names: list[Any] = [tool if isinstance(tool, str) else getattr(tool, "name", None) for tool in tools]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise ValueError("each item of tools must be a tool or its name")
        return tuple(sorted(set(map(storable, names))))

    @field_validator("arguments")
    @classmethod
    def _argument_names(cls, arguments: dict[str, Constraint]) -> dict[str, Constraint]:
        for key in arguments:
            if not all(part.strip() for part in storable(key).split(".", 1)):
                raise ValueError(f'{show(key)} names no argument: write "argument" or "tool.argument"')
        return arguments

    @field_validator("totals")
    @classmethod
    def _bare_names(cls, totals: dict[str, Decimal]) -> dict[str, Decimal]:
        for name in totals:
            if not storable(name).strip() or "." in name:
                raise ValueError(
                    f'a total covers every tool, so write a name such as "amount", not {show(name)}'
                )
        return totals
