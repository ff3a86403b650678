"""Ways to break each guarantee.

Each function here takes the place of the library's function that it names, and gets that as `real`.
"""

import asyncio
import random
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import timedelta

from counterfoil.credentials import Principal
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.rules import TODAY, VERSIONS
from counterfoil.orchestrator.core.trace import Refusal
from counterfoil.relations.evaluation import Open
from counterfoil.store import Conflict, StoreError
from tests.simulator.simulation import KEYS
from tests.simulator.teeth import Mutation

CORE, RUNTIME = "orchestrator.core.", "orchestrator.runtime."
LOG, OPERATIONS = "orchestrator.log.", "orchestrator.operations."
MUTATIONS = []


def breaks(checker, *targets):
    def register(fault):
        MUTATIONS.append(Mutation(checker, fault.__name__.replace("_", " "), targets, fault))

    return register


def without_rule(checker, rule, name):
    MUTATIONS.append(Mutation(checker, name, rule=rule))


def changed(model, **fields):
    return model.model_copy(update=fields)


# Hidden


@breaks("Hidden", CORE + "offers:unusable")
def the_filter_checks_nothing(real, case):
    return None


@breaks("Hidden", CORE + "offers:offer")
def the_filter_runs_only_before_the_first_turn(real, state, agent, facts):
    return (agent.offer.tools, agent.offer.delegates) if agent.offer else real(state, agent, facts)


@breaks("Hidden", CORE + "checks:agent_refusal")
def a_sub_agent_is_offered_to_anyone(real, state, agent, facts, lookups=None, questions=None):
    has_worked = any(other.name == agent.name for other in state.agents.values())
    return None if lookups is None and not has_worked else real(state, agent, facts, lookups, questions)


@breaks("Hidden", CORE + "denials:deny")
def a_refusal_tells_a_hidden_tool_from_an_unknown_one(real, state, call, refusal, facts):
    denial = real(state, call, refusal, facts)
    return changed(denial, message=f"Not supported: {refusal.reason}.") if refusal.hidden else denial


@breaks("Hidden", "relations.snapshot:Snapshot.timeless")
def the_filter_keeps_answers_that_depend_on_the_time(real, graph):
    return True


@breaks("Hidden", CORE + "checks:agents_allowed")
def the_filter_offers_tools_to_an_agent_that_the_user_has_lost(real, case):
    return real(case) if case.call else None


# Checked


@breaks("Checked", CORE + "checks:within_constraints", CORE + "checks:user_related")
def the_check_ignores_the_arguments(real, case):
    return real(replace(case, call=None)) if case.tool.requires else None


@breaks("Checked", CORE + "related:objects")
def only_the_first_object_of_a_list_is_checked(real, need, arguments, most):
    return real(need, arguments, most)[:1]


@breaks("Checked", RUNTIME + "asking:_confirm")
async def the_host_is_not_asked_again_before_a_call(real, services, state, permissions):
    return {}


@breaks("Checked", CORE + "checks:approval_needed")
def a_call_by_a_sub_agent_needs_no_approval(real, case):
    return None if case.agent.parent else real(case)


@breaks("Checked", CORE + "judge:judge_approver")
def an_approver_needs_no_permission(real, state, answer, approval, facts):
    by = Principal(answer.by.id, [approval.permission], answer.by.tenant)
    return real(state, changed(answer, by=by), approval, facts)


@breaks("Checked", CORE + "turns:on_replied")
def the_calls_of_a_cut_off_reply_run(real, state, event, facts):
    if event.reply.calls and event.reply.stop == "length":
        event = changed(event, reply=changed(event.reply, stop="done"))
    return real(state, event, facts)


@breaks("Checked", "relations.loans:Inquiry._loans")
def a_loan_never_expires(real, inquiry, borrower, node):
    loans = real(inquiry, borrower, node)
    return [changed(loan, expires=loan.expires + timedelta(days=9999)) for loan in loans]


@breaks("Checked", "relations.loans:Inquiry._passes")
def a_condition_that_lacks_its_parameter_passes(real, inquiry, evaluation):
    return real(inquiry, evaluation) or (isinstance(evaluation.value, Open) and evaluation.value.may_pass)


without_rule("Checked", "withholds_from_wildcard", "a wildcard keeps what the host has withheld")
without_rule("Checked", "rechecks_agents", "an agent is checked only as it starts")


@breaks("Checked", CORE + "checks:agents_allowed")
def a_call_checks_its_agent_and_no_ancestor(real, case):
    return real(replace(case, agent=replace(case.agent, parent=None)) if case.call else case)


