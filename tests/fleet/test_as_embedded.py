"""Tests of the embedded orchestrator, unchanged. Here `serve` sends every run through Temporal."""

# ruff: noqa: F401
import pytest

from tests.orchestrator.test_approvals import (
    test_a_cancelled_run_can_no_longer_be_approved_and_frees_its_session,
    test_an_expired_request_cannot_be_approved_and_does_not_block_its_session,
    test_of_two_waiting_calls_only_the_approved_one_runs,
    test_other_agents_go_on_and_a_live_run_takes_its_approval_from_elsewhere,
    test_the_tool_runs_as_the_requester_with_none_of_the_approvers_context,
)
from tests.orchestrator.test_delegation import test_revoking_a_grant_stops_its_subtree_and_spares_its_sibling
from tests.orchestrator.test_host import test_a_trial_run_waives_object_checks_and_nothing_else
from tests.orchestrator.test_sessions import (
    test_a_caller_who_goes_away_stops_the_run_and_does_not_block_the_session,
    test_a_run_cancelled_while_queued_never_starts,
    test_a_session_stays_serial_across_orchestrators,
    test_a_stream_refuses_on_entry,
    test_a_stream_shows_progress_and_nothing_private,
    test_leaving_a_stream_early_cancels_the_run_unless_it_waits,
    test_queued_prompts_are_refused_when_the_run_ahead_starts_to_wait,
    test_the_same_run_id_runs_once_and_is_not_anothers_to_read,
)

pytestmark = pytest.mark.anyio
