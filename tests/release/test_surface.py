"""Everything that a program can depend on. A line of surface.txt may be added, and never changed or removed.

`python -m tests.release.test_surface` prints today's.
"""

import dataclasses
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Blocking, Orchestrator
from counterfoil.orchestrator.cli import app as cli
from counterfoil.orchestrator.web import OIDC, SignIn, service

MODULES = """
    agents agents.mcp agents.models agents.testing credentials relations store orchestrator orchestrator.web
    orchestrator.adapters.langgraph orchestrator.adapters.openai_agents orchestrator.adapters.pydantic_ai
"""
# What only the library uses: members that one package needs of another, constructors, and the console's
# own forms and data.
INTERNAL = re.compile(
    r"""agents\.(Agent\.(instruct\b|load_output|output_schema|parse_output) | Related\.spec | Tool[.(:]
      | ExternalTool\. | Message\.keeps)
    | agents\.mcp\.\w+\.connect | agents\.models\.\w+\.provider
    | store\.Store\.(all_in_states|any_event_has|between|feed|in_state|last_with|wait_for_change|watch)
    | relations\.(Graph\.(apply|at|plan) | Decision[(:]) | .*\.(list_objects|list_users|reach)\(\)\.of\b
    | orchestrator\.adapters\.\w+\.(Gate\w+\. | GatedAgent\( | Gated\((?!gate\)))  # a framework's own
    | orchestrator\.(Event\.compact | Quota\.counter | Orchestrator\.erase\(\)\.(groups|idle_since)
      | (Blocking|Call|Divergence|Flip|Gate|Question|Relations|Replay|Reply|Run|Stream|Update|WhatIf)[(:])
    | orchestrator\.Orchestrator\.relations\.(?!tenant)  # pinned as Relations
    | POST\ /console | GET\ /console/(assets|sign-in|runs/{}/data|{})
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
    """All but the constructor, which a program can call only if the class is exported."""
    for base in kind.__mro__[1:]:
        if issubclass(base, Exception):
            yield f"{name}: is a {base.__name__}"
    fields = {*getattr(kind, "_fields", ())}
    if issubclass(kind, BaseModel):
        fields |= {*kind.model_fields}
    elif dataclasses.is_dataclass(kind):
        fields |= {field.name for field in dataclasses.fields(kind)}
    else:
        fields |= inspect.get_annotations(kind).keys() - vars(kind).keys()
    yield from (f"{name}.{field}: field" for field in fields if not field.startswith("_"))
    for member in {member for base in kind.__mro__ if ours(base) for member in vars(base)} - fields:
        if member in PROTOCOLS or not member.startswith(("_", "model_")):
            value = getattr(kind, member)
            yield from (
                function(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}: attribute"]
            )


def classes_in(hint):
    """A hint in quotes is passed over. Those name exported classes, or another library's."""
    if inspect.isclass(hint) and ours(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def given_by(name, thing):
    """What a program can get from a function or an object: how it writes that, and the type."""
    if inspect.isfunction(thing):
        yield f"{name}()", thing.__annotations__.get("return")
    elif inspect.isclass(thing):
        for base in filter(ours, thing.__mro__):
            yield from ((f"{name}.{field}", hint) for field, hint in inspect.get_annotations(base).items())
            for member, value in vars(base).items():
                if isinstance(value, property):
                    yield f"{name}.{member}", value.fget.__annotations__.get("return")
                elif inspect.isfunction(value):
                    yield from given_by(f"{name}.{member}", value)


def results(name, thing, known):
    """The members of the classes that a program gets but can't import, each named by the way to it."""
    for path, hint in given_by(name, thing):
        if "._" not in path and not INTERNAL.match(path):
            for kind in set(classes_in(hint)) - known:
                yield from members(path, kind)
                yield from results(path, kind, known | {kind})


def routes():
    app = Orchestrator(Agent("NAME", model=ScriptedModel([])))
    sign_in = {"authenticate": OIDC("http://localhost:1"), "console": SignIn("console", "s" * 24)}
    for route in service(app, url="http://localhost:2", **sign_in)._router.app.routes:
        path = re.sub(r"{.*?}", "{}", route.path)
        yield from (f"{method} {path}" for method in route.methods or ["ANY"] if method != "HEAD")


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
    modules = {path: import_module(f"counterfoil.{path}") for path in MODULES.split()}
    exports = {
        f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__
    }
    classes = set(filter(inspect.isclass, exports.values()))
    lines = {*exports, *routes(), *commands("counterfoil", typer.main.get_command(cli))}
    for name, thing in exports.items():
        if inspect.isclass(thing):
            lines.update(members(name, thing))
            if dataclasses.is_dataclass(thing) or ours(thing.__init__):
                lines.update(function(name, thing.__init__))
        elif inspect.isfunction(thing):
            lines.update(function(name, thing))
        if thing is not Blocking:  # which gives what the Orchestrator does
            lines.update(results(name, thing, classes))
    return sorted(line for line in lines if not INTERNAL.match(line))


def test_the_public_surface_is_as_pinned():
    pinned, today = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - today) == [], "programs depend on these"
    assert sorted(today - pinned) == [], "add these to surface.txt if they are to be kept for ever"


if __name__ == "__main__":
    print("\n".join(surface()))
