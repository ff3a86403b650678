"""Everything that a program can depend on. A line of surface.txt may be added, and never changed or removed.

`python -m tests.release.test_surface` prints today's.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

from counterfoil.orchestrator.cli import app as cli

MODULES = """
    agents agents.mcp agents.models agents.testing credentials relations store orchestrator orchestrator.web
    orchestrator.adapters.langgraph orchestrator.adapters.openai_agents orchestrator.adapters.pydantic_ai
"""
# What one package needs of another's exported class, and constructors that only the library calls.
INTERNAL = re.compile(
    r"""agents\.(Agent\.(instruct\b|load_output|output_schema|parse_output) | Related\.spec | Tool[.(:]
      | ExternalTool\.)
    | agents\.mcp\.\w+\.connect | agents\.models\.\w+\.provider | store\.Store\.(between|in_state)
    | relations\.(Graph\.(apply|at|plan) | Decision[(:])
    | orchestrator\.adapters\.\w+\.(Gate\w+\. | GatedAgent\( | Gated\((?!gate\)))  # a framework's own
    | orchestrator\.(Event\.compact | Quota\.counter
      | (Call|Divergence|Flip|Gate|Relations|Replay|Reply|Run|Stream|Update|WhatIf)[(:])
    """,
    re.VERBOSE,
)
PROTOCOLS = {"__aenter__", "__aiter__", "__bool__", "__call__"}


def ours(thing):
    return getattr(thing, "__module__", "").startswith("counterfoil.")


def function(name, made):
    """A line for each parameter, so that adding an optional one changes no other line."""
    yield f"{name}: {'async ' * inspect.iscoroutinefunction(made)}callable"
    parameters = [p for p in inspect.signature(made).parameters.values() if p.name not in ("self", "cls")]
    for position, parameter in enumerate(parameters):
        if parameter.name.startswith("_"):
            continue
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" {position}"
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = (
            "" if parameter.default is parameter.empty else f" = {parameter.default!r}" if plain else " = ..."
        )
        yield f"{name}({parameter.name}): {parameter.kind.description}{place}{default}"


def members(name, kind):
    for base in kind.__mro__[1:]:
        if issubclass(base, Exception):
            yield f"{name}: is a {base.__name__}"
    fields = {*getattr(kind, "_fields", ())}
    if issubclass(kind, BaseModel):
        fields |= {*kind.model_fields}
    elif dataclasses.is_dataclass(kind):
        fields |= {field.name for field in dataclasses.fields(kind)}
    yield from (f"{name}.{field}: field" for field in fields if not field.startswith("_"))
    if dataclasses.is_dataclass(kind) or ours(kind.__init__):
        yield from function(name, kind.__init__)
    for member in {member for base in kind.__mro__ if ours(base) for member in vars(base)} - fields:
        if member in PROTOCOLS or not member.startswith(("_", "model_")):
            value = getattr(kind, member)
            yield from (
                function(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}: attribute"]
            )


def commands(name, command):
    yield f"$ {name}"
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        need = " required" * parameter.required
        if parameter in arguments:
            yield f"$ {name} <{arguments.index(parameter)}>{' ...' * (parameter.nargs < 0)}{need}"
        else:
            value = "" if parameter.is_flag else " VALUE" + " ..." * parameter.multiple
            variable = f" or {parameter.envvar}" * bool(parameter.envvar)
            yield from (f"$ {name} {flag}{value}{need}{variable}" for flag in parameter.opts)
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", below)


def surface():
    lines = set(commands("counterfoil", typer.main.get_command(cli)))
    for path in MODULES.split():
        module = import_module(f"counterfoil.{path}")
        for export in module.__all__:
            name, thing = f"{path}.{export}", getattr(module, export)
            lines.add(name)
            if inspect.isclass(thing):
                lines.update(members(name, thing))
            elif inspect.isfunction(thing):
                lines.update(function(name, thing))
    return sorted(line for line in lines if not INTERNAL.match(line))


def test_the_public_surface_is_as_pinned():
    pinned, today = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - today) == [], "programs depend on these"
    assert sorted(today - pinned) == [], "add these to surface.txt if they are to be kept for ever"


if __name__ == "__main__":
    print("\n".join(surface()))
