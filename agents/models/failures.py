"""From a provider's error to a ModelError that says what to do, and whether to try again."""

import json
import re
from collections.abc import Mapping
from typing import Any

from counterfoil.agents.messages import ModelError, Usage
from counterfoil.agents.retry_after import retry_after

MAX_QUOTE = 500

_TOO_LONG = re.compile(
    r"(?i)context[ _](length|window|size|limit)|(prompt|input) is too long|(input|prompt) length"
    r"|input token count"
)
# A server may say this with any status: llama.cpp with 500, and OpenRouter with 404.
_NO_FILES = re.compile(
    r"(?i)(image|file|pdf|document) input is not supported|support (image|file|pdf) input|answered 415"
)
_NO_KEY = re.compile(r"(?i)missing credentials|api_key client option|resolve authentication")
_FILTERED = re.compile(
    r"(?i)content_?filter|policy_?violation|(bio|cyber)_policy|data_?inspection_?failed"
    r"|(prompt|input) was flagged"
)
_SPENT_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit|credit_balance|_(spend|usage)_limit")
# DashScope reports its limit on tokens per minute with the code that OpenAI has for an empty account.
_DASHSCOPE = re.compile(r"(?i)aliyun|alibabacloud|dashscope|allocated quota|allocationquota")
_LASTING = re.compile(r"(?i)invalid|not_?found|permission|authentication|unsupported|billing|mismatch")
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")


class PromptRefused(ModelError):
    """The provider's filter stopped the request. It is a refusal like one that the model writes."""


class BadRequest(ModelError):
    """The provider doesn't take the request as it is, for a reason other than its length or its words."""


class ErrorInReply(Exception):
    """An error that came with a status of 200, and that the SDK didn't raise."""

    def __init__(self, body: object, usage: Usage | None = None) -> None:
        self.body, self.usage = body, usage


def explained(error: Exception, model: str, sdk: Any, client: Any) -> ModelError:
    """For the `openai` and `anthropic` SDKs, which name their exceptions alike."""
    import httpx2

    host = client.base_url.netloc.decode() if client else ""
    key_hint = f"Give api_key=, or without base_url= set {sdk.__name__.upper()}_API_KEY."
    if isinstance(error, ErrorInReply):
        failure = from_answer(model, 200, error.body, {}, host, client, key_hint)
        failure.usage = error.usage
        return failure
    if isinstance(error, sdk.APIConnectionError | httpx2.TransportError):
        return no_connection(model, host, error)
    if isinstance(error, sdk.APIError):
        # An error in the middle of a stream comes after a status of 200.
        status = getattr(error, "status_code", 200)
        headers = error.response.headers if hasattr(error, "response") else {}
        return from_answer(model, status, error.body or error.message, headers, host, client, key_hint)
    if _NO_KEY.search(str(error)):
        return ModelError(f"{model} has no API key. {key_hint}")
    return unexpected(model, error, client)


def no_connection(model: str, host: str, error: Exception) -> ModelError:
    cause = type(error.__cause__ or error).__name__
    return ModelError(f"The connection to {model} at {host} failed ({cause}).", retryable=True)


def unexpected(model: str, error: Exception, client: Any) -> ModelError:
    return ModelError(f"Asking {model} failed: {type(error).__name__}: {quote(str(error), client)}")


def too_long(model: str, said: str) -> ModelError:
    return ModelError(
        f"The conversation is too long for {model} ({said}). "
        "Set Agent(max_history=), return less from tools, or start a new session.",
        too_long=True,
    )


def blaming_files(error: ModelError) -> ModelError:
    """For a request with files. Providers have no common words for refusing one, so any 400 may mean it."""
    if not isinstance(error, BadRequest) and not _NO_FILES.search(str(error)):
        return error
    return ModelError(
        f"{str(error).rstrip('.')}. The request holds a file, which may be damaged or of a kind that this "
        "model can't take. Send it in another form, or use another model.",
        file_refused=True,
        usage=error.usage,
    )


def from_answer(
    model: str,
    status: int,
    body: object,
    headers: Mapping[str, str],
    host: str,
    client: Any,
    key_hint: str,
) -> ModelError:
    details = _details(body)
    said = quote(str(details.get("message") or details), client)
    codes = f"{details.get('type')} {details.get('code')}"
    if status == 200 and re.fullmatch(r"[45]\d\d", str(details.get("code"))):
        status = int(details["code"])  # a gateway that had already answered 200 when its provider failed
    if status == 401:  # the provider's own words hold part of the key
        return ModelError(f"{model} refused the API key (401). {key_hint}")
    if status == 413 or (status in (200, 400, 422) and _TOO_LONG.search(f"{said} {codes}")):
        return too_long(model, said)
    if status in (200, 400, 403) and _FILTERED.search(f"{said} {codes}"):
        return PromptRefused(said)
    if status in (400, 422):
        hint = " Use OpenAIResponsesModel for this model." if "v1/responses" in said else ""
        return BadRequest(f"{model} answered {status}: {said}{hint}")

    wait = _longest_wait(headers, details)
    is_throttle = wait is not None or (_DASHSCOPE.search(f"{host} {said}") and "free" not in said.lower())
    if headers.get("x-should-retry") == "false" or (_SPENT_QUOTA.search(codes) and not is_throttle):
        retryable = False
    elif status == 200:
        retryable = not _LASTING.search(codes)
    else:
        retryable = status in (408, 409, 429) or status >= 500
    what = "failed while replying" if status == 200 else f"answered {status}"
    return ModelError(f"{model} {what}: {said}", retryable=retryable, retry_after=wait)


def quote(text: str, client: Any) -> str:
    for name in ("api_key", "auth_token"):
        if isinstance(secret := getattr(client, name, None), str) and secret.strip():
            text = text.replace(secret.strip(), "[redacted]")
    return " ".join(text.split())[:MAX_QUOTE]


def _details(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini's error comes in a list
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body}


def _longest_wait(headers: Mapping[str, str], details: dict[str, Any]) -> float | None:
    """The longest wait that was asked for. A gateway passes Gemini's on as JSON inside a string."""
    waits = [float(seconds) for seconds in _RETRY_DELAY.findall(json.dumps(details, default=str))]
    try:
        waits.append(max(0.0, float(headers["retry-after-ms"]) / 1000))
    except (KeyError, ValueError):
        if (seconds := retry_after(headers)) is not None:
            waits.append(seconds)
    return max(waits, default=None)
