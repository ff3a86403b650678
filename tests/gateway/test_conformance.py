"""The protocol's own conformance suite against `counterfoil serve`, with the manual as its baseline."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import pytest

from counterfoil.orchestrator import Orchestrator
from tests.gateway.support import serving, with_node_22
from tests.models.programs import installed
from tests.servers import free_port

pytestmark = [pytest.mark.anyio, pytest.mark.long]

CHECKOUT = Path(__file__).parents[2]
SERVE = [sys.executable, "-m", "counterfoil.orchestrator.cli", "serve", "tests.gateway.conformance_app:app"]
IN_BOTH = {"tools-list", "tools-call-simple-text", "tools-call-error", "dns-rebinding-protection"}
MUST_HAVE_RUN = {
    "2025-11-25": IN_BOTH | {"server-initialize", "ping"},
    "2026-07-28": IN_BOTH
    | {"server-stateless", "http-header-validation", "http-custom-header-server-validation"},
}


class Check(NamedTuple):
    protocol: str
    scenario: str
    id: str
    status: str
    message: str | None

    def is_named_by(self, pattern):
        """What we don't serve must still be refused in valid messages."""
        scenario, _, id = pattern.partition(":")
        matches = fnmatchcase(self.scenario, scenario) and fnmatchcase(self.id, id or "*")
        return matches and self.id != "wire-schema-valid"


def not_served():
    """The patterns in the last column of the manual's table."""
    manual = (CHECKOUT / "docs/serving.md").read_text()
    section = manual.split("\n## What is not served\n")[1].split("\n## ")[0]
    cells = [line.split("|")[-2] for line in section.splitlines() if line.startswith("|")]
    return re.findall("`(.+?)`", " ".join(cells))


def run_suite(suite, endpoint, protocol, folder):
    command = [suite, "server", "--url", endpoint, "--requirements", protocol, "--output-dir", folder]
    subprocess.run(command, env=with_node_22(), stdout=subprocess.DEVNULL)  # it fails what is not served
    for report in folder.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", report.parent.name)[1]
        for check in json.loads(report.read_text()):
            yield Check(protocol, scenario, check["id"], check["status"], check.get("errorMessage"))


async def test_the_suite_fails_for_exactly_what_the_manual_says_is_not_served(tmp_path):
    suite = installed("conformance", "node_modules/.bin/conformance")
    url, db, checks = f"http://127.0.0.1:{free_port()}", tmp_path / "runs.db", []
    with serving([*SERVE, "--url", url, "--anonymous", "--db", db], cwd=CHECKOUT):
        for protocol in MUST_HAVE_RUN:
            checks += run_suite(suite, f"{url}/mcp", protocol, tmp_path / protocol)

    patterns = not_served()
    failed = [check for check in checks if check.status in ("FAILURE", "WARNING")]
    unexpected = [check for check in failed if not any(map(check.is_named_by, patterns))]
    stale = [pattern for pattern in patterns if not any(check.is_named_by(pattern) for check in failed)]
    assert (unexpected, stale) == ([], [])
    for protocol, scenarios in MUST_HAVE_RUN.items():
        passed = [check for check in checks if (check.protocol, check.status) == (protocol, "SUCCESS")]
        assert scenarios <= {check.scenario for check in passed}

    # The suite takes any text for a result, even a denial's. The log shows that its calls really ran.
    async with Orchestrator(store=db) as log:
        calls = [call for found in await log.runs() for call in (await log.get(found.id)).calls]
    outcomes = {(call.tool, call.code) for call in calls}
    assert {("test_simple_text", None), ("test_headers", None), ("test_error_handling", 400)} <= outcomes
