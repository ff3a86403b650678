import pytest

from counterfoil.agents import Agent
from counterfoil.orchestrator import Orchestrator


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def serve(tmp_path):
    def serve(*tools, delegates=(), **options):
        return Orchestrator(
            Agent("desk", tools=tools, delegates=delegates), store=tmp_path / "runs.db", **options
        )

    return serve
