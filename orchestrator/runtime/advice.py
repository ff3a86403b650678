"""Warnings about a set-up that denies calls by mistake.

None is an error: a model may be loaded later, and a host's ids and permissions may serve other programs too.
"""

import re
from fnmatch import fnmatchcase
from functools import lru_cache

from counterfoil.agents.specs import AgentSpec, ToolSpec
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import EVERYTHING
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.log.journal import Journal
from counterfoil.orchestrator.runtime.host import logger
from counterfoil.relations.errors import InvalidModel, InvalidRequest
from counterfoil.relations.snapshot import Snapshot


@lru_cache(maxsize=4096)
def _loosely(permission: str) -> str:
    """Without its case, plurals and choice of separator."""
    return ":".join(word.removesuffix("s") for word in re.split(r"[\s_.:/-]+", permission.strip().casefold()))


class Advice:
    """Gives each warning once, so that a busy server's log stays readable."""

    def __init__(self, catalogue: Catalogue) -> None:
        specs: list[ToolSpec | AgentSpec] = [*catalogue.tools.values(), *catalogue.agents.values()]
        self._catalogue = catalogue
        self._related = any(spec.requires for spec in specs)
        self._permissions = {spec.permission for spec in specs if spec.permission}
        self._spellings = {_loosely(permission): permission for permission in sorted(self._permissions)}
        self._given: set[tuple[str, str]] = set()

    def consider(self, journal: Journal) -> None:
        """For a run or a gate that is about to be recorded."""
        user = journal.state.request.user
        if user is None or journal.state.request.trial:
            return
        if self._related:
            self._about_relations(user, journal.tenant.graph.at())
        if not user.has(EVERYTHING):
            self._about_permissions(user)

    def _about_relations(self, user: Principal, graph: Snapshot) -> None:
        if graph.source is None:
            self._warn(
                ("model", user.tenant),
                f"{next(iter(self._catalogue.requirements.values()))} requires a relation, but the tenant "
                f"{user.tenant!r} has no relation model, so every such check is denied. "
                "Give one in Orchestrator(relation_model=...).",
            )
            return
        try:
            graph.model.require_subject(user.id)
        except InvalidModel:  # this process lacks an extra, which the driver reports if it does too
            pass
        except InvalidRequest as error:
            self._warn(
                ("user", user.tenant),
                f"Every relation check is denied for the user {user.id!r}: {error}. "
                'Name the user as your tuples do, such as Principal("user:ann").',
            )

    def _about_permissions(self, user: Principal) -> None:
        for held in user.permissions - self._permissions:
            if "*" in held:
                meant = min((name for name in self._permissions if fnmatchcase(name, held)), default=None)
            else:
                meant = self._spellings.get(_loosely(held))
            if meant and not user.has(meant):
                self._warn(
                    ("permission", meant),
                    f"The user {user.id!r} holds {held!r}, which doesn't give {meant!r}. Permissions "
                    f"match exactly, and the only wildcard is {EVERYTHING!r}. Spell both the same.",
                )

    def _warn(self, topic: tuple[str, str], message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            logger.warning("%s", message)