@breaks("Checked", CORE + "checks:agents_allowed")
def an_approved_call_does_not_check_its_agents(real, case):
    return None if case.call and case.call.approved else real(case)


@breaks("Checked", CORE + "checks:agents_allowed")
def a_call_ignores_the_lookups_of_its_agents(real, case):
    return real(replace(case, call=None))


@breaks("Checked", CORE + "checks:trial_permitted")
def a_trial_needs_its_permission_only_to_start(real, state):
    return None if state.agents else real(state)


# Narrower


@breaks("Narrower", "credentials.grants:Grant.narrow")
def a_child_gets_the_depth_that_it_asks_for(real, grant, scope, kinds, now, *, strict):
    narrowed = real(grant, scope, kinds, now, strict=strict)
    return changed(narrowed, depth=scope.depth) if grant.parent and scope.depth is not None else narrowed


@breaks("Narrower", "credentials.grants:Grant.child")
def a_child_starts_without_the_constraints_of_its_parent(real, parent, id, agent, reachable):
    child = real(parent, id, agent, reachable)
    return changed(child, tools={tool: {} for tool in child.tools})


@breaks("Narrower", CORE + "evolve:_charge_call")
def spending_is_not_charged_to_ancestors(real, payer, call):
    if payer is call.agent:
        real(payer, call)


@breaks("Narrower", CORE + "lifecycle:on_resumed")
def the_grants_of_a_resumed_run_gain_a_minute(real, state, event, facts):
    for decision in real(state, event, facts):
        shifts = isinstance(decision, ev.DeadlinesShifted)
        yield changed(decision, seconds=decision.seconds + 60) if shifts else decision


# Revoked


@breaks("Revoked", CORE + "lifecycle:on_revoked")
def a_revocation_does_nothing(real, state, event, facts):
    return ()


@breaks("Revoked", LOG + "tenant:Tenant.refresh")
async def the_relation_writes_of_other_processes_are_not_read(real, tenant, **options):
    return tenant.graph.revision if tenant._finished_read else await real(tenant, **options)


@breaks("Revoked", RUNTIME + "calling:Calling.execute")
async def a_call_waits_for_its_thread_after_its_check(real, calling, state, call):
    await asyncio.sleep(0.05)
    return await real(calling, state, call)


@breaks("Revoked", RUNTIME + "wallet:Wallet.note_endings")
def tokens_go_on_after_revoke_has_returned(real, wallet, state):
    pass


@breaks("Revoked", RUNTIME + "wallet:Wallet.require_live")
def only_a_revocation_in_the_same_process_stops_tokens(real, wallet, call):
    if call.agent.grant.id in wallet._ended_grants or wallet._closed:
        real(wallet, call)


@breaks("Revoked", RUNTIME + "wallet:Wallet.close")
def a_driver_that_cannot_read_its_run_still_gives_tokens(real, wallet):
    pass


# Closed


@breaks("Closed", CORE + "checks:host_answered")
def no_answer_from_the_host_counts_as_yes(real, case):
    return None


@breaks("Closed", CORE + "related:unrelated")
def a_failed_lookup_counts_as_yes(real, *question):
    refusal = real(*question)
    return None if refusal and refusal.reason == "host_unavailable" else refusal


@breaks("Closed", CORE + "checks:permission_held", CORE + "checks:user_related")
def with_no_user_the_gate_is_open(real, case):
    return real(case) if case.state.user else None


# Isolated


@breaks("Isolated", LOG + "journal:Journal.__init__")
def tenants_share_one_graph(real, journal, log, request, **options):
    real(journal, log, request, **options)
    journal.tenant = log.tenant("default")


@breaks("Isolated", RUNTIME + "telemetry:fresh_context")
def a_driver_inherits_the_context_variables_of_its_caller(real):
    return copy_context()


@breaks("Isolated", RUNTIME + "services:Services.context")
def calls_share_the_context_that_the_host_gave(real, services, request, user):
    ctx = real(services, request, user)
    ctx.context = request.context
    return ctx


@breaks("Isolated", LOG + "records:session_stream")
def users_share_the_names_of_sessions(real, user, name):
    return real(Principal("user:anyone"), name)


# Recorded


@breaks("Recorded", RUNTIME + "jobs:Jobs.start")
def a_model_is_asked_before_the_commit(real, jobs, kind=None):
    return real(jobs)


@breaks("Recorded", LOG + "streams:Streams.append")
async def a_failed_append_is_passed_over(real, streams, *appends):
    try:
        return await real(streams, *appends)
    except Conflict:
        raise
    except StoreError:
        _, head = streams.seal(appends[0], KEYS)
        return head


