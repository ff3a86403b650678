"""The API's own refusals. `status` is the HTTP status that a web application would answer with."""


class CounterfoilError(Exception):
    status = 500


class BadRequest(CounterfoilError, ValueError):
    status = 400


class Forbidden(CounterfoilError):
    status = 403


class NotFound(CounterfoilError):
    status = 404


class Conflict(CounterfoilError):
    status = 409


class SessionBusy(Conflict):
    """An earlier run of the session, `run_id`, waits for an approval or for the user's answer."""

    run_id: str

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"Run {self.run_id} of this session waits for an approval or an answer. Give it, or cancel."


class Gone(CounterfoilError):
    """The approval request or the question has expired, or the run has been erased."""

    status = 410


class Unavailable(CounterfoilError):
    """A service of the host gave no answer. Nothing was recorded, so the request can be made again."""

    status = 503


class LogError(CounterfoilError):
    """The log can't be trusted or understood, or can't be signed with the keys at hand."""
