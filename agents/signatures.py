"""A function's signature and docstring, read as a tool's interface."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import Field
from pydantic.fields import FieldInfo

from counterfoil.agents.annotations import options, shared
from counterfoil.agents.arguments import Input
from counterfoil.agents.callables import docstring_of, innermost, open_signature
from counterfoil.agents.context import ToolContext
from counterfoil.agents.docstrings import read_docstring
from counterfoil.agents.errors import DefinitionError, defining
from counterfoil.agents.problems import bad_arguments, problems, unknown_names
from counterfoil.agents.results import Result
from counterfoil.agents.tools import Interface, is_blank
from counterfoil.credentials import Principal
from counterfoil.credentials.subschemas import Schema

EMPTY = inspect.Parameter.empty


@dataclass(frozen=True, slots=True)
class _Argument:
    input: Input
    field: FieldInfo

    def means_omitted(self, sent: Any) -> bool:
        """Models write null for an optional argument that they don't want to give."""
        return sent is None and not self.field.is_required() and not self.input.takes_null


class Signature:
    """Reads the innermost function, under any partials and any decorators that keep `__wrapped__`."""

    def __init__(
        self, function: Callable[..., Any], returns: Any, *, skip_self: bool, open_keys: bool
    ) -> None:
        signature = open_signature(function, skip_self=skip_self)
        self.injected: list[str] = []
        self._arguments: dict[str, _Argument] = {}
        for parameter in signature.parameters.values():
            with defining(f"argument {parameter.name!r}"):
                self._add(parameter, resolve(function, parameter.annotation))
        if returns is EMPTY and (returns := resolve(function, signature.return_annotation)) is EMPTY:
            raise DefinitionError(
                "its result has no declared fields. Annotate the return type (-> None if there is no "
                "result), or give returns="
            )
        self.result = shared(Result, returns, open_keys)
        self.interface = self._describe(docstring_of(function))

    def _add(self, parameter: inspect.Parameter, annotation: Any) -> None:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                "a model passes arguments by name. Replace *args, **kwargs and '/' with names"
            )
        if annotation is EMPTY:
            raise DefinitionError("it has no type. Annotate it")
        if options(annotation) == [ToolContext]:
            self.injected.append(parameter.name)
            return
        if options(annotation) == [Principal]:
            raise DefinitionError(
                "the model would choose who that is. Take ctx: ToolContext, and use ctx.user"
            )
        if parameter.default is EMPTY:
            field = FieldInfo.from_annotation(annotation)
        else:
            field = FieldInfo.from_annotated_attribute(annotation, parameter.default)
        # Only what validates: aliases are dropped, so guards and constraints know an argument by one name.
        rules = [
            *field.metadata,
            *([Field(discriminator=field.discriminator)] if field.discriminator else []),
        ]
        annotation = Annotated[field.annotation, *rules] if rules else field.annotation
        self._arguments[parameter.name] = _Argument(shared(Input, annotation), field)

    def _describe(self, docstring: str) -> Interface:
        description, notes = read_docstring(docstring)
        properties: Schema = {}
        definitions: Schema = {}
        for name, argument in self._arguments.items():
            field = argument.field
            schema = properties[name] = dict(argument.input.schema)
            for key, definition in schema.pop("$defs", {}).items():
                if definitions.setdefault(key, definition) != definition:
                    raise DefinitionError(f"two of its arguments' types are called {key}. Rename one")
            if note := field.description or notes.get(name):
                schema["description"] = note
            if not field.is_required() and field.default_factory is None:
                try:
                    schema["default"] = argument.input.settle(field.default)
                except ValueError as error:
                    raise DefinitionError(
                        f"the default of {name!r} doesn't fit its type. Change one"
                    ) from error
        parameters: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
        if required := [name for name, argument in self._arguments.items() if argument.field.is_required()]:
            parameters["required"] = required
        if definitions:
            parameters["$defs"] = definitions
        kinds = {name: argument.input.kind for name, argument in self._arguments.items()}
        return Interface(description, parameters, kinds, self.result.fields, self.result.vouches)

    def freeze(self, sent: dict[str, Any]) -> dict[str, Any]:
        frozen = {}
        wrong = unknown_names(sent, self._arguments)
        for name, argument in self._arguments.items():
            field = argument.field
            if name in sent and not argument.means_omitted(sent[name]):
                try:
                    frozen[name] = argument.input.freeze(sent[name])
                except ValueError as error:
                    wrong += problems(error, name)
                    continue
                is_id = name.rpartition("_")[2] in ("id", "ids")
                if is_id and field.is_required() and is_blank(frozen[name]):
                    wrong.append(f"{name!r}: Input should not be blank")
            elif field.is_required():
                wrong.append(f"{name!r}: This argument is required")
            else:
                default = field.get_default(call_default_factory=True, validated_data=dict(frozen))
                frozen[name] = argument.input.settle(default)
        if wrong:
            raise bad_arguments(wrong)
        return frozen

    def thaw(self, frozen: dict[str, Any]) -> dict[str, Any]:
        if frozen.keys() != self._arguments.keys():
            raise ValueError("The checked arguments are not those that the function takes.")
        return {name: argument.input.thaw(frozen[name]) for name, argument in self._arguments.items()}


def resolve(function: Callable[..., Any], annotation: Any) -> Any:
    """One annotation, evaluated. The others may name types that exist only for a type checker."""
    if isinstance(annotation, type):
        return annotation
    holder = SimpleNamespace(__annotations__={"it": annotation})
    names = getattr(inspect.unwrap(innermost(function)), "__globals__", {})
    try:
        return get_type_hints(holder, names, include_extras=True)["it"]
    except NameError as error:
        raise DefinitionError(
            f"the annotation {annotation!r} can't be read ({error}). Define or import it at module level"
        ) from error
