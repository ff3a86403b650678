"""What one revision changes. These are stored formats: a field may be added, but never altered."""

from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, TypeAlias
from urllib.parse import unquote

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from counterfoil.relations.errors import InvalidFile, InvalidModel, Problem, quoted
from counterfoil.relations.model import Model
from counterfoil.relations.text import line_of, read_text, read_yaml
from counterfoil.relations.tuples import Triple

MAX_LOAN_DEPTH = 25


def empty(value: object) -> bool:
    return not value


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ModelSource(Stored):
    """A model as it was written: its text, or the name and text of each of its modules."""

    text: str = Field(default="", exclude_if=empty)
    modules: tuple[tuple[str, str], ...] = Field(default=(), exclude_if=empty)


class Loan(Stored):
    """`lender` lends `relation` on `object` to `borrower`, who may pass it on over `depth` further hops."""

    lender: str
    borrower: str
    relation: str
    object: str
    expires: AwareDatetime
    depth: int = Field(default=0, ge=0, le=MAX_LOAN_DEPTH, exclude_if=empty)
    # The lender had only borrowed it, so this loan is withdrawn with the loans that it came from.
    onward: bool = Field(default=False, exclude_if=empty)

    def __str__(self) -> str:
        what = f"{self.lender} lent {self.relation} on {self.object} to {self.borrower}"
        return f"{what} until {self.expires.isoformat()}, depth {self.depth}"


_Written: TypeAlias = Annotated[
    Triple | tuple[str, str, str, str, dict[str, Any]], Field(union_mode="left_to_right")
]


class Change(Stored):
    """One atomic step. Its parts take effect in the order of these fields."""

    at: AwareDatetime | None = Field(default=None, exclude_if=empty)
    model: ModelSource | None = Field(default=None, exclude_if=empty)
    delete: tuple[Triple, ...] = Field(default=(), exclude_if=empty)
    # (subject, relation, object), followed by the condition and its parameters if there is one
    write: tuple[_Written, ...] = Field(default=(), exclude_if=empty)
    # (lender, borrower, relation, object), the whole cascade included
    withdraw: tuple[tuple[str, str, str, str], ...] = Field(default=(), exclude_if=empty)
    lend: tuple[Loan, ...] = Field(default=(), exclude_if=empty)


ModelLike: TypeAlias = str | Path | ModelSource


@lru_cache(maxsize=64)
def compiled(source: ModelSource | None) -> Model:
    """Cached, since every tenant usually has the same model."""
    if source is None:
        return Model()
    from counterfoil.relations.compiler import compile_model

    return compile_model(source.modules or [("", source.text)], modular=bool(source.modules))


def read_model(model: ModelLike) -> ModelSource:
    """Read and check a model: its text, a .fga file or an fga.mod."""
    if isinstance(model, ModelSource):
        return checked(model)
    if isinstance(model, str):
        if "\n" not in model and model.endswith((".fga", ".mod")):
            raise InvalidModel([Problem("", 1, f"this is a file's name: pass Path({quoted(model)})")])
        return checked(ModelSource(text=model.removeprefix("\ufeff").replace("\r\n", "\n")))
    if model.suffix.lower() == ".mod":
        modules = tuple((name, read_text(model.parent / name)) for name in module_names(model))
        return checked(ModelSource(modules=modules), model.parent)
    return checked(ModelSource(text=read_text(model)), model)


def checked(source: ModelSource, place: Path | None = None, lines_above: int = 0) -> ModelSource:
    """The source keeps no path, so that it is equal wherever it was read. Its errors get one here."""
    try:
        compiled(source)
    except InvalidModel as error:
        raise InvalidModel(
            Problem(str(place / file) if place else file, line + lines_above, cause)
            for file, line, cause in error.problems
        ) from None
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
