"""Reads text and YAML files so that an error can name its line."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from counterfoil.relations.errors import InvalidFile, quoted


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
        raise InvalidFile(f"{path}: it holds NUL bytes, as UTF-16 text does; save the file as UTF-8")
    return text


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
        hint = "; indent with spaces, not tabs" if "\t" in "".join(text.split("\n")[line - 1 : line]) else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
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
