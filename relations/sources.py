"""A model as it is stored, and how it is read from text, JSON or files."""

import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import TypeAlias
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field

from counterfoil.relations.errors import InvalidFile, InvalidModel, Problem, quoted
from counterfoil.relations.model import Model
from counterfoil.relations.text import InvalidJson, line_of, parse_json, read_text, read_yaml

MODEL_SUFFIXES = (".fga", ".openfga", ".mod")

logger = logging.getLogger("counterfoil")


def empty(value: object) -> bool:
    return not value


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ModelSource(Stored):
    """A model's text, or the name and text of each of its modules. This is a stored format."""

    text: str = Field(default="", exclude_if=empty)
    modules: tuple[tuple[str, str], ...] = Field(default=(), exclude_if=empty)


ModelLike: TypeAlias = str | Path | ModelSource


@lru_cache(maxsize=64)
def compiled(source: ModelSource | None) -> Model:
    """Cached, since every tenant usually has the same model."""
    if source is None:
        return Model()
    from counterfoil.relations.compiler import compile_model  # Its libraries are slow to import.

    return compile_model(source.modules or [("", source.text)], modular=bool(source.modules))


def read_model(model: ModelLike) -> ModelSource:
    """Read and check a model: its text or JSON, a file of either, or an fga.mod."""
    if isinstance(model, ModelSource):
        compiled(model)
        return model
    if isinstance(model, str):
        if "\n" not in model and model.endswith((*MODEL_SUFFIXES, ".json")):
            raise InvalidModel([Problem("", 1, f"this is a file's name: pass Path({quoted(model)})")])
        return model_from_text(model.removeprefix("\ufeff").replace("\r\n", "\n"))
    if model.suffix.lower() == ".mod":
        modules = tuple((name, read_text(model.parent / name)) for name in module_names(model))
        return _checked(
            ModelSource(modules=modules),
            lambda problem: problem._replace(file=str(model.parent / problem.file)),
        )
    return model_from_text(read_text(model), str(model))


def model_from_text(text: str, file: str = "", lines_above: int = 0) -> ModelSource:
    """`file` and `lines_above` say where the text stands, for errors and warnings."""
    if text.lstrip().startswith("{"):
        return _model_from_json(text, file, lines_above)
    return _checked(
        ModelSource(text=text), lambda problem: Problem(file, problem.line + lines_above, problem.cause)
    )


def _model_from_json(text: str, file: str, lines_above: int) -> ModelSource:
    from counterfoil.relations.json_model import as_lines

    try:
        lines = as_lines(parse_json(text))
    except InvalidJson as error:
        raise InvalidModel([Problem(file, error.line + lines_above, error.cause)]) from None
    except InvalidModel as error:
        raise InvalidModel(problem._replace(file=file) for problem in error.problems) from None

    def locate(problem: Problem) -> Problem:
        part = lines[problem.line - 1].part
        return Problem(
            file, 0, problem.cause if problem.cause.startswith(part) else f"{part}: {problem.cause}"
        )

    return _checked(ModelSource(text="".join(f"{line.text}\n" for line in lines)), locate)


def _checked(source: ModelSource, locate: Callable[[Problem], Problem]) -> ModelSource:
    """The source keeps no path, so that it is equal wherever it was read. `locate` gives its problems one."""
    try:
        model = compiled(source)
    except InvalidModel as error:
        raise InvalidModel(map(locate, error.problems)) from None
    for warning in model.warnings:
        logger.warning("%s", locate(warning))
    return source


def module_names(path: Path) -> list[str]:
    manifest = read_yaml(path)
    if not isinstance(manifest, dict) or manifest.get("schema") != "1.2":
        raise InvalidFile(f"{path}, line {line_of(manifest, 'schema')}: an fga.mod needs `schema: '1.2'`")
    names = manifest.get("contents")
    if not isinstance(names, list) or not names:
        raise InvalidFile(
            f"{path}, line {line_of(manifest, 'contents')}: `contents` must list the .fga files"
        )
    for index, name in enumerate(names):
        # Read as a Windows path, which knows both separators and drive letters.
        spelling = PureWindowsPath(unquote(name) if isinstance(name, str) else "")
        if spelling.suffix != ".fga" or spelling.anchor or ".." in spelling.parts:
            cause = f"{quoted(name)} must be a .fga file in this folder or below it"
            raise InvalidFile(f"{path}, line {line_of(manifest, 'contents', index)}: {cause}")
    return [name.replace("\\", "/") for name in names]
