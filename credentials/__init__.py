"""Who is acting and with what authority: users, scopes, grants, tokens and keys."""

from counterfoil.credentials.claims import Claims
from counterfoil.credentials.constraints import Constraint, Kind, OneOf, Range, Under, meet
from counterfoil.credentials.errors import (
    BadSignature,
    CredentialsError,
    KeysError,
    ScopeError,
    TokenError,
    UnknownKey,
)
from counterfoil.credentials.grants import Grant
from counterfoil.credentials.keys import Keys
from counterfoil.credentials.principal import Principal
from counterfoil.credentials.scope import Scope
from counterfoil.credentials.tokens import Issuer, Token
from counterfoil.credentials.verifier import Verifier

__all__ = [
    "BadSignature",
    "Claims",
    "Constraint",
    "CredentialsError",
    "Grant",
    "Issuer",
    "Keys",
    "KeysError",
    "Kind",
    "OneOf",
    "Principal",
    "Range",
    "Scope",
    "ScopeError",
    "Token",
    "TokenError",
    "Under",
    "UnknownKey",
    "Verifier",
    "meet",
]
