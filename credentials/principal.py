"""The user on whose behalf agents act."""

import re
from collections.abc import Iterable

from pydantic import field_serializer, field_validator

from counterfoil.credentials.model import Stored, omitted
from counterfoil.credentials.values import show, storable

EVERYTHING = "*:*:*"
_ID = re.compile(r"[^\s#*:]+(?::[^\s#*:]+)*")


def permission_set(permissions: Iterable[str]) -> frozenset[str]:
    if isinstance(permissions, str | bytes | dict) or not isinstance(permissions, Iterable):
        raise ValueError('permissions are a set or list of strings, such as {"orders:read"}')
    listed = list(permissions)
    if not all(isinstance(permission, str) and permission.strip() for permission in listed):
        raise ValueError("each permission must be a string that isn't blank")
    return frozenset(map(storable, listed))


class Principal(Stored):
    """A user whom the host has authenticated."""

    id: str
    permissions: frozenset[str] = omitted(frozenset())
    tenant: str = "default"

    def __init__(self, id: str, permissions: Iterable[str] = (), tenant: str = "default") -> None:
        super().__init__(id=id, permissions=permissions, tenant=tenant)  # type: ignore[call-arg]

    # Stored data is checked field by field, not passed to the signature above.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def has(self, permission: str) -> bool:
        """Exact and case-sensitive. `*:*:*` holds every permission, and nothing else is a wildcard."""
        return permission in self.permissions or EVERYTHING in self.permissions

    @field_validator("id")
    @classmethod
    def _one_subject(cls, id: str) -> str:
        if not (_ID.fullmatch(id) and id.isprintable()):
            raise ValueError(
                f'{show(id)} can\'t name one user: write an id such as "user:ann", '
                'without "#", "*", white space or invisible characters. '
                'For any other id, write "user:" + counterfoil.relations.encode_id(id)'
            )
        return id

    @field_validator("tenant")
    @classmethod
    def _plain_name(cls, tenant: str) -> str:
        if not tenant or tenant != tenant.strip() or not tenant.isprintable():
            raise ValueError(f"{show(tenant)} can't name a tenant: use visible text with no space around it")
        return tenant

    @field_validator("permissions", mode="before")
    @classmethod
    def _strings(cls, permissions: Iterable[str]) -> frozenset[str]:
        return permission_set(permissions)

    @field_serializer("permissions")
    def _sorted(self, permissions: frozenset[str]) -> list[str]:
        return sorted(permissions)


def tenant_of(user: Principal | None) -> str:
    """A run with no user belongs to the default tenant."""
    return user.tenant if user else "default"


def same_user(one: Principal | None, other: Principal | None) -> bool:
    """Whatever permissions each carries. Two tenants may each have a user of one name."""
    return one is not None and other is not None and (one.id, one.tenant) == (other.id, other.tenant)


def checked_tenant(name: str) -> str:
    """By the rule that a user's tenant follows."""
    return Principal("user:any", tenant=name).tenant
