"""From an SDK's exception to a ModelError. The two SDKs name theirs alike."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from counterfoil.agents.messages import ModelError

MAX_QUOTE = 500

_TOO_LONG = re.compile(r"(?i)context[ _](length|window|size|limit)|prompt is too long|input length")
_NO_KEY = re.compile(r"(?i)missing credentials|api_key client option|resolve authentication")


def explained(error: Exception, model: str, sdk: Any, client: Any) -> ModelError:
    import httpx2

    if isinstance(error, sdk.APIConnectionError | httpx2.TransportError):
        host = client.base_url.netloc.decode()
        cause = type(error.__cause__ or error).__name__
        return ModelError(f"The connection to {model} at {host} failed ({cause}).", retryable=True)
    if not isinstance(error, sdk.APIError):
        if _NO_KEY.search(str(error)):
            return ModelError(f"{model} has no API key. {_key_hint(sdk)}")
        return ModelError(f"Asking {model} failed: {type(error).__name__}: {_quote(str(error), client)}")

    body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
    details = body if isinstance(body, dict) else {"message": body}
    said = _quote(str(details.get("message") or error.message), client)
    kinds = {str(details.get("type")), str(details.get("code"))}
    # An error in the middle of a stream comes after a status of 200.
    status = getattr(error, "status_code", 200)
    if status == 401:  # the provider's own words hold part of the key
        return ModelError(f"{model} refused the API key (401). {_key_hint(sdk)}")
    if status == 413 or (status in (200, 400, 422) and _TOO_LONG.search(f"{said} {kinds}")):
        return ModelError(
            f"The conversation is too long for {model} ({said}). "
            "Set Agent(max_history=), return less from tools, or start a new session."
        )
    headers = error.response.headers if hasattr(error, "response") else {}
    retryable = (
        (status in (200, 408, 409, 429) or status >= 500)
        and not (status == 200 and "invalid_request_error" in kinds)
        and "insufficient_quota" not in kinds
        and headers.get("x-should-retry") != "false"
    )
    what = "failed while replying" if status == 200 else f"answered {status}"
    return ModelError(f"{model} {what}: {said}", retryable=retryable, retry_after=_retry_after(headers))


def _key_hint(sdk: Any) -> str:
    return f"Give api_key=, or without base_url= set {sdk.__name__.upper()}_API_KEY."


def _quote(text: str, client: Any) -> str:
    for name in ("api_key", "auth_token"):
        if isinstance(secret := getattr(client, name, None), str) and secret.strip():
            text = text.replace(secret.strip(), "[redacted]")
    return " ".join(text.split())[:MAX_QUOTE]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
