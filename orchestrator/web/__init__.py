"""Your agents' tools over a network, for callers who are authenticated. Needs the `server` extra."""

from counterfoil.agents.extras import require

for _module in "mcp", "authlib", "jinja2", "ag_ui":
    require(_module, "server")  # before the imports below, which would fail without naming the fix

from counterfoil.orchestrator.web.asgi import service  # noqa: E402
from counterfoil.orchestrator.web.callers import Anonymous  # noqa: E402
from counterfoil.orchestrator.web.console.sign_in import SignIn  # noqa: E402
from counterfoil.orchestrator.web.exchange import TokenExchange  # noqa: E402
from counterfoil.orchestrator.web.oidc import OIDC  # noqa: E402

__all__ = ["OIDC", "Anonymous", "SignIn", "TokenExchange", "service"]
