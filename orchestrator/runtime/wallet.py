"""The tokens of one run's agents. They live only here; the log gets their claims."""

from counterfoil.credentials import Claims, Issuer, Token, TokenError
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.state import AgentState, CallState, State

FRESH_SECONDS = 30
"""A downstream service gets a token with at least this long to live, if the grant has."""


class Wallet:
    def __init__(self, issuer: Issuer, catalogue: Catalogue) -> None:
        self._issuer, self._tools = issuer, catalogue.tools
        self._tokens: dict[str, Token] = {}
        self.unlogged: list[Claims] = []

    def verified(self, state: State, agent: AgentState, now: float) -> str | None:
        """The id of the agent's token, or None if it can't have a valid one."""
        try:
            return self._issuer.verify(self._token(state, agent, now, now), now=now).jti
        except TokenError:
            return None

    def for_call(self, state: State, call: CallState, audience: str, now: float) -> str:
        token = self._issuer.for_call(
            self._token(state, call.agent, now, now + FRESH_SECONDS),
            audience=audience,
            call_id=call.id,
            tool=call.tool,
            arguments=call.arguments or {},
            permission=self._tools[call.tool].permission,
            now=now,
        )
        self.unlogged.append(token.claims)
        return token.text

    def _token(self, state: State, agent: AgentState, now: float, until: float) -> Token:
        """Minted again down the chain when it would not last `until`."""
        grant, token = agent.grant, self._tokens.get(agent.grant.id)
        at_its_longest = token and grant.expires_at is not None and token.claims.exp > grant.expires_at - 1
        if token is None or token.claims.exp <= (now if at_its_longest else until):
            permissions = self._permissions(state, agent)
            if agent.parent:
                parent = self._token(state, agent.parent, now, until)
                token = self._issuer.exchange(
                    parent, grant, permissions=permissions & parent.claims.permissions, now=now
                )
            else:
                token = self._issuer.mint(state.user, grant, task=state.id, permissions=permissions, now=now)
            self._tokens[grant.id] = token
            self.unlogged.append(token.claims)
        return token

    def _permissions(self, state: State, agent: AgentState) -> frozenset[str]:
        needed = (self._tools[name].permission for name in agent.grant.tools if name in self._tools)
        return frozenset(name for name in needed if name and state.user and state.user.has(name))
