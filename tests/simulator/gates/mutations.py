"""Ways to break each guarantee that only a gate has room for. `../mutations.py` says how they work."""

import asyncio

from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.runtime.gates.visits import Reply
from tests.simulator.gates.simulation import GateSimulation
from tests.simulator.mutations import CORE, LOG, RUNTIME, changed
from tests.simulator.teeth import Mutation

GATES = RUNTIME + "gates."
GATE_MUTATIONS = []


def breaks(checker, *targets):
    def register(fault):
        name = fault.__name__.replace("_", " ")
        GATE_MUTATIONS.append(Mutation(checker, name, targets, fault, simulation=GateSimulation))

    return register


# Hidden


@breaks("Hidden", CORE + "outside:on_tools_requested")
def a_caller_is_shown_its_first_offer_for_ever(real, state, event, facts):
    return () if state.agents[event.grant].offer else real(state, event, facts)


@breaks("Hidden", GATES + "gate:Gate._offered")
def a_child_gate_is_shown_its_parents_tools(real, gate, state):
    agent = state.agents[gate.grant]
    if agent.ending or not agent.parent:
        return real(gate, state)
    return real(type(gate)(gate._services, gate._holders, gate._driver, agent.parent.grant.id), state)


# Checked


@breaks("Checked", CORE + "checks:approval_needed")
def a_call_through_a_gate_needs_no_approval(real, case):
    return None if case.agent.outside else real(case)


@breaks("Checked", GATES + "inbox:GateInbox._needs_our_code")
def a_call_is_judged_by_the_code_that_opened_the_gate(real, inbox, draft):
    return False


@breaks("Checked", CORE + "lifecycle:expire")
def an_approval_never_lapses(real, state, facts):
    for call in state.approved.values():
        call.expires_at = state.now + 10**9
    return real(state, facts)


# Narrower


@breaks("Narrower", CORE + "summaries:_agent_summary")
def a_summary_forgets_what_was_spent(real, agent):
    return changed(real(agent), calls_spent=0, totals_spent={})


@breaks("Narrower", GATES + "visits:outcome_of")
def a_delegation_gives_the_parents_own_gate(real, call):
    outcome = real(call)
    return outcome._replace(child=outcome.child and call.agent.grant.id)


# Revoked


@breaks("Revoked", GATES + "opening:Gates._lost_permissions")
def opening_again_takes_no_permission_away(real, gates, first, now):
    return set()


@breaks("Revoked", CORE + "lifecycle:on_revoked")
def a_child_gate_outlives_its_revocation(real, state, event, facts):
    return () if state.agents[event.grant].parent else real(state, event, facts)


@breaks("Revoked", RUNTIME + "jobs:Jobs.awaits_verdict")
def a_call_starts_on_its_verdict_from_before_an_outage(real, jobs, job):
    return False


# Recorded


@breaks("Recorded", GATES + "driver:GateDriver._fail")
def callers_are_answered_though_the_append_failed(real, driver, error, arrivals):
    driver._tell_of_saved(arrivals)
    real(driver, error, arrivals)


@breaks("Recorded", GATES + "gate:Gate.prompt")
async def a_prompt_is_not_logged(real, gate, prompt):
    pass


# Once


@breaks("Once", LOG + "gate_journal:GateJournal.may_have_dropped")
async def a_key_from_before_the_summary_is_forgotten(real, journal, grant, key):
    return False


@breaks("Once", GATES + "visits:Visit._is_same")
def a_key_is_not_bound_to_its_arguments(real, visit, call):
    return visit.opening.key is not None or real(visit, call)


@breaks("Once", GATES + "holders:Holders.has_died")
async def a_living_holder_passes_for_dead(real, holders, holder):
    return True


@breaks("Once", CORE + "outside:on_call_claimed")
def a_dead_holders_write_is_run_again(real, state, event, facts):
    for decision in real(state, event, facts):
        yield changed(decision, outcome="retry")


@breaks("Once", CORE + "outside:park_calls")
def an_approved_call_runs_without_a_repeat(real, state):
    return (parked for parked in real(state) if state.calls[parked.call].child)


@breaks("Once", GATES + "visits:_reply_to")
def an_unknown_outcome_is_told_as_a_plain_failure(real, call):
    content = '{"status": "ERROR", "code": 500, "message": "The tool failed."}'
    return Reply(id=call.id, status="error", content=content, code=500) if call.unknown else real(call)


@breaks("Once", CORE + "evolve:_hand_over_result")
def a_success_without_a_key_is_given_twice(real, state, call):
    kept = dict(state.uncollected)
    real(state, call)
    state.uncollected = kept


# Exact


@breaks("Exact", CORE + "summaries:_agent_summary")
def a_summary_forgets_the_last_offer(real, agent):
    return changed(real(agent), offer=ev.ToolsOffered(grant=agent.grant.id, tools=("none",)))


@breaks("Exact", LOG + "journal:Journal._add")
def an_event_is_saved_without_its_labels(real, journal, event):
    real(journal, event)
    if isinstance(event, ev.CallDenied):
        journal._entries[-1] = journal._entries[-1]._replace(labels=())


# Known


@breaks("Known", RUNTIME + "prompts:read_prompt")
def a_quoted_part_of_a_later_prompt_vouches(real, prompt):
    found = real(prompt)
    return found._replace(own_words=None) if found.text.startswith("Message") else found


# Bounded


@breaks("Bounded", GATES + "driver:GateDriver._reads_past_calls")
def a_quota_per_run_forgets_the_calls_before_the_summary(real, driver, opening):
    return False


# Allowed


@breaks("Allowed", GATES + "visits:Visit._is_same")
def a_repeat_with_a_key_is_a_conflict(real, visit, call):
    return (visit.opening.key is None or visit.is_saved) and real(visit, call)


@breaks("Allowed", GATES + "opening:Gates._lost_permissions")
def opening_again_takes_every_permission_away(real, gates, first, now):
    return set(first.user.permissions) if first.user else set()


# Ends


@breaks("Ends", GATES + "holders:Holders.has_died")
async def a_caller_waits_for_a_dead_holder(real, holders, holder):
    return False


@breaks("Ends", GATES + "driver:GateDriver._watch")
async def the_watch_outlives_its_gate(real, driver):
    await asyncio.shield(asyncio.sleep(10**6))


@breaks("Ends", GATES + "driver:GateDriver._has_work")
def a_call_stops_when_its_caller_leaves(real, driver):
    if not driver._arrivals and not driver._waiting:
        driver._jobs.cancel(keep=lambda job: driver.journal.state.calls[job.subject].attempts > 0)
        driver._visits.clear()
    return real(driver)
