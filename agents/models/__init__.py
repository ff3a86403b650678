"""Adapters for real models. Each needs its extra, and imports its SDK only when it is made."""

import logging
import os
from urllib.parse import urlsplit

from counterfoil.agents.messages import Model, ModelError
from counterfoil.agents.models.anthropic import AnthropicModel
from counterfoil.agents.models.openai import OpenAIModel
from counterfoil.agents.models.pydantic_ai import PydanticAIModel
from counterfoil.agents.models.responses import OpenAIResponsesModel

__all__ = ["AnthropicModel", "OpenAIModel", "OpenAIResponsesModel", "PydanticAIModel"]

_MAX_CHAT_TOOLS = 128


def provider_and_name(text: str, error: type[Exception]) -> tuple[str, str]:
    """The two parts of `provider:NAME`. Any other text raises `error`."""
    provider, _, name = text.partition(":")
    if provider not in ("openai", "anthropic") or not name.strip():
        raise error(f"{text!r} names no model. Write 'openai:NAME' or 'anthropic:NAME'.")
    return provider, name.strip()


def resolve(text: str) -> Model:
    """The adapter for `openai:NAME` or `anthropic:NAME`, with the SDK's settings from the environment."""
    provider, name = provider_and_name(text, ModelError)
    adapter = _adapter_for(provider)
    try:
        return adapter(name)
    except ImportError as error:
        raise ModelError(str(error)) from error


def warn_of_many_tools(agent: str, model: Model | str, tools: int) -> None:
    """A warning and not a refusal: other servers take more, and the filter may hide enough of them."""
    if tools <= _MAX_CHAT_TOOLS:
        return
    adapter = _adapter_for(provider_and_name(model, ModelError)[0]) if isinstance(model, str) else type(model)
    if issubclass(adapter, OpenAIModel):
        logging.getLogger("counterfoil").warning(
            f"Agent {agent!r} has {tools} tools, and OpenAI's Chat Completions, like many servers that "
            f"copy it, refuses a request with more than {_MAX_CHAT_TOOLS}. Share them among sub-agents."
        )


def _adapter_for(provider: str) -> type[AnthropicModel | OpenAIModel | OpenAIResponsesModel]:
    if provider == "anthropic":
        return AnthropicModel
    # OpenAI's current models call tools only through Responses. Most other servers don't have that API.
    base_url = os.environ.get("OPENAI_BASE_URL")
    is_openai = not base_url or f".{urlsplit(base_url).hostname}".endswith(".api.openai.com")
    return OpenAIResponsesModel if is_openai else OpenAIModel
