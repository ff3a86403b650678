"""Access tokens from an OpenID provider."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import jwt
from starlette.requests import Request

from counterfoil.agents import DefinitionError
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.orchestrator.errors import Forbidden
from counterfoil.orchestrator.runtime.gates.opening import MAX_CLIENT_CHARACTERS
from counterfoil.orchestrator.web.callers import InvalidToken, Resource, bearer_token
from counterfoil.orchestrator.web.provider import ALGORITHMS, Provider, SigningKeys
from counterfoil.relations import encode_id

MAX_TOKEN_CHARACTERS = 32_000
LEEWAY_SECONDS = 30
"""How far the provider's clock may be from ours."""
CLIENT_CLAIMS = ("client_id", "azp", "cid", "appid")
"""The standard one, and then those that providers use in its place."""

Claims = Mapping[str, Any]
UserFromClaims = Callable[[Claims], Principal | Awaitable[Principal | None] | None]


class OIDC:
    """Authenticates a request by its bearer token, which is an access token in the form of a JWT.

    The token must be for the endpoint's URL or, if the provider can't name one, for `audience`.
    `user` makes the user from the claims, or gives None to refuse them. It may be async.
    """

    def __init__(
        self, issuer: str, *, audience: str | None = None, user: UserFromClaims | None = None
    ) -> None:
        if audience is not None and not (isinstance(audience, str) and audience.strip()):
            raise DefinitionError("audience= takes the name that the provider puts in its tokens' `aud`")
        if user is not None and not callable(user):
            raise DefinitionError("user= takes a function of a token's claims that returns a Principal")
        self.issuer, self._audience, self._user = issuer, audience, user
        self._keys = SigningKeys(Provider(issuer))

    async def __call__(self, request: Request) -> Principal | None:
        token = bearer_token(request)
        if token is None:
            return None
        resource: Resource = request.state.resource
        claims = await self._verified(token, self._audience or resource.url)
        request.state.client = _client_of(claims)
        return await self._user_of(claims, resource)

    async def _user_of(self, claims: Claims, resource: Resource) -> Principal:
        """Of an access token's claims or, for the console, an ID token's."""
        if self._user is None:
            return _default_user(claims, resource)
        made = self._user(claims)
        user = await made if inspect.isawaitable(made) else made
        if user is None:
            raise Forbidden("The token is valid, but its user may not use this service.")
        return user

    async def _verified(self, token: str, audience: str) -> Claims:
        header = _header_of(token)
        key = await self._keys.find((header.get("kid"), header["alg"]))
        if key is None:
            raise InvalidToken("The token is signed by a key that the provider doesn't publish.")
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=ALGORITHMS,
                audience=audience,
                issuer=self.issuer,
                leeway=LEEWAY_SECONDS,
                options={"require": ["exp", "sub"]},
            )
        except jwt.ExpiredSignatureError:
            raise InvalidToken("The token has expired.") from None
        except jwt.InvalidAudienceError:
            raise InvalidToken("The token is for another audience.") from None
        except jwt.InvalidIssuerError:
            raise InvalidToken("The token is from another issuer.") from None
        except jwt.MissingRequiredClaimError as error:
            raise InvalidToken(f"The token has no {error.claim}.") from None
        except jwt.PyJWTError:
            raise InvalidToken("The token is not valid.") from None
        if not _is_access_token(header, claims):
            raise InvalidToken("The token is not an access token.")
        if "cnf" in claims:
            raise InvalidToken("The token is bound to a key, and only plain bearer tokens are taken.")
        return claims


def _header_of(token: str) -> Claims:
    if len(token) > MAX_TOKEN_CHARACTERS:
        raise InvalidToken(f"A token may take at most {MAX_TOKEN_CHARACTERS} characters.")
    try:
        header = jwt.get_unverified_header(token)
    except jwt.PyJWTError:
        raise InvalidToken(
            "The token is not a JWT. Have the provider issue JWTs for this resource."
        ) from None
    if header.get("alg") not in ALGORITHMS:
        raise InvalidToken("The token is not signed with an algorithm that has public keys.")
    return header


def _is_access_token(header: Claims, claims: Claims) -> bool:
    """RFC 9068 gives them a type. Many providers don't, and theirs are told from ID tokens by the claims."""
    kind = str(header.get("typ", "jwt")).lower().removeprefix("application/")
    if kind != "jwt":
        return kind == "at+jwt"
    is_id_token = "at_hash" in claims or claims.get("typ") == "ID" or claims.get("token_use") == "id"
    return not is_id_token and any(name in claims for name in ("scope", "scp", "client_id"))


def _client_of(claims: Claims) -> str | None:
    client = next((claims[name] for name in CLIENT_CLAIMS if claims.get(name)), None)
    if client is not None and not (isinstance(client, str) and len(client) <= MAX_CLIENT_CHARACTERS):
        raise InvalidToken(f"The token's client is not text of at most {MAX_CLIENT_CHARACTERS} characters.")
    return client


def _default_user(claims: Claims, resource: Resource) -> Principal:
    scope = [] if resource.has_permission_source else claims.get("scope", claims.get("scp", []))
    try:
        granted = scope.split() if isinstance(scope, str) else scope
        # Some providers grant any scope that a client asks for, so none may stand for every permission.
        return Principal("user:" + encode_id(claims["sub"]), [name for name in granted if name != EVERYTHING])
    except (TypeError, ValueError):
        raise InvalidToken("The token's sub or scope can't be read.") from None
