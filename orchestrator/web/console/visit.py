"""One request of a person who has signed in, and what they may see."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from counterfoil.agents import File
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import same_user, tenant_of
from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import Forbidden, Gone, NotFound
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.web.console.rendering import render

AUDIT, OPERATE = "counterfoil:audit", "counterfoil:operate"
PAGE_SIZE = 25


@dataclass(frozen=True)
class Visit:
    app: Orchestrator
    request: Request
    form: Mapping[str, str]
    user: Principal
    held: Collection[str]
    """Of AUDIT and OPERATE."""
    can_sign_out: bool

    @property
    def audits(self) -> bool:
        return AUDIT in self.held

    def require(self, permission: str, action: str) -> None:
        if permission not in self.held:
            raise Forbidden(f"{action} needs the permission {permission}, which {self.user.id} lacks.")

    def owns(self, run: Run) -> bool:
        return same_user(run.user, self.user)

    async def run_of_tenant(self, run_id: str) -> Run:
        """Another tenant's run is as one that doesn't exist."""
        missing = NotFound(f"There is no run {run_id}, or it has been erased.")
        try:
            run = await self.app.get(run_id)
        except (NotFound, Gone):
            raise missing from None
        if tenant_of(run.user) != self.user.tenant:
            raise missing
        return run

    def query(self, name: str) -> str | None:
        """None for a field that was left empty."""
        return self.request.query_params.get(name, "").strip() or None

    def link(self, **changes: object) -> str:
        """To this page, with some of its query changed. None takes a field out."""
        fields = {**self.request.query_params, **changes}
        return "?" + urlencode({name: value for name, value in fields.items() if value})

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        return render(self.request, template, status, **values)

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self.request.state.base + path, 303)

    async def download(self, files: Sequence[File]) -> Response:
        """Whatever a file says that it is, a browser only saves it."""
        number = self.request.path_params["number"]
        if number >= len(files):
            raise NotFound("There is no such file.")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(files[number].name or 'file', '')}",
            "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
        }
        return Response(await files[number].read(), media_type="application/octet-stream", headers=headers)
