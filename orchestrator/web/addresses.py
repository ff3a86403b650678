"""The addresses that an operator gives: which may carry a token, and where a call is approved."""

from ipaddress import ip_address

from pydantic import AnyHttpUrl, ValidationError

from counterfoil.agents import DefinitionError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address((host or "").strip("[]")).is_loopback
    except ValueError:
        return False


def secure_url(text: str, what: str) -> AnyHttpUrl:
    """With its scheme and host in lower case, and no default port, as clients write it."""
    try:
        url = AnyHttpUrl(text)
    except ValidationError:
        raise DefinitionError(f"{what} is a whole address, such as https://example.com") from None
    if url.scheme != "https" and not is_loopback(url.host):
        raise DefinitionError(f"{what} must start with https://, unless it is on loopback")
    if url.username or url.password or url.fragment:
        raise DefinitionError(f"{what} may hold no user, password or fragment")
    return url


def origin_of(url: AnyHttpUrl) -> str:
    """As a browser sends it."""
    is_default_port = url.port == {"http": 80, "https": 443}[url.scheme]
    return f"{url.scheme}://{url.host}" + ("" if is_default_port else f":{url.port}")


def check_approval_url(template: str | None) -> None:
    if template is not None and not (template.startswith(("https://", "http://")) and "{run}" in template):
        raise DefinitionError("The approval URL is a pattern, such as https://example.com/{run}/{call}")


def approval_link(template: str, run_id: str, call_id: str) -> str:
    return template.replace("{run}", run_id).replace("{call}", call_id)
