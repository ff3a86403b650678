"""Where a call may be aimed without an approval: at what the user named, or a trusted field did."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from pydantic import GetJsonSchemaHandler
from pydantic_core import CoreSchema

from counterfoil.agents.errors import DefinitionError
from counterfoil.credentials.subschemas import Schema, nested

VOUCHES = "x-vouches"
"""The note that `Vouches` adds to a result's schema, which is never stored or shown."""


@dataclass(frozen=True)
class Vouches:
    """Marks a result's field as one that no outsider or model can write: `Annotated[str, Vouches("email")]`.

    Its values become known targets of that kind, for the rest of the session.
    """

    kind: str

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Schema:
        described = handler(schema)
        if handler.mode != "serialization":  # the same type may be an argument's, where it means nothing
            return described
        check_kind(self.kind)
        for part in nested(described):
            if part.get("type") in ("string", "integer"):
                part[VOUCHES] = [*part.get(VOUCHES, ()), self.kind]
            elif part.get("type") not in ("array", "null") and "anyOf" not in part:
                raise DefinitionError(
                    f"{self!r} can mark only text, an integer or a list of those. Put it on such a field"
                )
        return described


@dataclass(frozen=True)
class Known:
    """In `Approval(unless=...)`: the argument is in the user's own words, or a field vouches for it.

    With `prompt=False` only a field will do. That is for ids, which any number in a prompt would match.
    """

    kind: str
    _: KW_ONLY
    prompt: bool = True


@dataclass(frozen=True, repr=False)
class Quoted:
    """A part of a prompt that the user didn't write, such as a pasted mail. It makes no target known."""

    text: str

    def __repr__(self) -> str:
        # Without the text, which in an f-string would pass for the user's own words.
        return "Quoted(...)"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> NoReturn:
        raise DefinitionError(
            "Quoted can't be a model's field. Give a list as the prompt: [model, Quoted(text)]"
        )


def check_kind(kind: object) -> None:
    if not isinstance(kind, str) or not kind or kind != kind.strip():
        raise DefinitionError(
            f"{kind!r} is no kind of target. Name one, as in Vouches('email') and Known('email')"
        )
