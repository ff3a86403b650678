"""Tokens: short-lived, signed copies of a grant."""

import json
import math
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from counterfoil.credentials.claims import (
    Actor,
    Claims,
    Detail,
    check,
    client_id,
    decode,
    digest,
    encode,
    plain,
    scope_text,
    unknown_key,
    unmet_constraint,
)
from counterfoil.credentials.constraints import Constraint
from counterfoil.credentials.errors import TokenError, UnknownKey
from counterfoil.credentials.grants import Grant, widening
from counterfoil.credentials.keys import Keys
from counterfoil.credentials.principal import EVERYTHING, Principal, permission_set
from counterfoil.credentials.values import show

MAX_INLINE_CHARS = 256
"""A longer argument is bound by its digest, so that a call's token fits in an HTTP header."""


class Token:
    """A JWT and what it says. It is no dataclass, so that no serializer finds the text by itself."""

    __slots__ = ("_checked_by", "_claims", "_text")

    def __init__(self, text: str, claims: Claims) -> None:
        self._text, self._claims = text, claims
        self._checked_by: object = None

    @property
    def text(self) -> str:
        return self._text

    @property
    def claims(self) -> Claims:
        return self._claims

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Token) and (self._text, self._claims) == (other._text, other._claims)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"Token(jti={self._claims.jti!r}, grant={self._claims.grant!r}, aud={self._claims.aud!r})"


class Issuer:
    """Issues and checks tokens. An agent's token has the issuer itself as its audience."""

    def __init__(self, keys: Keys, issuer: str = "counterfoil", ttl: float = 60) -> None:
        if not 0 < ttl < math.inf:
            raise ValueError(f"ttl must be a positive number of seconds, not {ttl}")
        self.keys, self.issuer, self.ttl = keys, issuer, ttl
        # A token remembers who checked its signature, so there is no cache to bound or to empty.
        self._mark = object()

    def mint(
        self, user: Principal | None, grant: Grant, *, task: str, permissions: Iterable[str], now: float
    ) -> Token:
        """The token of a root grant."""
        if grant.parent is not None:
            raise TokenError("only a root grant's token is minted: get a child's by `exchange`", "widening")
        return self._issue(
            now,
            grant.expires_at,
            sub=user.id if user else None,
            tenant=user.tenant if user else None,
            task=task,
            act=Actor(sub=grant.agent),
            scope=scope_text(permission_set(permissions)),
            **self._copy_of(grant),
        )

    def exchange(self, parent: Token, grant: Grant, *, permissions: Iterable[str], now: float) -> Token:
        """A child's token, if its grant and permissions lie within what the parent's token says."""
        above = self.verify(parent, now=now)
        if grant.parent != above.grant or grant.id == above.grant:
            raise TokenError(f"the grant {grant.id} is not a child of {above.grant}", "widening")
        if wider := widening(grant, _as_grant(above)):
            raise TokenError(f"the child's grant goes beyond the parent's token in {wider}", "widening")
        wanted, held = permission_set(permissions), above.permissions
        if EVERYTHING not in held and (extra := wanted - held):
            raise TokenError(f"the parent's token lacks the permission {show(min(extra))}", "widening")
        return self._issue(
            now,
            above.exp if grant.expires_at is None else min(above.exp, grant.expires_at),
            sub=above.sub,
            tenant=above.tenant,
            task=above.task,
            act=Actor(sub=grant.agent, act=above.act),
            scope=scope_text(wanted),
            **self._copy_of(grant),
        )

    def for_call(
        self,
        parent: Token,
        *,
        audience: str,
        call_id: str,
        tool: str,
        arguments: Mapping[str, object],
        permission: str | None,
        now: float,
    ) -> Token:
        """A token for one service, one tool and these argument values. It expires with the agent's token."""
        above = self.verify(parent, now=now)
        if not audience.strip() or audience == self.issuer:
            raise TokenError(f"{show(audience)} can't be a call's audience: name the service that it is for")
        if (detail := above.detail(tool)) is None:
            raise TokenError(f"the agent's token doesn't hold the tool {show(tool)}", "widening")
        if permission is not None and not above.has(permission):
            raise TokenError(f"the agent's token lacks the permission {show(permission)}", "widening")
        try:
            values = plain(arguments)
        except ValueError:
            raise TokenError("a call's arguments must be JSON values, with finite numbers") from None
        if unmet := unmet_constraint(detail, values):
            raise TokenError(f"the agent's token needs {unmet}", "widening")
        digests = {name: digest(v) for name, v in values.items() if len(json.dumps(v)) > MAX_INLINE_CHARS}
        inline = {name: value for name, value in values.items() if name not in digests}
        return self._issue(
            now,
            above.exp,
            aud=audience,
            sub=above.sub,
            tenant=above.tenant,
            task=above.task,
            act=above.act,
            scope=scope_text([] if permission is None else [permission]),
            authorization_details=(Detail(type="call", actions=(tool,), arguments=inline, digests=digests),),
            grant=above.grant,
            call=call_id,
            depth=0,
        )

    def verify(self, token: Token, *, now: float) -> Claims:
        """The claims of a live agent's token, or a TokenError."""
        claims = token.claims
        if token._checked_by is not self._mark:
            try:
                signed = decode(token.text, self.keys)
            except UnknownKey as error:
                raise unknown_key(error) from None
            if signed != claims:
                raise TokenError("the token's claims are not those that were signed")
            token._checked_by = self._mark
        if claims.call is not None:
            raise TokenError("this token is for one call to a service, and can't stand for an agent")
        check(claims, issuer=self.issuer, audience=self.issuer, now=now)
        return claims

    def _copy_of(self, grant: Grant) -> dict[str, Any]:
        groups: dict[tuple[tuple[str, Constraint], ...], list[str]] = {}
        for tool, held in grant.tools.items():
            groups.setdefault(tuple(held.items()) if held else (), []).append(tool)
        return {
            "aud": self.issuer,
            "authorization_details": [
                {"type": "tools", "actions": tools, "constraints": dict(held)}
                for held, tools in groups.items()
            ],
            "grant": grant.id,
            "depth": grant.depth,
            "max_calls": grant.max_calls,
            "max_tokens": grant.max_tokens,
            "totals": grant.totals,
        }

    def _issue(self, now: float, deadline: float | None, **fields: Any) -> Token:
        end = now + self.ttl if deadline is None else min(now + self.ttl, deadline)
        if not now < end:
            raise TokenError("the grant has expired", "expired")
        # Whole seconds suit every library. In a grant's last second only a fraction, which RFC 7519
        # allows, is both after now and not after the end.
        exp = math.floor(end) if math.floor(end) > now else end
        claims = Claims(
            iss=self.issuer,
            client_id=client_id(self.issuer, fields["act"]),
            iat=math.floor(now),
            exp=exp,
            jti=secrets.token_urlsafe(12),
            **fields,
        )
        token = Token(self.keys._signer().sign_jwt(encode(claims)), claims)
        token._checked_by = self._mark
        return token


def _as_grant(claims: Claims) -> Grant:
    """All that a token says of its grant. The lifetime isn't judged but clamped, to the token's own."""
    return Grant.model_construct(
        id=claims.grant,
        agent=claims.act.sub,
        tools=claims.tools,
        depth=claims.depth,
        max_calls=claims.max_calls,
        max_tokens=claims.max_tokens,
        totals=claims.totals,
    )
