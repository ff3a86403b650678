"""A PostgreSQL URL as libpq's users write it, sorted into what asyncpg, the socket and the server each take.

asyncpg knows only some of libpq's parameters. It would send the others to the server, which refuses them.
"""

import logging
import os
import socket
import ssl
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from counterfoil.store.errors import StoreError

_FOR_ASYNCPG = {
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
    *("target_session_attrs", "options", "application_name"),
}
_WITHOUT_EFFECT = ("client_encoding", "fallback_application_name", "sslcompression")
# asyncpg has none of these. Each is accepted with the values that ask for nothing more than it does.
_UNSUPPORTED = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "hostaddr": (),
    "load_balance_hosts": ("disable",),
    "require_auth": (),
    "requirepeer": (),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
    "sslsni": ("1",),
}
# The security settings that libpq also takes from the environment.
_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "requiressl": "PGREQUIRESSL",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
}
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")  # weakest first
_SSL_SWITCHES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}

NO_CHANNEL_BINDING = (
    "asyncpg has no channel binding, so channel_binding=require is met by requiring TLS and verifying the "
    "server's certificate. If a private authority signed that, name it with sslrootcert."
)

logger = logging.getLogger("counterfoil")


class Server(NamedTuple):
    dsn: str
    settings: dict[str, str]  # the server's own, such as search_path
    socket_options: list[tuple[int, int, int]]
    connect_timeout: int  # 0 if the URL gives none
    wants_channel_binding: bool

    def __repr__(self) -> str:
        return "Server(...)"  # the DSN holds the password


def malformed(location: str) -> StoreError:
    # A parser's own message may quote a piece of the password.
    return StoreError(f"The URL of {location} is not valid. Check its port and its ?parameters.")


def parse(url: str, location: str) -> Server:
    address, _, query = url.partition("?")
    try:
        given = _with_environment(dict(parse_qsl(query, strict_parsing=True)))
        connect_timeout = max(0, int(given.pop("connect_timeout", 0)))
        socket_options = _take_socket_options(given)
        _merge_ssl_modes(given)
    except ValueError:
        raise malformed(location) from None
    if wants_channel_binding := given.get("channel_binding") == "require":
        _verify_instead_of_binding(given, location)
    if given.get("sslrootcert") == "system":
        given.update(sslmode="verify-full", sslrootcert=_system_certificates(location))
    _drop_unsupported(given, location)
    for_asyncpg = {name: given.pop(name) for name in _FOR_ASYNCPG & given.keys()}
    dsn = f"{address}?{urlencode({'application_name': 'counterfoil', **for_asyncpg})}"
    return Server(dsn, given, socket_options, connect_timeout, wants_channel_binding)


def _with_environment(given: dict[str, str]) -> dict[str, str]:
    found = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    if "service" in given:  # its file outranks the environment, and asyncpg looks for these two in both
        found.pop("sslmode", None)
        found.pop("sslrootcert", None)
    return found | given


def _take_socket_options(given: dict[str, str]) -> list[tuple[int, int, int]]:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(given.pop("keepalives", 1)))]
    for name, option in _TCP_OPTIONS.items():
        # As in libpq, 0 means the system's default, and a system that lacks an option ignores it.
        if (value := int(given.pop(name, 0))) > 0 and hasattr(socket, option):
            options.append((socket.IPPROTO_TCP, getattr(socket, option), value))
    return options


def _merge_ssl_modes(given: dict[str, str]) -> None:
    """Other drivers write `ssl=require` or `ssl=true`. Of several spellings, the strictest holds."""
    modes = [given["sslmode"].replace("_", "-")] if "sslmode" in given else []
    if switch := given.pop("ssl", "").lower():
        modes.append(_SSL_SWITCHES.get(switch, switch))
    if given.pop("requiressl", "0") != "0":
        modes.append("require")
    if modes:
        given["sslmode"] = max(modes, key=_SSL_MODES.index)


def _verify_instead_of_binding(given: dict[str, str], location: str) -> None:
    """Either one stops a machine in the middle from posing as the server."""
    del given["channel_binding"]
    if given.get("sslmode") != "verify-ca":
        given["sslmode"] = "verify-full"
    if not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):  # noqa: PTH110, PTH111 (never raises)
        given.setdefault("sslrootcert", "system")
    logger.warning("%s: %s", location, NO_CHANNEL_BINDING)


def _system_certificates(location: str) -> str:
    if file := ssl.get_default_verify_paths().cafile:
        return file
    raise StoreError(
        f"The certificate of {location} is to be verified, but this system has no file of trusted "
        "certificates. Name one with sslrootcert in the URL."
    )


def _drop_unsupported(given: dict[str, str], location: str) -> None:
    for name in _WITHOUT_EFFECT:
        given.pop(name, None)
    for name, harmless in _UNSUPPORTED.items():
        if name in given and given.pop(name) not in harmless:
            setting = f"{name} (or {_VARIABLES[name]})" if name in _VARIABLES else name
            raise StoreError(
                f"{location} is given a {setting} that asyncpg can't honour, so no connection was made. "
                "Remove it. To be sure of the server, use sslmode=verify-full."
            )
