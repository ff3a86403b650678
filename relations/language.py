"""Reads one file of OpenFGA's modelling language. The compiler checks that its names make sense."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from counterfoil.relations.errors import InvalidModel, Problem, quoted
from counterfoil.relations.rules import Combined, Computed, Direct, Inherited, Rule
from counterfoil.relations.text import pasting_hint

MAX_NESTING = 12

_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|//[^\n]*)|#[^\n]*""")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_OPERATOR = re.compile(r"(or|and|but[ \t]+not)\b(?!\xa0)")
_WORDS = {
    "_NL": "the end of the line",
    "$END": "the end of the file",
    "NAME": "a name",
    "KIND": "a type",
    "VERSION": "a version such as 1.1",
    "SCALAR": "a parameter type such as string, int or timestamp",
    "CONTAINER": "list<…> or map<…>",
    "BODY": "an expression in braces",
}


class Definition(NamedTuple):
    name: str
    line: int
    rule: Rule


class TypeBlock(NamedTuple):
    name: str
    line: int
    extends: bool
    definitions: list[Definition]


class ConditionBlock(NamedTuple):
    name: str
    line: int
    parameters: list[tuple[str, tuple[str, ...]]]  # ("tags", ("list", "string"))
    expression: str


@dataclass
class Document:
    line: int
    schema: str | None  # None in a module
    types: list[TypeBlock] = field(default_factory=list)
    conditions: list[ConditionBlock] = field(default_factory=list)


def parse(text: str, file: str = "") -> Document:
    text += "\n"
    if broken := _SURROGATE.search(text):  # a model that can't be encoded could not be stored
        line = text.count("\n", 0, broken.start()) + 1
        raise InvalidModel([Problem(file, line, f"{quoted(broken[0])} is not a character")])
    try:
        document: Any = _parser().parse(text)
    except (UnexpectedCharacters, UnexpectedToken) as error:
        raise InvalidModel([Problem(file, max(error.line, 1), _cause(error, text))]) from None
    except InvalidModel as error:
        raise InvalidModel(problem._replace(file=file) for problem in error.problems) from None
    assert isinstance(document, Document)
    return document


def _cause(error: UnexpectedCharacters | UnexpectedToken, text: str) -> str:
    ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    rest = text[error.pos_in_stream :].partition("\n")[0]
    expected = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
    if _OPERATOR.match(rest) and expected & {"_NL", "RPAR"}:
        return f"unexpected {quoted(rest)}: mix operators, or repeat `but not`, only with parentheses"
    found = _WORDS["$END"] if ended else quoted(rest) if rest else _WORDS["_NL"]
    return f"expected {' or '.join(sorted(map(_word, expected)))}, found {found}{pasting_hint(rest)}"


def _word(terminal: str) -> str:
    if terminal in _WORDS:
        return _WORDS[terminal]
    pattern = _parser().get_terminal(terminal).pattern
    return f"`{pattern.value if pattern.type == 'str' else terminal.strip('_').lower().replace('_', ' ')}`"


@cache
def _parser() -> Lark:
    return Lark.open("language.lark", rel_to=__file__, parser="lalr", transformer=_Builder())


@v_args(inline=True)
class _Builder(Transformer[Token, Document]):
    def start(self, document: Document, *blocks: TypeBlock | ConditionBlock) -> Document:
        document.types = [block for block in blocks if isinstance(block, TypeBlock)]
        document.conditions = [block for block in blocks if isinstance(block, ConditionBlock)]
        return document

    def model(self, version: Token) -> Document:
        return Document(version.line or 1, str(version))

    def module(self, name: Token) -> Document:
        return Document(name.line or 1, None)

    def type(self, extend: Token | None, name: Token, *definitions: Definition) -> TypeBlock:
        return TypeBlock(str(name), name.line or 1, extend is not None, list(definitions))

    def define(self, name: Token, rule: Rule) -> Definition:
        return Definition(str(name), name.line or 1, rule)

    def combined(self, *items: Any) -> Combined:
        operator, parts = items[1], list(items[::2])
        rule = Combined(" ".join(operator.split()), parts)
        if rule.nesting > MAX_NESTING:
            cause = f"parentheses nest more than {MAX_NESTING} deep: give a part its own relation"
            raise InvalidModel([Problem("", operator.line, cause)])
        return rule

    def direct(self, *restrictions: tuple[str, str | None]) -> Direct:
        return Direct(list(restrictions))

    def restriction(self, kind: Token, condition: Token | None) -> tuple[str, str | None]:
        return str(kind), str(condition) if condition else None

    def computed(self, relation: Token) -> Computed:
        return Computed(str(relation))

    def inherited(self, relation: Token, through: Token) -> Inherited:
        return Inherited(str(relation), str(through))

    def parameter(self, name: Token, *type: Token) -> tuple[str, tuple[str, ...]]:
        return str(name), tuple(map(str, type))

    def condition(self, name: Token, *items: Any) -> ConditionBlock:
        expression = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", items[-1][1:-1]).strip()
        return ConditionBlock(str(name), name.line or 1, list(items[:-1]), expression)
