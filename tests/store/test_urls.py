"""PostgreSQL URLs as hosting providers and other drivers write them."""

import asyncio
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from counterfoil.store import Store, StoreError
from tests.servers import temporary_postgres
from tests.store.helpers import sql

pytestmark = pytest.mark.anyio


@pytest.fixture
def kind():
    return "postgres"


@pytest.fixture(autouse=True)
def no_certificates_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def self_signed():
    """A certificate for 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test server")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The URL of a server that offers TLS, and a file with its certificate."""
    certificate, key = self_signed()
    (trusted := tmp_path_factory.mktemp("tls") / "trusted.pem").write_bytes(certificate)
    with temporary_postgres(tls=(certificate, key)) as server:
        yield server.url().partition("?")[0], trusted


async def encrypted(url):
    async with Store(url) as store:
        [(found,)] = await store._db.fetch("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        return found


async def test_libpqs_own_parameters_connect_and_take_effect(location):
    extras = (
        "channel_binding=prefer&gssencmode=disable&connect_timeout=10&client_encoding=utf8&sslsni=1"
        "&keepalives=1&keepalives_idle=31&keepalives_interval=7&keepalives_count=4&tcp_user_timeout=9000"
        "&application_name=shop&options=-c%20work_mem%3D5MB&statement_timeout=60s"
    )
    async with Store(f"{location}&{extras}") as store:
        names = "application_name", "work_mem", "statement_timeout"
        assert [(await store._db.fetch(f"SHOW {name}"))[0][0] for name in names] == ["shop", "5MB", "1min"]
        [its_socket] = store._db._readers._sockets
        assert its_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert its_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 4


async def test_connect_timeout_bounds_the_wait_for_a_silent_server():
    pytest.importorskip("asyncpg")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ann@127.0.0.1:{silent.getsockname()[1]}/runs?connect_timeout=1"
        with pytest.raises(StoreError, match="TimeoutError"):
            await asyncio.wait_for(Store(url, timeout=600).open(), 60)


@pytest.mark.parametrize(
    "demand", ["ssl=require", "ssl=true", "ssl=verify-full&sslrootcert=system", "requiressl=1"]
)
async def test_a_demand_for_tls_is_never_met_with_a_plain_connection(demand, location):
    with pytest.raises(StoreError, match=r"rejected SSL|no file of trusted"):
        await Store(f"{location}&{demand}").open()  # beside sslmode=disable


@pytest.mark.parametrize(
    ("name", "value", "variable"),
    [
        ("require_auth", "scram-sha-256", "PGREQUIREAUTH"),
        ("gssencmode", "require", "PGGSSENCMODE"),
        ("sslcertmode", "require", "PGSSLCERTMODE"),
        ("sslcrldir", "revoked", "PGSSLCRLDIR"),
        ("channel_binding", "required", "PGCHANNELBINDING"),
    ],
)
async def test_a_security_setting_that_cannot_be_honoured_is_named(name, value, variable, monkeypatch):
    pytest.importorskip("asyncpg")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ann@127.0.0.1:{silent.getsockname()[1]}/runs"
        with pytest.raises(StoreError, match=f"{name}.*no connection was made"):
            await Store(f"{url}?{name}={value}").open()
        monkeypatch.setenv(variable, value)
        with pytest.raises(StoreError, match=f"{variable}.*no connection was made"):
            await Store(url).open()


async def test_a_misspelt_parameter_is_named(location):
    with pytest.raises(StoreError, match=r"Correct or remove it.*sslmod"):
        await Store(f"{location}&sslmod=require").open()


@pytest.mark.long
async def test_ssl_require_encrypts(tls):
    url, _ = tls
    assert await encrypted(f"{url}?ssl=require")
    assert not await encrypted(f"{url}?ssl=false")
    with pytest.raises(StoreError, match="sslrootcert=system"):
        await encrypted(f"{url}?ssl=verify-full")


@pytest.mark.long
async def test_required_channel_binding_connects_only_to_a_verified_server(
    tls, monkeypatch, caplog, tmp_path
):
    url, trusted = tls
    url += "?sslmode=require&channel_binding=require"
    (stranger := tmp_path / "stranger.pem").write_bytes(self_signed()[0])
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(stranger))
    with pytest.raises(StoreError, match=r"CERTIFICATE_VERIFY_FAILED.*channel_binding=require"):
        await encrypted(url)
    assert await encrypted(f"{url}&sslrootcert={trusted}")
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(trusted))
    assert await encrypted(url)
    assert "asyncpg has no channel binding" in caplog.text


async def test_synchronous_commit_is_raised_to_on_and_never_lowered(server):
    url = server.new_database()
    database = url.partition("?")[0].rpartition("/")[2]
    for configured, used in ("remote_apply", "remote_apply"), ("off", "on"), ("local", "on"):
        await sql(url, f"ALTER DATABASE {database} SET synchronous_commit = {configured}")
        async with Store(url) as store, store._db._writer.connection() as connection:
            assert await connection.fetchval("SHOW synchronous_commit") == used
