"""What a token says, and how a signed one is read."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal
from urllib.parse import quote, unquote

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from counterfoil.credentials.constraints import Constraint, admits_fitted
from counterfoil.credentials.errors import TokenError, UnknownKey
from counterfoil.credentials.keys import Keys
from counterfoil.credentials.model import Stored, omitted
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.credentials.scope import Constraints, Count, Totals
from counterfoil.credentials.values import number, show, storable

MAX_TOKEN_CHARS = 1 << 20

_KID = re.compile(r"[\w-]{12}", re.ASCII)
_NOT_IN_SCOPE = re.compile(r"[^!#$&-\[\]-~]+")  # all but RFC 6749's scope characters, and "%"


class Actor(Stored):
    """RFC 8693: the agent that acts now is outermost, and the one that delegated to it is inside."""

    sub: str
    act: "Actor | None" = omitted(None)


class Detail(Stored):
    """RFC 9396: `tools` that share their constraints, or the one `call` that a token is for."""

    type: Literal["tools", "call"]
    actions: tuple[str, ...]
    constraints: Constraints = omitted({})
    arguments: dict[str, Any] = omitted({})
    digests: dict[str, str] = omitted({})
    """Stands in for arguments that are too long to travel in a header."""


def unmet_constraint(detail: Detail, values: Mapping[str, Any]) -> str | None:
    """The first constraint that a call's arguments break, worded to follow "the token needs"."""
    for name, constraint in detail.constraints.items():
        if name not in values or not admits_fitted(constraint, values[name]):
            return f"{name} to be {constraint}"
    return None


class Claims(Stored):
    iss: str
    aud: str
    sub: str | None = omitted(None)
    """The user, if the run has one."""
    client_id: str | None = omitted(None)
    tenant: str | None = omitted(None)
    act: Actor
    scope: str = omitted("")
    authorization_details: tuple[Detail, ...]
    grant: str
    task: str
    call: str | None = omitted(None)
    depth: Count
    max_calls: Count | None = omitted(None)
    max_tokens: Count | None = omitted(None)
    totals: Totals = omitted({})
    iat: int
    exp: int | float
    jti: str

    @property
    def agents(self) -> tuple[str, ...]:
        """The chain of delegation, root first."""
        names = []
        actor: Actor | None = self.act
        while actor:
            names.append(actor.sub)
            actor = actor.act
        return tuple(reversed(names))

    @property
    def permissions(self) -> frozenset[str]:
        return frozenset(map(unquote, self.scope.split()))

    @property
    def tools(self) -> dict[str, dict[str, Constraint]]:
        """Each tool with its constraints, as in a grant."""
        return {tool: dict(d.constraints) for d in self.authorization_details for tool in d.actions}

    def has(self, permission: str) -> bool:
        return not self.permissions.isdisjoint((permission, EVERYTHING))

    def detail(self, tool: str) -> Detail | None:
        return next((detail for detail in self.authorization_details if tool in detail.actions), None)


def client_id(issuer: str, actor: Actor) -> str:
    """Names the run's entry agent. No user's id holds a "#", so it can't be taken for one."""
    while actor.act:
        actor = actor.act
    return f"{issuer}#{actor.sub}"


def scope_text(permissions: Iterable[str]) -> str:
    """Escapes what it must: a permission with a space in it would otherwise be read as two."""
    return " ".join(_NOT_IN_SCOPE.sub(lambda found: quote(found[0]), p) for p in sorted(permissions))


def digest(value: object) -> str:
    text = json.dumps(plain(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def plain(value: object) -> Any:
    """A value as plain JSON data, which shares nothing with the original, or a ValueError."""
    if isinstance(value, float | Decimal) and number(value) is None:
        raise ValueError("not a finite number")
    try:
        if isinstance(value, Mapping):
            return {storable(str(key)): plain(value[key]) for key in sorted(value, key=str)}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return to_jsonable_python(storable(value) if isinstance(value, str) else value, by_alias=False)
    except (PydanticSerializationError, RecursionError):
        raise ValueError("not JSON data") from None


def encode(claims: Claims) -> bytes:
    """A token's payload. RFC 9068 requires a subject, and where there is no user that is the client."""
    if claims.sub is None:
        claims = claims.model_copy(update={"sub": claims.client_id})
    return claims.model_dump_json().encode()


def decode(text: object, keys: Keys) -> Claims:
    """The claims of a token that a key of the ring signed. An unknown key raises UnknownKey."""
    import jwt

    if not isinstance(text, str) or len(text) > MAX_TOKEN_CHARS or not text.isascii():
        raise TokenError(f"a token is ASCII text of at most {MAX_TOKEN_CHARS} characters")
    jws = jwt.PyJWS(algorithms=["ES256"])
    try:
        header = jws.get_unverified_header(text)
        if header.get("alg") != "ES256" or header.get("typ") != "at+jwt":
            raise TokenError('the token\'s header must have alg "ES256" and typ "at+jwt"')
        if not _KID.fullmatch(kid := header.get("kid", "")):
            raise TokenError("the token's kid names no Counterfoil key")
        payload = jws.decode(text, keys._public(kid).key, algorithms=["ES256"])
    except jwt.InvalidSignatureError:
        raise TokenError("the token's signature is wrong") from None
    except jwt.PyJWTError:
        raise TokenError('not a well-formed token: pass its text alone, without "Bearer "') from None
    try:
        claims = Claims.model_validate_json(payload)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "payload"
        raise TokenError(f"the token's {show(where)} is missing or malformed") from None
    return claims.model_copy(update={"sub": None}) if claims.sub == claims.client_id else claims


def check(claims: Claims, *, issuer: str, audience: str, now: float) -> None:
    """PyJWT would check these too, but only by the wall clock."""
    if claims.iss != issuer:
        raise TokenError(f"the token's issuer is {show(claims.iss)}, not {show(issuer)}")
    if claims.aud != audience:
        raise TokenError(f"the token is for {show(claims.aud)}, not {show(audience)}")
    if not now < claims.exp:
        raise TokenError("the token has expired", "expired")


def unknown_key(error: UnknownKey) -> TokenError:
    return TokenError(f"the token was {error}")
