"""What this package raises. No message holds a token or key material."""

from typing import Literal

ScopeReason = Literal["invalid", "not_held", "too_deep"]
TokenReason = Literal["invalid", "expired", "widening", "not_allowed", "unavailable"]


class CredentialsError(Exception):
    """The base of every error in this package."""


class ScopeError(CredentialsError, ValueError):
    """A constraint or a request to narrow can't be met. The message is safe to show to a model."""

    def __init__(self, message: str, reason: ScopeReason = "invalid") -> None:
        super().__init__(message)
        self.reason = reason


class TokenError(CredentialsError):
    """A token was refused, or can't be issued."""

    def __init__(self, message: str, reason: TokenReason = "invalid") -> None:
        super().__init__(message)
        self.reason = reason

    @property
    def status(self) -> int:
        """The HTTP status that a service should answer with."""
        return {"not_allowed": 403, "widening": 403, "unavailable": 503}.get(self.reason, 401)


class KeysError(CredentialsError):
    """Keys can't be read, written or used for what was asked."""


class UnknownKey(KeysError):
    """A signature names a key that the ring doesn't hold."""


class BadSignature(KeysError):
    """A signature doesn't match its data."""