@breaks("Recorded", RUNTIME + "wallet:CallTokens.redact")
def the_signature_of_a_token_is_not_redacted(real, tokens, text):
    return KEYS.redact(text)


@breaks("Recorded", RUNTIME + "wallet:Wallet.unlogged")
def the_tokens_of_a_revoked_call_are_never_logged(real, wallet):
    agents = wallet._journal.state.agents
    return [claims for claims in real(wallet) if not (claims.call and agents[claims.grant].ending)]


# Once


@breaks("Once", CORE + "denials:interrupt")
def an_interrupted_write_is_retried(real, call, facts, *, retry):
    if retry and call.attempts == 1:
        return ev.CallInterrupted(call=call.id, outcome="retry")
    return real(call, facts, retry=retry)


@breaks("Once", CORE + "denials:deny")
def an_interrupted_write_is_reported_as_a_plain_refusal(real, state, call, refusal, facts):
    return real(state, replace(call, attempts=0), refusal, facts)


@breaks("Once", RUNTIME + "inbox:Inbox.save")
async def a_driver_takes_the_equal_fence_of_a_rival_for_its_own(real, inbox, start_checks):
    await real(inbox, start_checks)
    if inbox._tenure.has_fence:
        inbox._tenure.begun = True


@breaks("Once", RUNTIME + "driver:Driver._finish_writes")
async def a_driver_that_loses_its_run_cancels_its_writes(real, driver):
    pass


# Known


@breaks("Known", RUNTIME + "prompts:read_prompt")
def a_quoted_part_counts_as_the_words_of_the_user(real, prompt):
    return real(prompt)._replace(own_words=None)


@breaks("Known", CORE + "known:aimed_at")
def only_the_first_target_of_a_list_is_checked(real, tool, call, arguments):
    return real(tool, call, arguments)[:1]


@breaks("Known", CORE + "known:aimed_at")
def an_empty_list_needs_no_known_target(real, tool, call, arguments):
    return [(target, need) for target, need in real(tool, call, arguments) if target.value]


@breaks("Known", CORE + "words:Words.__contains__")
def part_of_a_word_counts(real, words, value):
    return real(words, value) or real(words, f"jo.{value}")


@breaks("Known", CORE + "known:_texts_in")
def a_write_vouches_for_what_it_was_given(real, value):
    return ()


@breaks("Known", CORE + "known:Sources.vouching")
def a_field_vouches_for_every_kind(real, sources, target, need):
    found = (real(sources, target, changed(need, kind=kind)) for kind in ("email", "account"))
    return next(filter(None, found), None)


@breaks("Known", CORE + "known:Sources.vouching")
def a_prompt_counts_where_only_fields_should(real, sources, target, need):
    return real(sources, target, changed(need, prompt=True))


@breaks("Known", CORE + "known:Sources.first_appearance")
def any_part_of_a_result_vouches(real, sources, target):
    found = real(sources, target)
    return changed(found, known=True) if found and found.source == "result" else found


@breaks("Known", CORE + "known:targets_of")
def a_sub_agent_takes_its_task_for_the_words_of_the_user(real, state, catalogue, call, earlier):
    task = call.agent.call.arguments["task"].split() if call.agent.call else []
    targets = real(state, catalogue, call, earlier)
    return tuple(changed(target, known=target.known or target.value in task) for target in targets)


@breaks("Known", RUNTIME + "asking:_search_session")
async def whatever_an_earlier_run_has_met_is_known(real, *arguments):
    return tuple(changed(target, known=bool(target.source)) for target in await real(*arguments))


@breaks("Allowed", RUNTIME + "asking:_search_session")
async def earlier_runs_are_not_searched_for_a_target(real, *arguments):
    return ()


# Bounded


@breaks("Bounded", CORE + "quotas:covers")
def a_quota_counts_no_sub_agent(real, quota, agent):
    return real(quota, agent) and agent.parent is None


@breaks("Bounded", CORE + "quotas:overspending")
def a_total_bounds_each_call_by_itself(real, quota, so_far, cost):
    return real(quota, changed(so_far, totals={}), cost)


@breaks("Bounded", LOG + "accounts:_draft")
def a_charge_is_not_checked_again_as_it_is_written(real, account, unsaved, now):
    return account.draft(unsaved.cost, now)


