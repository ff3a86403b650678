"""Reads text, JSON and YAML so that an error can name its line."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from counterfoil.relations.errors import InvalidFile, quoted

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidFile(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFile(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    if not text.strip():  # more likely an export that failed than nothing to load
        raise InvalidFile(f"{path}: the file is empty")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidFile(f"{path}, line {line}: it holds a NUL byte, as UTF-16 does; save the file as UTF-8")
    return text


def pasting_hint(text: str) -> str:
    """What to add to a syntax error in text that was copied from a web page or a chat."""
    if "```" in text:
        return "; remove the Markdown fence (```)"
    if "\xa0" in text:
        return "; replace the no-break space (U+00A0) with a plain one"
    return ""


class InvalidJson(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line = line
        self.cause = cause


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{quoted(key)} is given twice")
        mapping[key] = value
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid_json(error, text, line=1) from None


def read_json_items(path: Path) -> Iterator[tuple[int, Any]]:
    """The line and value of each item of a list. JSON Lines is read as a list without the brackets."""
    text = read_text(path).rstrip()
    in_brackets = text.lstrip().startswith("[")
    position = text.index("[") + 1 if in_brackets else 0
    ending = "]" if in_brackets else ""
    line, counted_to = 1, 0
    while True:
        position = _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        if position == len(text) - len(ending) and text.endswith(ending):
            return
        line += text.count("\n", counted_to, position)
        counted_to = position
        try:
            value, position = _JSON.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            fault = _invalid_json(error, text, line)
            raise InvalidFile(f"{path}, line {fault.line}: {fault.cause}") from None
        yield line, value


def _invalid_json(error: ValueError | RecursionError, text: str, line: int) -> InvalidJson:
    """`line` is where the value starts, for the errors that have no place of their own."""
    if isinstance(error, RecursionError):
        return InvalidJson(line, "this JSON is nested too deeply")
    if not isinstance(error, json.JSONDecodeError):
        return InvalidJson(line, str(error))
    return InvalidJson(error.lineno, f"this is not valid JSON: {_json_fault(error, text)}")


def _json_fault(error: json.JSONDecodeError, text: str) -> str:
    rest = text[error.pos :].strip()
    if not rest:
        return "it ends too early"
    if rest.startswith(("//", "/*", "#")):
        return "remove the comment"
    after_comma = rest.removeprefix(",").lstrip()  # Python 3.13 points at the comma, and 3.11 past it
    if after_comma.startswith(("]", "}")) and text.rstrip().removesuffix(after_comma).rstrip().endswith(","):
        return f"remove the comma before {after_comma[0]}"
    if rest.startswith(("'", "\u201c", "\u201d")):
        return f'write " in place of {rest[0]}'
    near = text[error.pos : error.pos + 3]
    return f"{error.msg.removesuffix(' at')} at column {error.colno}{pasting_hint(near)}"


class _Mapping(dict[Any, Any]):
    __slots__ = ("lines",)
    lines: dict[Any, int]


class _Sequence(list[Any]):
    __slots__ = ("lines",)
    lines: dict[Any, int]


def line_of(data: Any, *path: str | int) -> int:
    """The line of the value at `path` in what `read_yaml` gave, or of the nearest that encloses it."""
    line = 1
    for key in path:
        if not isinstance(data, _Mapping | _Sequence) or key not in data.lines:
            break
        line, data = data.lines[key], data[key]  # type: ignore[index]
    return line


def read_yaml(path: Path) -> Any:
    import yaml

    text = read_text(path)
    try:
        return yaml.load(text, _loader())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        # The parser often notices a fault only on the line after it.
        nearby = "\n".join(text.split("\n")[max(line - 2, 0) : line])
        hint = "; indent with spaces, not tabs" if "\t" in nearby else pasting_hint(nearby)
        raise InvalidFile(f"{path}, line {line}: this is not valid YAML: {cause}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidFile(f"{path}: this is not valid YAML: {quoted(str(error))}") from None


@cache
def _loader() -> Any:
    import yaml

    def mapping(loader: Any, node: yaml.MappingNode) -> Iterator[_Mapping]:
        data = _Mapping()
        data.lines = {}
        yield data
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in data.lines:  # PyYAML would silently keep the last
                    raise yaml.MarkedYAMLError(
                        None, None, f"{quoted(key.value)} is given twice", key.start_mark
                    )
                data.lines[key.value] = key.start_mark.line + 1
        data.update(loader.construct_mapping(node))
        data.lines = {key: line for key, line in data.lines.items() if key in data}

    def sequence(loader: Any, node: yaml.SequenceNode) -> Iterator[_Sequence]:
        data = _Sequence()
        data.lines = {index: item.start_mark.line + 1 for index, item in enumerate(node.value)}
        yield data
        data.extend(loader.construct_sequence(node))

    # OpenFGA reads YAML 1.2, where NO, 12:30 and a date are text. PyYAML's own rules are those of 1.1.
    base = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    loader: Any = type("Loader", (base,), {"yaml_implicit_resolvers": {}})
    for tag, pattern in {
        "null": r"~|null|Null|NULL|",
        "bool": r"true|True|TRUE|false|False|FALSE",
        "int": r"[-+]?(?:0|[1-9][0-9]*)",
        "float": r"[-+]?(?:[0-9]*\.[0-9]+|[0-9]+\.|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?",
        "merge": r"<<",
    }.items():
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z"), None)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    loader.add_constructor("tag:yaml.org,2002:seq", sequence)
    return loader
