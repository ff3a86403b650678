"""Who is acting and with what authority: users, scopes, grants, tokens and keys."""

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
from counterfoil.credentials.principal import Principal
from counterfoil.credentials.scope import Scope

__all__ = [
    "BadSignature",
    "Constraint",
    "CredentialsError",
    "Grant",
    "KeysError",
    "Kind",
    "OneOf",
    "Principal",
    "Range",
    "Scope",
    "ScopeError",
    "TokenError",
    "Under",
    "UnknownKey",
    "meet",
]
