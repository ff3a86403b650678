"""The base of this package's stored models."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def omitted(default: T) -> T:
    """A field that is left out of the JSON while it has its default."""
    field: T
    if isinstance(default, dict):
        field = Field(default_factory=dict, exclude_if=lambda value: not value)  # type: ignore[assignment]
    else:
        field = Field(default=default, exclude_if=lambda value: value == default)
    return field


def by_key(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Equal mappings must be stored as equal bytes."""
    return {key: mapping[key] for key in sorted(mapping)}