@breaks("Bounded", LOG + "streams:Streams.append")
async def a_charge_is_written_after_its_decision(real, streams, *appends):
    charges = [append for append in appends if append.stream.startswith("quota/")]
    head = await real(streams, *(append for append in appends if append not in charges))
    for charge in charges:
        with suppress(Conflict):
            await real(streams, charge)
    return head


@breaks("Bounded", LOG + "accounts:Accounts.of")
def each_process_keeps_accounts_of_its_own(real, accounts, quota, user):
    return real(accounts, quota, Principal("user:any", tenant=repr(accounts._streams.store.process)))


@breaks("Bounded", LOG + "accounts:Account._summary")
def a_summary_leaves_out_the_oldest_charge(real, account, now):
    return real(account, now)[1:]


@breaks("Bounded", LOG + "accounts:Account._has_lapsed")
def a_charge_lapses_in_a_hundredth_of_its_window(real, account, charge, now):
    return real(account, charge, charge[0] + 100 * (now - charge[0]))


@breaks("Bounded", LOG + "accounts:Bill.add_tokens")
def model_tokens_are_charged_to_no_account(real, bill, catalogue, agent, tokens):
    pass


@breaks("Allowed", LOG + "accounts:Account._has_lapsed")
def a_charge_never_lapses(real, account, charge, now):
    return False


@breaks("Allowed", LOG + "records:quota_stream")
def all_users_share_an_account(real, quota, user):
    return real(quota, None)


# Exact


@breaks("Exact", OPERATIONS + "recording:Walk.facts")
def replay_judges_by_the_newest_graph(real, walk):
    return replace(real(walk), graph=walk.recording.graphs.at())


@breaks("Exact", OPERATIONS + "replay:Replayer.verdict")
def replay_does_not_compare_verdicts(real, replayer, event):
    return None if event is None else {}


@breaks("Exact", CORE + "turns:_seconds_to_next_round")
def a_decision_reads_something_that_is_not_logged(real, last_round, rounds, limits):
    seconds = real(last_round, rounds, limits)
    return seconds and seconds + random.random() / 100


@breaks("Exact", OPERATIONS + "recording:Walk.fold")
def replay_judges_every_input_by_the_newest_rules(real, walk, event):
    if isinstance(event, ev.RulesChanged):
        walk.state.rules = VERSIONS[1]  # or the change itself would be refused
    real(walk, event)
    walk.state.rules = TODAY


@breaks("Exact", OPERATIONS + "recording:Walk.fold")
def replay_judges_every_input_by_the_rules_that_its_run_began_under(real, walk, event):
    real(walk, event)
    walk.state.rules = VERSIONS[walk.state.request.rules]


# Current


@breaks("Current", LOG + "journal:Journal._take")
def a_run_keeps_the_rules_that_it_began_under(real, journal, event):
    return [] if isinstance(event, ev.RulesChanged) else real(journal, event)


@breaks("Current", LOG + "journal:fold")
def an_older_program_passes_over_a_change_of_rules(real, state, event, seq):
    if not isinstance(event, ev.RulesChanged) or event.rules in VERSIONS:
        real(state, event, seq)


# Explained

without_rule("Explained", "names_unread_objects", "the denial of a hidden call names no object")


@breaks("Explained", CORE + "checks:lacking")
def an_outage_passes_for_a_lack_of_permission(real, user, permission, *, host_answered):
    return real(user, permission, host_answered=True)


@breaks("Explained", OPERATIONS + "checklist:call_checks")
def the_checklist_ticks_the_check_that_failed(real, *arguments, **options):
    return [replace(check, passed=True) for check in real(*arguments, **options)]


@breaks("Explained", OPERATIONS + "checklist:call_checks")
def the_checklist_of_an_allowed_call_stops_short(real, *arguments, **options):
    *earlier, last = real(*arguments, **options)
    return [*earlier, replace(last, passed=None) if last.passed else last]


# Results


@breaks("Results", CORE + "turns:stop")
def the_queued_calls_of_a_stopped_agent_get_no_result(real, *arguments, **options):
    return (decision for decision in real(*arguments, **options) if not isinstance(decision, ev.CallDenied))


@breaks("Results", CORE + "turns:on_replied")
def a_malformed_answer_is_taken(real, state, event, facts):
    return real(state, changed(event, problem=None), facts)


@breaks("Results", CORE + "conversation:_recent")
def history_is_cut_at_a_correction_or_a_result(real, messages, most):
    return messages[-most:] if most else real(messages, most)


# Sessions, Ends and Allowed


@breaks("Sessions", RUNTIME + "sessions:Sessions.wait_for_turn")
async def a_run_does_not_wait_for_the_one_before_it(real, sessions, run_id):
    return None


