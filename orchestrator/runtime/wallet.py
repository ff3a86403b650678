"""The tokens of one run's agents and calls. They live only here; the log gets their claims."""

import asyncio
import threading
from collections.abc import Callable

from counterfoil.credentials import Claims, Token, TokenError
from counterfoil.orchestrator.core.state import AgentState, CallState, State
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.services import WriteAccess

FRESH_SECONDS = 30
"""A downstream service gets a token with at least this long to live, if the grant has."""


class Wallet:
    def __init__(self, access: WriteAccess, journal: Journal, wake_driver: Callable[[], None]) -> None:
        self._issuer, self._tools = access.issuer, access.catalogue.tools
        self._journal, self._wake_driver = journal, wake_driver
        self._tokens: dict[str, Token] = {}
        self._unsaved: dict[str, Claims] = {}
        self._awaited: dict[str, asyncio.Event] = {}
        self._ended_grants: set[str] = set()
        self._closed = False

    def unlogged(self) -> list[Claims]:
        """The claims that the journal has yet to be given."""
        if not self._unsaved:
            return []
        logged = self._journal.state.tokens
        return [claims for claims in self._unsaved.values() if claims.jti not in logged]

    def note_saved(self) -> None:
        """The journal has committed all that it was given."""
        for id in list(self._unsaved):
            if id in self._journal.state.tokens:
                del self._unsaved[id]
                if saved := self._awaited.pop(id, None):
                    saved.set()

    def note_endings(self, state: State) -> None:
        """Take word of a revocation from a newer state than the driver has read."""
        self._ended_grants.update(id for id, agent in state.agents.items() if agent.ending)

    def close(self) -> None:
        """The driver is leaving, and could not log another token."""
        self._closed = True

    def verified(self, agent: AgentState, now: float) -> str | None:
        """The id of the agent's token, or None if it can't have a valid one."""
        try:
            return self._issuer.verify(self._agent_token(agent, now, until=now), now=now).jti
        except TokenError:
            return None

    def for_call(self, call: CallState, audience: str) -> Token:
        """The driver starts to save its claims at once."""
        self.require_live(call)
        now, agent = self._journal.now(), self._journal.state.agents[call.agent.grant.id]
        token = self._issuer.for_call(
            self._agent_token(agent, now, until=now + FRESH_SECONDS),
            audience=audience,
            call_id=call.id,
            tool=call.tool,
            arguments=call.arguments or {},
            permission=self._tools[call.tool].permission,
            now=now,
        )
        self._unsaved[token.claims.jti] = token.claims
        self._wake_driver()
        return token

    async def wait_until_saved(self, token: Token) -> None:
        await self._awaited.setdefault(token.claims.jti, asyncio.Event()).wait()

    def require_live(self, call: CallState) -> None:
        grant = call.agent.grant.id
        if grant in self._ended_grants or self._journal.state.agents[grant].ending:
            raise TokenError(f"the grant {grant} has ended, so its calls get no more tokens", "expired")
        if self._closed:
            raise TokenError("this process no longer drives the run, so it can't log a token", "expired")

    def _agent_token(self, agent: AgentState, now: float, *, until: float) -> Token:
        """Minted again, down the chain, when it would not last `until`."""
        state, grant = self._journal.state, agent.grant
        token = self._tokens.get(grant.id)
        if token:
            lasts_as_long_as_grant = grant.expires_at is not None and token.claims.exp > grant.expires_at - 1
            if token.claims.exp > (now if lasts_as_long_as_grant else until):
                return token
        needed = (self._tools[name].permission for name in grant.tools if name in self._tools)
        permissions = frozenset(name for name in needed if name and state.holds(name))
        if agent.parent:
            parent = self._agent_token(agent.parent, now, until=until)
            permissions &= parent.claims.permissions
            token = self._issuer.exchange(parent, grant, permissions=permissions, now=now)
        else:
            token = self._issuer.mint(state.user, grant, task=state.id, permissions=permissions, now=now)
        self._tokens[grant.id] = token
        self._unsaved[token.claims.jti] = token.claims
        return token


class CallTokens:
    """The tokens that one start of a call asks for. They stop when it ends, and never reach its result."""

    def __init__(self, wallet: Wallet, call: CallState, access: WriteAccess) -> None:
        self._wallet, self._call = wallet, call
        self._redact, self._seconds = access.keys.redact, access.catalogue.limits.host_seconds
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._signatures: list[str] = []
        self._open = True

    def close(self) -> None:
        self._open = False

    def mint(self, audience: str) -> str:
        """A thread waits until the token is in the log. The event loop can't, since it does the saving."""
        if threading.get_ident() == self._loop_thread:
            return self._mint(audience).text
        self._require_open()  # the loop may be gone by now
        minting = asyncio.run_coroutine_threadsafe(self._mint_and_save(audience), self._loop)
        try:
            return minting.result(self._seconds)
        except TimeoutError:
            minting.cancel()
            raise TokenError(
                f"the token could not be logged in {self._seconds:g} seconds (Limits.host_seconds)"
            ) from None

    def _require_open(self) -> None:
        if not self._open:
            raise RuntimeError("This call has ended, so it can't have a token. Ask for it during the call.")

    def _mint(self, audience: str) -> Token:
        self._require_open()
        token = self._wallet.for_call(self._call, audience)
        self._signatures.append(token.text.rpartition(".")[2])
        return token

    async def _mint_and_save(self, audience: str) -> str:
        token = self._mint(audience)
        await self._wallet.wait_until_saved(token)
        self._wallet.require_live(self._call)  # the append has shown what other processes did before it
        return token.text

    def redact(self, text: str) -> str:
        text = self._redact(text)
        for signature in self._signatures:
            text = text.replace(signature, "[redacted]")
        return text
