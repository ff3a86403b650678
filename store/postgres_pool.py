"""Connections to PostgreSQL: made when needed, made again when lost, and their errors explained."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import asyncpg
from asyncpg import exceptions

from counterfoil.store.errors import StoreError
from counterfoil.store.postgres_url import NO_CHANNEL_BINDING, Server, malformed

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record] | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

T = TypeVar("T")

RECONNECT_SECONDS = 0.25
POOLER_TRIALS = 5

# Set after connecting, since PgBouncer refuses a login that brings settings.
_SETTINGS = {
    "client_min_messages": "warning",  # which is how VACUUM tells of a table that it skipped
    "default_transaction_isolation": "read committed",
    # Every query here is a walk along an index. A plan cached while a table was small must not scan it.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    # The locks of a machine that vanished are freed in about half a minute, not two hours.
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
_SET = "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS setting (name, value)"
# Only remote_apply promises more than "on".
_COMMIT_DURABLY = """
SELECT set_config('synchronous_commit', CASE level WHEN 'remote_apply' THEN level ELSE 'on' END, false)
FROM current_setting('synchronous_commit') AS level
"""
_LOST = (
    OSError,
    exceptions.InterfaceError,
    exceptions.InternalClientError,
    exceptions.OperatorInterventionError,
    exceptions.PostgresConnectionError,
    exceptions.IdleInTransactionSessionTimeoutError,
    exceptions.TooManyConnectionsError,
)
_FIXES = {
    "53100": "can't grow: the server's disk is full. Free some space and try again",
    "53200": "is out of memory. If many runs are live, raise the server's max_locks_per_transaction",
    "55P03": "is locked by another connection. End that transaction, or try again",
    "25006": "is read-only. Connect to the primary server, or open it with read_only=True",
    "42501": "denies this role access. Grant it rights on the schema and the counterfoil_ tables",
    "28000": "refused the login. Check the user name and the server's pg_hba.conf",
    "28P01": "refused the login. Check the user name and password",
    "3D000": "does not exist. Create the database first, for example with createdb",
    "42704": "has a ?parameter in its URL that neither libpq nor the server knows. Correct or remove it",
    "42P07": "has a counterfoil_ table that is not ours. Choose another database or schema",
}


class Lost(StoreError):
    """The server could not be reached, or went away. Trying again may work."""


async def _keep_as_it_is(_: Connection) -> None:
    pass


class Pool:
    def __init__(
        self,
        server: Server,
        location: str,
        *,
        size: int,
        read_only: bool,
        timeout: float,
        on_connect: Callable[..., Coroutine[Any, Any, None]] = _keep_as_it_is,
    ) -> None:
        self._server, self._location, self._timeout = server, location, timeout
        self._on_connect = on_connect
        self._connect_timeout = server.connect_timeout or max(timeout, 5)
        self._checking = False
        self._sockets: list[socket.socket] = []
        self._lost = asyncio.Event()
        self._settings = {**server.settings, **_SETTINGS, "lock_timeout": str(max(1, round(timeout * 1000)))}
        if read_only:
            self._settings["default_transaction_read_only"] = "on"
        self._pool = asyncpg.create_pool(
            server.dsn,
            min_size=0,
            max_size=size,
            # A connection that was retired or reset would lose its advisory locks.
            max_queries=sys.maxsize,
            max_inactive_connection_lifetime=0,
            reset=_keep_as_it_is,
            init=self._prepare,
            timeout=self._connect_timeout,
        )

    async def _prepare(self, connection: Connection) -> None:
        its_socket = connection._transport.get_extra_info("socket")  # type: ignore[union-attr]
        self._sockets = [its_socket, *(other for other in self._sockets if other.fileno() >= 0)]
        connection.add_termination_listener(lambda _: self._lost.set())
        if its_socket.family != socket.AF_UNIX:
            for option in self._server.socket_options:
                its_socket.setsockopt(*option)
        # A pooler that has no session to spare lets a client log in, and then keeps it waiting.
        async with asyncio.timeout(self._connect_timeout):
            if self._checking:
                await self._require_own_session(connection)
            await connection.execute(_SET, list(self._settings), list(self._settings.values()))
            await connection.execute(_COMMIT_DURABLY)
            await self._on_connect(connection)
        self._lost.clear()

    async def _require_own_session(self, connection: Connection) -> None:
        """Runs before anything is set or prepared, which would stay behind for a pooler's other clients."""
        # A pooler tells its clients a process id of its own making.
        direct = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid():d}"
        if await connection.execute(direct) == "SELECT 1":
            return
        other = await asyncpg.connect(self._server.dsn, timeout=self._connect_timeout)
        try:
            shared = await _share_sessions(connection, other)
        finally:
            other.terminate()
        if shared:
            raise StoreError(
                f"{self._location} is behind a pooler in transaction or statement mode, which would hand "
                "this process's locks to other clients. Use session mode (in PgBouncer, pool_mode=session), "
                "or connect to the server directly."
            )

    async def lost_within(self, seconds: float) -> bool:
        """For a pool of one: whether its connection ends in that time, or has since the last call."""
        try:
            async with asyncio.timeout(seconds):
                await self._lost.wait()
        except TimeoutError:
            return False
        self._lost.clear()
        return True

    @staticmethod
    def cut(connection: Connection) -> None:
        with suppress(exceptions.InterfaceError):  # it has ended already
            connection.terminate()

    def disown(self) -> None:
        """A forked child's copies of the sockets would keep a dead parent's sessions, and their locks, alive.

        The descriptors stay open, on the null device, since objects here still refer to them by number.
        """
        null = os.open(os.devnull, os.O_RDWR)
        for its_socket in self._sockets:
            if its_socket.fileno() >= 0:
                os.dup2(null, its_socket.fileno(), inheritable=False)
        os.close(null)

    async def close(self) -> None:
        await self._pool
        with suppress(*_LOST):  # by then, asyncpg has cut the connections that it couldn't close
            await asyncio.wait_for(self._pool.close(), self._timeout)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        try:
            async with (await self._pool).acquire() as connection:
                try:
                    yield connection
                except _LOST:
                    self.cut(connection)
                    raise
        except exceptions.ClientConfigurationError as error:
            if "root certificate file" in str(error):
                raise StoreError(
                    f"{self._location} has no certificate to be verified against. Name one with "
                    "sslrootcert=FILE in the URL, or trust the system's with sslrootcert=system."
                ) from None
            raise malformed(self._location) from None
        except _LOST as error:
            raise Lost(
                f"{self._location} can't be reached. Check that the server is up and the URL is right, and "
                f"that any pooler has sessions to spare. ({type(error).__name__}: {error})"
                + (f" {NO_CHANNEL_BINDING}" if self._server.wants_channel_binding else "")
            ) from error
        except exceptions.PostgresError as error:
            fix = _FIXES.get(getattr(error, "sqlstate", ""), "failed")
            raise StoreError(f"{self._location} {fix}. (PostgreSQL: {error})") from error

    async def check(self) -> None:
        """Connect once, without retrying, and see that a connection is a session of its own."""
        self._checking = True
        try:
            async with self.connection():
                pass
        except (ValueError, OverflowError, IndexError):
            raise malformed(self._location) from None
        finally:
            self._checking = False

    async def run(self, job: Callable[[Connection], Awaitable[T]], *, retry: bool = True) -> T:
        """Do `job`, and again on a new connection whenever one is lost, until the timeout."""
        deadline, pause = None, 0.01
        while True:
            try:
                # Longer than a wait for a lock, so that only a silent server runs into it.
                async with self.connection() as connection, asyncio.timeout(2 * self._timeout + 1):
                    return await job(connection)
            except Lost:
                deadline = deadline or time.monotonic() + self._timeout
                if not retry or self._pool.is_closing() or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, RECONNECT_SECONDS)


async def _share_sessions(first: Connection, second: Connection) -> bool:
    """Whether a pooler gives one connection's session to the other, or moves it to another session."""
    try:
        async with first.transaction():
            session = await _session_id(first)
    except exceptions.PostgresConnectionError as error:
        if "statement pooling" in f"{error} {error.__cause__}":
            return True
        raise
    for _ in range(POOLER_TRIALS):  # other clients' traffic could hide it once
        async with second.transaction():
            if await _session_id(second) == session:
                return True
            async with first.transaction():
                if await _session_id(first) != session:
                    return True
    return False


async def _session_id(connection: Connection) -> int:
    statement = await connection.prepare("SELECT pg_backend_pid()", name="")  # unnamed, so it isn't kept
    return int(await statement.fetchval())
