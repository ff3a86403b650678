"""From templates to pages. Every value is escaped, and what could hide or reorder text is spelled out."""

import json
import re
from hashlib import sha256
from http import HTTPStatus
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from counterfoil.orchestrator.operations.words import UNSAFE_CHARACTERS, compact, count
from counterfoil.orchestrator.viewer import page as viewer

UNSAFE = re.compile(f"[{UNSAFE_CHARACTERS}]")


class Asset(NamedTuple):
    text: str
    media_type: str
    version: str


def _asset(media_type: str, *parts: str) -> Asset:
    text = "\n".join(parts)
    return Asset(text, media_type, sha256(text.encode()).hexdigest()[:12])


def _own(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


ASSETS = {
    "console.css": _asset("text/css", viewer.asset("theme.css"), _own("console.css")),
    "console.js": _asset("text/javascript", *map(viewer.asset, ["dom.js", "path.js"]), _own("console.js")),
    "run.css": _asset("text/css", viewer.asset("page.css")),
    "run.js": _asset("text/javascript", *map(viewer.asset, viewer.SCRIPTS), _own("live.js")),
    "icon.svg": _asset("image/svg+xml", _own("icon.svg")),
}


def _visible(value: object) -> object:
    if type(value) is not str:  # markup is of a subclass
        return "" if value is None else value
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", value.replace("\r\n", "\n"))


def as_json(value: Any) -> str:
    """It reads back as the same value, and has no character that a page would have to spell out."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1] if found[0] != "\x7f" else "\\u007f", text)


def in_words(tool: str) -> str:
    return (tool[:1].upper() + tool[1:]).replace("_", " ").strip() or tool


def duration(seconds: float) -> str:
    for size, unit in (86400, "d"), (3600, "h"), (60, "min"):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{round(seconds, 1):g} s"


def short_number(number: float) -> str:
    for size, unit in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if number >= size:
            return f"{round(number / size, 1):g}{unit}"
    return f"{number:g}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {"compact": compact, "as_json": as_json, "count": count, "duration": duration}
_TEMPLATES.filters |= {"short_number": short_number, "thousands": "{:,}".format, "in_words": in_words}
_TEMPLATES.globals |= {"assets": ASSETS, "viewer_markup": viewer.asset("run.html")}


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    shared = {"base": request.state.base, "visit": getattr(request.state, "visit", None)}
    html = _TEMPLATES.get_template(template).render(shared | values, status=HTTPStatus(status))
    return HTMLResponse(html, status)
