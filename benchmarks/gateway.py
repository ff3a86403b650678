"""`counterfoil serve` beside FastMCP's proxy, in front of one upstream server: `make bench-gateway`.

Ours verifies an RS256 token, checks a permission and a relation, and logs each call to SQLite with its
default settings. FastMCP's does none of that. The gateways take turns, and the median round counts.
It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median
from threading import Thread

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks.gateway_servers import RELATIONS
from counterfoil.agents import Agent
from counterfoil.orchestrator import Orchestrator

SERVERS = Path(__file__).absolute().with_name("gateway_servers.py")
US, PLAIN, CONNECTED = "Counterfoil", "FastMCP, plain", "FastMCP, one shared session"
CLIENTS, PROTOCOL = 50, "2026-07-28"
KEY = rsa.generate_private_key(65537, 2048)


class Provider(BaseHTTPRequestHandler):
    """One document serves as both the discovery document and the key set."""

    def do_GET(self):
        issuer = f"http://127.0.0.1:{self.server.server_port}"
        key = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"issuer": issuer, "jwks_uri": issuer, "keys": [key]}).encode())

    def log_message(self, *_):
        pass


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None:
                    sys.exit(f"{command} ended before it listened.")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def calls_of(port, issuer, user, count):
    """The seconds of each call. An SDK's client would take more of the processor than the gateway does."""
    claims = {"iss": issuer, "aud": f"http://127.0.0.1:{port}/mcp", "sub": str(user), "scope": "note:read"}
    headers = {
        "Authorization": "Bearer " + jwt.encode(claims | {"exp": time.time() + 3600}, KEY, "RS256"),
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": PROTOCOL,
        "Mcp-Method": "tools/call",
        "Mcp-Name": "read_note",
    }
    meta = {
        "io.modelcontextprotocol/protocolVersion": PROTOCOL,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "read_note", "arguments": {"id": user}, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    times = []
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        for _ in range(count):
            start = time.perf_counter()
            connection.request("POST", "/mcp", body, headers)
            answer = connection.getresponse().read().decode()
            times.append(time.perf_counter() - start)
            if f'"Note {user}."' not in answer:
                raise RuntimeError(f"A call failed: {answer}")
    return times


def one_round(port, issuer, calls):
    """The milliseconds of a lone call, and the calls a second of all the clients, each a user of its own."""
    lone_ms = median(calls_of(port, issuer, 0, calls)) * 1e3
    with ThreadPoolExecutor(CLIENTS) as clients:
        start = time.perf_counter()
        made = clients.map(partial(calls_of, port, issuer, count=max(1, calls // 10)), range(CLIENTS))
        return lone_ms, sum(map(len, made)) / (time.perf_counter() - start)


async def write_tuples(db):
    async with Orchestrator(Agent("setup"), store=db, relation_model=RELATIONS) as app:
        await app.relations.write([(f"user:{n}", "reader", f"note:{n}") for n in range(CLIENTS)])


def start_gateways(stack, fastmcp_python, issuer, transport):
    """Gives each one's port."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    asyncio.run(write_tuples(folder / "runs.db"))
    upstream = [sys.executable, str(SERVERS), "upstream"]
    if transport == "http":
        port = free_port()
        stack.enter_context(listening([*upstream, port], port))
        upstream = f"http://127.0.0.1:{port}/mcp"
    ports = {name: free_port() for name in (US, PLAIN, CONNECTED)}
    serve = [sys.executable, "-m", "counterfoil.orchestrator.cli", "serve", "gateway_servers:app"]
    flags = ["--url", f"http://127.0.0.1:{ports[US]}", "--issuer", issuer, "--requests-per-minute", 10**6]
    commands = {
        US: serve + flags,
        PLAIN: [fastmcp_python, SERVERS, "plain_proxy", ports[PLAIN]],
        CONNECTED: [fastmcp_python, SERVERS, "connected_proxy", ports[CONNECTED]],
    }
    environment = os.environ | {
        "UPSTREAM": json.dumps(upstream),
        "PYTHONPATH": str(SERVERS.parent),
        "FASTMCP_LOG_LEVEL": "WARNING",
    }
    for name, command in commands.items():
        stack.enter_context(listening(command, ports[name], cwd=folder, env=environment))
    return ports


def measure(args, issuer, transport):
    """Prints the figures, and gives whether both targets are met."""
    with ExitStack() as stack:
        ports = start_gateways(stack, args.fastmcp_python.absolute(), issuer, transport)
        for port in ports.values():
            one_round(port, issuer, 10)  # opens the gates and the connections
        rounds = [
            {name: one_round(port, issuer, args.calls) for name, port in ports.items()}
            for _ in range(args.rounds)
        ]
    lone_ms = {name: median(each[name][0] for each in rounds) for name in ports}
    rate = {name: median(each[name][1] for each in rounds) for name in ports}
    print(f"\n{'Upstream on ' + transport:30}{'ms a lone call':>16}{f'calls/s, {CLIENTS} clients':>22}")
    for name in ports:
        print(f"{name:30}{lone_ms[name]:16.2f}{rate[name]:22.0f}")
    share, speedup = lone_ms[US] / lone_ms[PLAIN], rate[US] / rate[PLAIN]
    targets = {
        f"A lone call against the plain proxy's: {share:.2f}, at most 0.5": share <= 0.5,
        f"Calls a second against the plain proxy's: {speedup:.2f}, at least 3": speedup >= 3,
    }
    for what, is_met in targets.items():
        print(f"{what}: {'met' if is_met else 'MISSED'}", flush=True)
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fastmcp-python", type=Path, required=True)
    parser.add_argument("--upstream", nargs="+", choices=["stdio", "http"], default=["stdio", "http"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=200, help="Lone calls a round. A client makes a tenth.")
    args = parser.parse_args()
    provider = HTTPServer(("127.0.0.1", 0), Provider)
    Thread(target=provider.serve_forever, daemon=True).start()
    met = [measure(args, f"http://127.0.0.1:{provider.server_port}", each) for each in args.upstream]
    sys.exit(not all(met))
