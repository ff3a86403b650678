"""Starts an OpenID provider and the gateway on loopback. The first start installs what they need."""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from app import FILESYSTEM_SERVER, GIT_SERVER, HERE, RELATIONS

from counterfoil.agents import Agent
from counterfoil.orchestrator import Orchestrator

GIT_SERVER_PACKAGE = "mcp-server-git==2026.10.19"
FILES = {"handbook.txt": "The office opens at nine.", "salaries.txt": "The salaries are confidential."}
REPOS = ["website", "payroll"]
TUPLES = [
    ("user:ann", "writer", "file:handbook.txt"),
    ("user:ann", "reader", "file:salaries.txt"),
    ("user:ann", "writer", "repo:website"),
    ("user:bob", "reader", "file:handbook.txt"),
    ("user:bob", "reader", "repo:website"),
    ("user:bob", "reader", "repo:payroll"),
]


def install() -> None:
    if not FILESYSTEM_SERVER.exists():
        subprocess.run(["npm", "install", "--ignore-scripts", "--no-package-lock"], cwd=HERE, check=True)
    if not GIT_SERVER.exists():
        subprocess.run([sys.executable, "-m", "venv", GIT_SERVER.parents[1]], check=True)
        subprocess.run([GIT_SERVER.with_name("pip"), "install", "--quiet", GIT_SERVER_PACKAGE], check=True)


async def fill(data: Path) -> None:
    (data / "files").mkdir(parents=True)
    for name, text in FILES.items():
        (data / "files" / name).write_text(text)
    identity = ["-c", "user.name=ann", "-c", "user.email=ann@example.com", "-c", "commit.gpgsign=false"]
    for name in REPOS:
        repo = data / "repos" / name
        subprocess.run(["git", "init", "--quiet", repo], check=True)
        commit = ["commit", "--quiet", "--allow-empty", "--message", f"Begin the {name}"]
        subprocess.run(["git", "-C", repo, *identity, *commit], check=True)
    async with Orchestrator(Agent("setup"), store=data / "runs.db", relation_model=RELATIONS) as app:
        await app.relations.write(TUPLES)


def serve(data: Path, url: str, issuer: str) -> int:
    """Until Ctrl-C or SIGTERM. Gives the gateway's exit code."""
    command = ["node", HERE / "provider.mjs", issuer, f"{url}/mcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as provider:
        try:
            ready = provider.stdout.readline()
            if not ready:
                sys.exit("The OpenID provider did not start. It needs Node 22, and a free --provider-port.")
            print(ready, end="", flush=True)
            return run_gateway(data, url, issuer)
        finally:
            provider.terminate()


def run_gateway(data: Path, url: str, issuer: str) -> int:
    counterfoil = [sys.executable, "-m", "counterfoil.orchestrator.cli"]
    gateway = subprocess.Popen(
        [*counterfoil, "serve", "app:app", "--url", url, "--issuer", issuer],
        cwd=data,
        env=os.environ | {"PYTHONPATH": str(HERE)},
        start_new_session=True,  # or Ctrl-C would reach it twice, and a second signal cuts its calls short
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: gateway.terminate())
    return gateway.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--provider-port", type=int, default=8001)
    args = parser.parse_args()
    install()
    data = HERE / "data"
    if not data.exists():
        asyncio.run(fill(data))
    sys.exit(serve(data, f"http://127.0.0.1:{args.port}", f"http://127.0.0.1:{args.provider_port}"))
