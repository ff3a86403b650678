"""A gate's inputs. What a caller's visit appends is worked out anew against each state that it meets."""

from collections.abc import Mapping

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import Job
from counterfoil.orchestrator.log.gate_journal import GateJournal
from counterfoil.orchestrator.runtime.gates.visits import Visit
from counterfoil.orchestrator.runtime.inbox import Draft, Inbox, Tenure
from counterfoil.orchestrator.runtime.wallet import Wallet


class _NoTenure(Tenure):
    """No driver holds a gate as a whole, so none can lose it."""

    has_fence = True
    over = False


class GateInbox(Inbox):
    _journal: GateJournal

    def __init__(
        self,
        journal: GateJournal,
        wallet: Wallet,
        catalogue: str,
        visits: Mapping[str, Visit],
        *,
        checks_ask_host: bool,
    ) -> None:
        tenure = _NoTenure(journal, (0, 0))
        tenure.begun = True
        super().__init__(journal, tenure, wallet, checks_ask_host=checks_ask_host)
        self._catalogue, self._visits = catalogue, visits
        self._expected: dict[Visit, None] = {}
        self._abandoned = False
        self._dropped_checks: set[Job | None] = set()

    def expect(self, visit: Visit) -> None:
        """It joins the next save, and not one that is under way."""
        self._expected[visit] = None

    def expects(self, visit: Visit) -> bool:
        return visit in self._expected

    def post_expected(self) -> list[Visit]:
        visits, self._expected, self._abandoned = list(self._expected), {}, False
        for visit in visits:
            self.post(visit.opening)
        return visits

    def abandon(self) -> None:
        """The run can't be read, so there is no use in trying again until someone asks."""
        self.keep_only()
        self._abandoned = True

    @property
    def empty(self) -> bool:
        return self._abandoned or super().empty

    def drop_checks(self) -> None:
        """Forget the host's unsaved answers about calls."""
        self._drafts = [draft for draft in self._drafts if not isinstance(draft.event, ev.CallPrepared)]

    def unsaved_checks(self) -> set[Job | None]:
        return {draft.job for draft in self._drafts if isinstance(draft.event, ev.CallPrepared)}

    def take_dropped_checks(self) -> set[Job | None]:
        """The jobs whose checks were passed over as obsolete. The next conflict may bring such a job back."""
        dropped, self._dropped_checks = self._dropped_checks, set()
        return dropped

    def returned_calls(self) -> set[str]:
        return {draft.event.call for draft in self._drafts if isinstance(draft.event, ev.CallReturned)}

    def is_ours(self, job: Job) -> bool:
        state = self._journal.state
        return job in state.jobs and state.outside_call_of(job).holder in self._visits

    def _feed(self, draft: Draft, revision: int) -> None:
        journal, event = self._journal, draft.event
        if isinstance(event, ev.CallPrepared) and self._is_obsolete(draft):
            self._dropped_checks.add(draft.job)
        if not draft.job:
            journal.summarize_if_due(revision)
        if self._needs_our_code(draft):
            journal.feed(ev.GateOpened(catalogue=self._catalogue), journal.now(), revision)
        if isinstance(event, ev.CallOpened):
            visit = self._visits.get(event.holder)
            if visit and (needed := visit.next_input(journal.state, journal.first)):
                journal.feed(needed, journal.now(), revision)
        else:
            super()._feed(draft, revision)

    def _needs_our_code(self, draft: Draft) -> bool:
        """What this process shows or runs is judged by its own declarations, whoever used the gate last."""
        if self._journal.state.catalogue == self._catalogue or self._is_obsolete(draft):
            return False
        return bool(draft.job) or isinstance(draft.event, ev.CallOpened | ev.ToolsRequested)

    def _is_obsolete(self, draft: Draft) -> bool:
        return super()._is_obsolete(draft) or bool(draft.job and not self.is_ours(draft.job))

    def _is_late_result(self, event: ev.Input) -> bool:
        known = isinstance(event, ev.CallReturned) and event.call in self._journal.state.calls
        return known and super()._is_late_result(event)
