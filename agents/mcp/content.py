"""Reading a server's result as the type that was declared for it."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

from counterfoil.agents.annotations import options
from counterfoil.agents.results import Result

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


def data_of(answer: "types.CallToolResult", returns: Any, result: Result) -> Any:
    if returns is str:
        return text_of(answer)
    if answer.structured_content is not None:
        return _unwrapped(answer.structured_content, result)
    with suppress(ValueError):
        data = _unwrapped(_parse(text_of(answer)), result)
        if not result.is_list or data is None or isinstance(data, list):
            return data
    if not result.is_list:
        raise TypeError("The result is not JSON. To pass text on, declare returns=str.")
    # The Python SDK sends a list as one block for each item: text as it is, and anything else as JSON.
    item_types = [item for one in options(returns) for given in get_args(one) for item in options(given)]
    return texts_of(answer) if str in item_types else [_item(text) for text in texts_of(answer)]


def _unwrapped(data: Any, result: Result) -> Any:
    """The Python SDK wraps whatever is not an object as {"result": ...}."""
    is_wrapped = isinstance(data, dict) and data.keys() == {"result"}
    if is_wrapped and not any(path.split(".")[0] == "result" for path in result.fields):
        return data["result"]
    return data


def _item(text: str) -> Any:
    try:
        return _parse(text)
    except ValueError:  # such as the name of an enum's member
        return text


def _parse(text: str) -> Any:
    # The hook is Python code, so other threads get their turn while a long text is parsed.
    return json.loads(text, object_hook=lambda fields: fields)
