"""Tuples, and the spelling of the names in them."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from counterfoil.relations.errors import InvalidRequest, InvalidTuple, quoted
from counterfoil.relations.ids import BARRED, ID, MAX_ID_CHARS, encode_id

MAX_PARAMS_BYTES = 32_768

NAME = r"[A-Za-z_][A-Za-z0-9_-]*+(?:[./][A-Za-z0-9_-]++)*+"
OBJECT = re.compile(rf"({NAME}):{ID}")
SUBJECT = re.compile(rf"({NAME}):(?:\*|{ID}(?:#({NAME}))?)")
RELATION = re.compile(NAME)
_ID_PART = re.compile(rf"[^*{BARRED}]+")


class RelationTuple(NamedTuple):
    """`subject` has `relation` on `object`, while the model's named `condition` holds, if there is one."""

    subject: str
    relation: str
    object: str
    condition: str | None = None
    params: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        text = f"{self.subject} {self.relation} {self.object}"
        if self.condition:
            text += f" with {self.condition}"
        return f"{text} {json.dumps(dict(self.params), default=str)}" if self.params else text


class PlacedTuple(RelationTuple):
    """A tuple that knows its file and line, so that whoever refuses it can say where it is."""

    place: str
    external = False  # A store file named its file, which lies outside the store file's folder.


CAUSE_WITHHELD = (
    "it can't be loaded, and a file outside the store file's folder is never quoted: "
    "to see the cause, copy it into that folder"
)
GIVEN_TWICE = "it is given twice, with different conditions: keep one"


def placed(place: str, *fields: Any) -> PlacedTuple:
    item = PlacedTuple(*fields)
    item.place = place
    return item


Triple: TypeAlias = tuple[str, str, str]
TupleLike: TypeAlias = RelationTuple | Triple | tuple[str, str, str, str, Mapping[str, Any]]


class Terms(NamedTuple):
    """What a tuple holds besides its three names. The parameters are JSON text, so nobody can alter them."""

    condition: str | None = None
    params: str = "{}"

    def on(self, subject: str, relation: str, object: str) -> RelationTuple:
        return RelationTuple(subject, relation, object, self.condition, json.loads(self.params) or None)


PLAIN = Terms()


def valid_id(text: str) -> bool:
    """May this text be an id, or part of one, without making a userset, another type or a wildcard?

    An encoded id may not: it stands for another text than itself.
    """
    return _ID_PART.fullmatch(text) is not None


def why_no_object(name: object) -> str:
    return f"{quoted(name)} is not an object: {_fault(name, 'type:id')}"


def why_no_subject(name: object) -> str:
    return f"{quoted(name)} is not a subject: {_fault(name, 'type:id, type:id#relation or type:*')}"


def _fault(name: object, form: str) -> str:
    if not isinstance(name, str) or ":" not in name:
        return f"write {form}"
    type, _, id = name.partition(":")
    if not RELATION.fullmatch(type):
        return f"{quoted(type)} is not the name of a type, which has ASCII letters, digits, '_' and '-'"
    if not id or len(id) > MAX_ID_CHARS:
        return f"an id has 1 to {MAX_ID_CHARS} characters"
    return (
        f"write {form}, where an id has no white space, control characters, '#', ':' or ',', and no '*' at "
        "its start; for other ids use counterfoil.relations.encode_id, or load files with --encode-ids"
    )


def encode_object(name: str) -> str:
    """`type:id` with its id encoded."""
    type, colon, id = name.partition(":")
    return type + colon + encode_id(id)


def encode_subject(name: str) -> str:
    """A subject with its id encoded. `type:*` stays a wildcard, and a final `#relation` makes a userset."""
    if name.partition(":")[2] == "*":
        return name
    object, _, relation = name.rpartition("#")
    if object and RELATION.fullmatch(relation):
        return f"{encode_object(object)}#{relation}"
    return encode_object(name)


def kind_of(subject: str) -> str:
    """The type restriction that a subject falls under: `user`, `user:*` or `group#member`."""
    type, _, rest = subject.partition(":")
    if "#" in rest:
        return type + rest[rest.index("#") :]
    return subject if rest == "*" else type


def aware(time: datetime, name: str) -> datetime:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise InvalidRequest(f"{name} must be a datetime with a time zone, not {quoted(time)}")
    return time


def split(item: TupleLike) -> tuple[Triple, Terms]:
    """Check a tuple's form, whatever the model."""
    if not isinstance(item, tuple | list) or not 3 <= len(item) <= 5:
        raise InvalidTuple("a tuple is (subject, relation, object) or a RelationTuple; pass a list of them")
    subject, relation, object, condition, params = (*item, None, None)[:5]
    if not isinstance(subject, str) or not SUBJECT.fullmatch(subject):
        raise InvalidTuple(why_no_subject(subject))
    if not isinstance(relation, str) or not RELATION.fullmatch(relation):
        raise InvalidTuple(f"{quoted(relation)} is not the name of a relation")
    if not isinstance(object, str) or not OBJECT.fullmatch(object):
        raise InvalidTuple(why_no_object(object))
    if condition is None and not params:
        return (subject, relation, object), PLAIN
    if not isinstance(condition, str) or not isinstance(params, Mapping | None):
        raise InvalidTuple("a conditional tuple needs the condition's name, and its parameters as a mapping")
    return (subject, relation, object), Terms(condition, params_text(params or {}))


def params_text(params: Mapping[str, Any]) -> str:
    encoder = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, default=_spelled)
    text = ""
    try:
        # Piece by piece, since a few YAML aliases can stand for gigabytes.
        for piece in encoder.iterencode(dict(params)):
            text += piece
            if len(text) > MAX_PARAMS_BYTES:
                raise InvalidTuple(f"its parameters take more than {MAX_PARAMS_BYTES:,} bytes as JSON")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidTuple(f"its parameters are not JSON data: {error}") from None
    return text


def _spelled(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{Decimal(value // timedelta(microseconds=1)) / 1_000_000:f}s"
    raise TypeError(f"{quoted(value)} is a {type(value).__name__}")


def refusal(item: object, cause: Exception) -> InvalidTuple:
    """The error for one tuple of many, which says which."""
    if isinstance(item, PlacedTuple):
        return InvalidTuple(f"{item.place}: {CAUSE_WITHHELD if item.external else cause}")
    return InvalidTuple(f"tuple {quoted(item[:3] if isinstance(item, tuple) else item)}: {cause}")