without_rule("Sessions", "withdraws_unusable_prompts", "a refused prompt is sent again with the next")


@breaks("Ends", RUNTIME + "recovery:_Recovery._load_if_due")
async def recovery_skips_runs_that_were_running(real, recovery, run_id):
    journal = await real(recovery, run_id)
    return journal if journal and journal.state.status != "running" else None


@breaks("Allowed", CORE + "checks:token_valid")
def every_call_is_denied(real, case):
    return Refusal("token", "no token is good enough")


without_rule("Allowed", "ignores_wording", "new wording voids a call that waits")


# Asked


@breaks("Asked", CORE + "judge:judge_answerer")
def anyone_in_the_tenant_answers_a_question(real, state, answer):
    return None


@breaks("Hidden", CORE + "offers:offers_questions")
def every_agent_is_offered_questions(real, state, agent, facts):
    return True


@breaks("Asked", CORE + "evolve:_settle")
def the_model_is_told_its_question_for_an_answer(real, state, call, code, message, result=None, files=()):
    return real(state, call, code, message, call.question or result, files)


@breaks("Known", CORE + "evolve:_question_asked")
def a_question_counts_as_the_users_words(real, event, state):
    real(event, state)
    state.prompts.append((state.seq, ev.UserPrompted(prompt=state.calls[event.call].question)))


@breaks("Allowed", CORE + "evolve:_answer_accepted")
def an_answer_makes_no_target_known(real, event, state):
    real(event, state)
    state.prompts.pop()


# Edited


@breaks("Edited", CORE + "judge:_edit_refusal")
def an_edit_is_not_judged_as_the_requesters(real, state, call, edit, facts):
    return None


@breaks("Edited", CORE + "judge:judge_approver")
def an_approver_needs_no_relation_to_the_new_objects(real, state, answer, approval, facts):
    before = real(state, changed(answer, edit=None), approval, facts)
    return before if before.refusal else real(state, answer, changed(approval, requires=()), facts)


@breaks("Checked", RUNTIME + "calling:Calling.execute")
def an_edited_call_runs_on_its_old_arguments(real, calling, state, call):
    return real(calling, state, replace(call, arguments=call.original_arguments or call.arguments))


@breaks("Edited", CORE + "evolve:_settle")
def the_model_is_not_told_of_an_edit(real, state, call, *outcome):
    call.original_arguments = None
    return real(state, call, *outcome)


# Forked


@breaks("Forked", "orchestrator.events:RunRequested.dry")
def a_dry_fork_is_a_real_one(real, request):
    return False


@breaks("Forked", OPERATIONS + "forks:_user")
def anyone_forks_a_run(real, services, state, given):
    return given


@breaks("Isolated", OPERATIONS + "forks:_user")
def a_fork_has_its_originals_permissions(real, services, state, given):
    return real(services, state, given) and real(services, state, None)


@breaks("Forked", OPERATIONS + "forks:_messages_up_to")
def a_fork_takes_the_whole_conversation(real, journal, at):
    return real(journal, len(journal.events))


@breaks("Forked", RUNTIME + "dry_runs:_keys")
def a_dry_call_gets_the_result_of_any_call_of_its_tool(real, call):
    return [call.tool]


@breaks("Known", "orchestrator.events:Fork.last_counted")
def a_fork_knows_the_targets_from_after_its_point(real, fork, own_last):
    return 10**6


@breaks("Allowed", LOG + "journal:Journal._take")
def a_dry_forks_calls_are_charged(real, journal, event):
    decisions = real(journal, event)
    for decision in decisions if journal.state.request.dry else ():
        if isinstance(decision, ev.CallAllowed):
            journal._bill.add_call(journal.catalogue, journal.state.calls[decision.call])
    return decisions


# Screened


@breaks("Screened", RUNTIME + "host_checks:_to_check")
def no_check_sees_the_answer_to_a_question(real, agent):
    return real(agent) if not agent.replies or agent.checking == "answer" else []


@breaks("Screened", RUNTIME + "host_checks:run_checks")
async def a_check_that_fails_counts_as_passed(real, *arguments):
    verdict = await real(*arguments)
    return changed(verdict, outcome="passed") if verdict.outcome == "unanswered" else verdict


@breaks("Forked", CORE + "state:AgentState.holds_unchecked")
def a_fork_takes_what_no_check_has_passed(real, agent):
    return False


@breaks("Allowed", CORE + "evolve:_model_switched")
def a_failed_model_is_asked_again_before_the_next(real, event, state):
    pass
