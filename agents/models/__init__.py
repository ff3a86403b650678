"""Adapters for real models. Each needs its extra, and imports its SDK only when it is made."""

from counterfoil.agents.messages import Model, ModelError
from counterfoil.agents.models.anthropic import AnthropicModel
from counterfoil.agents.models.openai import OpenAIModel

__all__ = ["AnthropicModel", "OpenAIModel"]


def resolve(text: str) -> Model:
    """The adapter for `openai:NAME` or `anthropic:NAME`, with the SDK's settings from the environment."""
    provider, _, name = text.partition(":")
    adapters: dict[str, type[OpenAIModel | AnthropicModel]] = {
        "openai": OpenAIModel,
        "anthropic": AnthropicModel,
    }
    if provider not in adapters or not name.strip():
        raise ModelError(f"{text!r} names no model. Write 'openai:NAME' or 'anthropic:NAME'.")
    try:
        return adapters[provider](name.strip())
    except ImportError as error:
        raise ModelError(str(error)) from error
