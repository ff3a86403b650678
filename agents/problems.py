"""Telling a model, or a developer, what is wrong with a value."""

from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from counterfoil.agents.errors import ToolError

MAX_PROBLEMS = 5


def problems(error: ValueError, *prefix: str) -> list[str]:
    """Each place that is wrong, with what it should be. The values themselves are left out."""
    if isinstance(error, ValidationError):
        found = [(item["loc"], item["msg"]) for item in error.errors(include_url=False, include_input=False)]
    else:
        found = [(getattr(error, "path", ()), str(error))]
    places = [(".".join(map(str, (*prefix, *path))), problem) for path, problem in found]
    return [f"{place[:100]!r}: {problem}" if place else problem for place, problem in places]


def summary(found: list[str]) -> str:
    more = len(found) - MAX_PROBLEMS
    return "; ".join(found[:MAX_PROBLEMS]) + (f"; and {more} more." if more > 0 else ".")


def explain(error: ValueError) -> str:
    return summary(problems(error))


def unknown_names(sent: Iterable[str], known: Mapping[str, object]) -> list[str]:
    takes = ", ".join(known) or "none"
    return [f"{name[:100]!r}: No such argument (it takes {takes})" for name in sent if name not in known]


def too_deep(max_nesting: int) -> ToolError:
    return ToolError(f"The arguments may be nested at most {max_nesting} deep.")


def bad_arguments(found: list[str]) -> ToolError:
    return ToolError(f"Fix the arguments and call again. {summary(found)}")
