"""Reading a server's result as the type that was declared for it."""

import json
from base64 import b64decode
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

from counterfoil.agents.annotations import options
from counterfoil.agents.files import MAX_NAME_CHARACTERS, File
from counterfoil.agents.results import Result, ResultLimits
from counterfoil.agents.values import parse_json

if TYPE_CHECKING:
    from mcp import types


def texts_of(answer: "types.CallToolResult") -> list[str]:
    """The text of each block."""
    texts = []
    for block in answer.content:
        text = getattr(block.resource if block.type == "resource" else block, "text", None)
        texts.append(f"[{block.type} left out]" if text is None else text)
    return texts


def text_of(answer: "types.CallToolResult") -> str:
    if not answer.content and answer.structured_content is not None:
        return json.dumps(answer.structured_content, ensure_ascii=False)
    return "\n".join(texts_of(answer))


def size_of(answer: "types.CallToolResult") -> int:
    """About how many characters there are to read."""
    return sum(map(len, texts_of(answer))) + sum(len(_base64_in(block) or "") for block in answer.content)


def data_of(answer: "types.CallToolResult", returns: Any, result: Result, limits: ResultLimits) -> Any:
    if returns is str:
        return text_of(answer)
    if result.has_files:
        return _with_files(answer, returns, result, limits)
    if result.is_text:
        return _scalar_or_text(answer, result)
    if answer.structured_content is not None:
        return _unwrapped(answer.structured_content, result)
    with suppress(ValueError):
        data = _unwrapped(parse_json(text_of(answer)), result)
        if not result.is_list or data is None or isinstance(data, list):
            return data
    if not result.is_list:
        raise TypeError("The result is not JSON. To pass text on, declare returns=str.")
    # The Python SDK sends a list as one block for each item: text as it is, and anything else as JSON.
    return texts_of(answer) if str in _item_types(returns) else [_item(text) for text in texts_of(answer)]


def _scalar_or_text(answer: "types.CallToolResult", result: Result) -> Any:
    """The structured content or the text's JSON, if that fits the type. Otherwise the text as it is."""
    data, text = answer.structured_content, text_of(answer)
    if data is None and not answer.content and result.may_be_none:
        return None
    try:
        data = _unwrapped(parse_json(text) if data is None else data, result)
    except (ValueError, RecursionError):
        return text
    # Where the server sent no text, its JSON must not stand in: that would let undeclared fields through.
    return data if data is None or isinstance(data, str) or not answer.content or result.fits(data) else text


def _item_types(returns: Any) -> list[Any]:
    return [item for one in options(returns) for given in get_args(one) for item in options(given)]


def _with_files(answer: "types.CallToolResult", returns: Any, result: Result, limits: ResultLimits) -> Any:
    """Images, sounds and embedded binary resources. A link to a resource is never followed."""
    sizes = [len(data) * 3 // 4 - 2 for block in answer.content if (data := _base64_in(block)) is not None]
    limits.check_files(len(sizes), sum(sizes))
    blocks = [_file(block) or text for block, text in zip(answer.content, texts_of(answer), strict=True)]
    files = [block for block in blocks if isinstance(block, File)]
    if result.is_list:
        return blocks if str in _item_types(returns) else files
    if len(files) == 1:
        return files[0]
    if not files and str in options(returns):
        return text_of(answer)
    if not files and result.may_be_none:
        return None
    raise TypeError(f"The result has {len(files)} files. For any number, declare returns=list[str | File].")


def _base64_in(block: "types.ContentBlock") -> str | None:
    return getattr(block.resource, "blob", None) if block.type == "resource" else getattr(block, "data", None)


def _file(block: "types.ContentBlock") -> File | None:
    if (data := _base64_in(block)) is None:
        return None
    media_type = getattr(block.resource if block.type == "resource" else block, "mime_type", None)
    name = (
        str(block.resource.uri).rpartition("/")[2][-MAX_NAME_CHARACTERS:]
        if block.type == "resource"
        else None
    )
    return File(b64decode(data), media_type or "application/octet-stream", name)


def _unwrapped(data: Any, result: Result) -> Any:
    """The Python SDK wraps whatever is not an object as {"result": ...}."""
    is_wrapped = isinstance(data, dict) and data.keys() == {"result"}
    if is_wrapped and not any(path.split(".")[0] == "result" for path in result.fields):
        return data["result"]
    return data


def _item(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:  # such as the name of an enum's member
        return text
