"""The application's own login and permission service, which the assistant reuses."""

import hashlib
import secrets
import time

from anyio import to_thread
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker

from counterfoil.credentials import Principal
from examples.hr.tables import Employee, Login, RolePermission

LOGIN_SECONDS = 8 * 3600
SALT_BYTES = 16


def employee_id(user: Principal) -> int:
    return int(user.id.removeprefix("user:"))


def hash_password(password: str, salt: bytes | None = None) -> bytes:
    salt = salt or secrets.token_bytes(SALT_BYTES)
    return salt + hashlib.scrypt(password.encode(errors="replace"), salt=salt, n=2**14, r=8, p=1)


class Accounts:
    def __init__(self, sessions: async_sessionmaker[AsyncSession]) -> None:
        self._sessions = sessions

    async def log_in(self, tenant: str, id: int, password: str) -> str | None:
        """A bearer token, if the password is right."""
        async with self._sessions() as db:
            employee = await db.get(Employee, (tenant, id))
        stored = employee.password_hash if employee else b""
        given = await to_thread.run_sync(hash_password, password, stored[:SALT_BYTES])
        if not secrets.compare_digest(given, stored):
            return None
        token = secrets.token_urlsafe()
        async with self._sessions.begin() as db:
            db.add(Login(tenant, _digest(token), id, time.time() + LOGIN_SECONDS))
        return token

    async def user_of(self, token: str) -> Principal | None:
        live = select(Login).where(Login.token_hash == _digest(token), Login.expires_at > time.time())
        async with self._sessions() as db:
            login = await db.scalar(live)
        return Principal(f"user:{login.employee_id}", tenant=login.tenant) if login else None

    async def permissions(self, user: Principal, wanted: frozenset[str]) -> set[str]:
        """Asked when a run begins and again before each call, so a change of role counts at once."""
        held = select(RolePermission.permission).where(
            Employee.tenant == user.tenant,
            Employee.id == employee_id(user),
            RolePermission.tenant == Employee.tenant,
            RolePermission.role == Employee.role,
            RolePermission.permission.in_(wanted),
        )
        async with self._sessions() as db:
            return set(await db.scalars(held))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
