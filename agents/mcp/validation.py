"""jsonschema's validator, with the keywords that it gets wrong or checks slowly replaced."""

import json
import re
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import regress
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.values import Unfit
from counterfoil.credentials.subschemas import Schema, nested

MAX_ERRORS = 50
MAX_MESSAGE_CHARACTERS = 300

Errors = Iterator[ValidationError]

# For one validation: by the ids of a schema and a value, that value and its first problem, if any.
_verdicts: ContextVar[dict[tuple[int, int], tuple[Any, str | None]]] = ContextVar("verdicts")


class Validator:
    """Raises DefinitionError for a schema that is invalid or refers outside itself."""

    def __init__(self, schema: Schema) -> None:
        draft: Any = validator_for(schema, default=Draft202012Validator)
        # An empty registry, or jsonschema would fetch whatever address a `$ref` names.
        registry: Registry[Any] = Registry()
        self._resolver = registry.resolver_with_root(DRAFT202012.create_resource(schema))
        try:
            draft.check_schema(schema, format_checker=_PATTERN_FORMAT)
            self._check_references(schema, set())
        except SchemaError as error:
            raise DefinitionError(f"the server's schema is not valid: {error.message[:200]}") from None
        except Unresolvable as error:
            raise DefinitionError(f"the server's schema refers to {error.ref!r}, outside itself") from None
        keywords = {
            "$ref": partial(_follow_once, draft.VALIDATORS["$ref"]),
            "additionalProperties": partial(_additional_properties, draft.VALIDATORS["additionalProperties"]),
            "multipleOf": _multiple_of,
            "pattern": _pattern,
            "patternProperties": _pattern_properties,
            "uniqueItems": _unique_items,
        }
        # Without `$schema`, or a reference to the root would bring back the plain validator.
        self._root = {key: part for key, part in schema.items() if key != "$schema"}
        self._validator = extend(draft, keywords)(self._root, registry=registry)  # type: ignore[no-untyped-call]

    def follow(self, reference: str) -> Any:
        return self._resolver.lookup(reference).contents

    def fits(self, value: Any, part: Schema) -> bool:
        """Whether a value is valid under one part of the schema."""
        return not self._errors(value, part, most=1)

    def problems(self, value: Any) -> list[Unfit]:
        found = [best_match([error]) for error in self._errors(value, self._root, most=MAX_ERRORS)]
        return [Unfit(_shortened(error.message), tuple(error.absolute_path)) for error in found]

    def _errors(self, value: Any, part: Schema, most: int) -> list[ValidationError]:
        outer = _verdicts.set({})
        try:
            return list(islice(self._validator.evolve(schema=part).iter_errors(value), most))
        finally:
            _verdicts.reset(outer)

    def _check_references(self, schema: Any, followed: set[str]) -> None:
        for part in nested(schema) if isinstance(schema, dict) else ():
            if "$ref" in part and part["$ref"] not in followed:
                followed.add(part["$ref"])
                self._check_references(self.follow(part["$ref"]), followed)


def _shortened(message: str) -> str:
    """A message begins with the value, and ends with what is wrong with it."""
    return message if len(message) <= MAX_MESSAGE_CHARACTERS else f"...{message[-MAX_MESSAGE_CHARACTERS:]}"


def _follow_once(follow: Any, validator: Any, reference: str, value: Any, schema: Schema) -> Errors:
    """Under a union that contains itself, the work would otherwise double at each level."""
    verdicts, key = _verdicts.get(), (id(schema), id(value))
    if key not in verdicts:
        errors = list(islice(follow(validator, reference, value, schema), MAX_ERRORS))
        # The value is held, so that its id is not reused.
        verdicts[key] = value, errors[0].message if errors else None
        yield from errors
    elif (problem := verdicts[key][1]) is not None:
        yield ValidationError(problem)


@lru_cache(maxsize=1024)
def _search(pattern: str) -> Callable[[str], object]:
    """A pattern's search function. JSON Schema's patterns are ECMA-262's, in its Unicode mode."""
    with suppress(regress.RegressError):
        return regress.Regex(re.sub(r"\\(.)", _strictly_escaped, pattern), "u").find
    # A server in Python may publish its own dialect, such as (?P<name>...), and one in JavaScript
    # what only the older mode takes, such as [\w-.].
    with suppress(re.error):
        return re.compile(pattern).search
    return regress.Regex(pattern).find


def _strictly_escaped(escape: re.Match[str]) -> str:
    r"""Unicode mode refuses a needless escape such as `\_`, which other dialects read as the character."""
    return f"\\x{ord(escape[1]):02x}" if escape[1] in string.punctuation else escape[0]


def _is_pattern(pattern: object) -> bool:
    return not isinstance(pattern, str) or _search(pattern) is not None


_PATTERN_FORMAT = FormatChecker(formats=())
_PATTERN_FORMAT.checks("regex", raises=regress.RegressError)(_is_pattern)


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and _search(pattern)(value) is None:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Errors:
    for name, part in value.items() if isinstance(value, dict) else ():
        for pattern, part_schema in patterns.items():
            if _search(pattern)(name) is not None:
                yield from validator.descend(part, part_schema, path=name, schema_path=pattern)


def _additional_properties(check: Any, validator: Any, allowed: Any, value: Any, schema: Schema) -> Errors:
    """jsonschema's own check, handed only the names that no pattern matches."""
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        matched = {name for name in value for pattern in patterns if _search(pattern)(name) is not None}
        value = {name: part for name, part in value.items() if name not in matched}
        schema = {"properties": schema.get("properties", {})}
    yield from check(validator, allowed, value, schema)


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Errors:
    """Numbers count as they are written. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Schema) -> Errors:
    """jsonschema's own compares every object with every other."""
    if not wanted or not isinstance(value, list):
        return
    # JSON Schema holds 1 and 1.0 equal, so they get the same text.
    items = json.loads(json.dumps(value), parse_float=_read_whole)
    if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
        yield ValidationError("the items should all differ")


def _read_whole(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
