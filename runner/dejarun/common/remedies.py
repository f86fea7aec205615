"""The usual remedy for each finding code. It is shown when a finding brings none of its own."""

_BY_CODES = {
    # Any job
    "empty_job job_misconfigured variable_unset bad_case bad_request agent_not_run unknown_name": (
        "Fix the job's file or its environment. To list every problem: dejarun check"
    ),
    "job_error run not_written trace_not_kept local_trouble daemon_failing": (
        "Fix what the message names, and run it again."
    ),
    "job_crashed crashed": "If your own code is not the cause, please report this as a bug.",
    "already_running interrupted stopped not_run": "Run the job again, and let it finish.",
    "timeout": "If it needs longer, raise its timeout.",
    "worker_crashed": "To see what the code prints as it dies: dejarun replay TRACE",
    "worker_unavailable": "Check the broker, and that a worker for this suite is running.",
    "test turns_done drift_recovered behaviour_recovered nothing_to_seed": "Nothing needs doing.",
    # Replays
    "trace_incomplete trace_unreadable stand_in_not_sent redacted_argument": (
        "Record the run again, or remove its case."
    ),
    "stale_trace prompt_changed declaration_changed input_changed outcome_changed result_changed "
    "unrecorded_call extra_call call_not_made out_of_order stream_overrun miss too_many_misses": (
        "If this is the change you meant: dejarun refresh"
    ),
    "base_url_changed": "If that address is not the one you meant, check the client's settings.",
    "agent_not_called nothing_replayed": "Name the function that has @dejarun.agent as the agent.",
    "call_after_end": "Have the agent wait for its threads and tasks before it returns.",
    "call_blocked network_blocked process_blocked sandbox_denied unrecorded_effect tool_not_held": (
        "Make that call inside a @dejarun.tool, and record the run again."
    ),
    "write_blocked write_refused": "A write never runs here. If it only reads, declare it a read.",
    "sandbox_unavailable": "Run it on a Linux that allows the sandbox.",
    "library_unsupported": "Install a version of that library that dejarun supports.",
    # Trials
    "left_recording write_unanswered no_recorded_answer history_differs approval_not_sent": (
        "Give the tool a stub, or end the trial sooner with turns."
    ),
    "remote_tools unknown_hosted_tool request_not_rewritable stored_state model_not_replaced": (
        "Change the agent's request as the message says, or remove the case."
    ),
    "provider_error bad_key quota_spent": "Check the provider's status, your key and your limits.",
    "history_refused no_live_turn": "Lower the case's from_turn.",
    "agent_failed agent_raised new_failure recurrence call_forbidden call_missing too_many_calls "
    "text_forbidden text_missing check_failed judge_failed empty_answer malformed_answer": (
        "Fix the agent or its prompt, or else what the case expects."
    ),
    "check_error judge_error fake_error": "Fix the check, judge or fake that the message names.",
    "needs_expectation passes_by_doing_nothing own_failure_passes cannot_notice_dead_model "
    "repeat_unsure value_hidden answer_not_read": "Say what is right in the case's expect.",
    # Evals
    "known_failing now_passing": "Once it is fixed, remove known_failing from the case.",
    "no_verdict": "See why its trials have none, in the findings of its cases.",
    "budget_spent seeds_left_out": "Raise that limit, or try fewer cases.",
    "usage_unknown": "Ask the provider for token counts, or set a budget of time.",
    "sides_alike": "Check that the agent uses what a side changes.",
    "history_too_short drift_suspect behaviour_suspect": "Keep running it on its schedule.",
    "served_model_changed tokens_changed latency_changed": (
        "If you did not expect this, pin the model's version."
    ),
    # Changes that can be accepted
    "drift_confirmed behaviour_changed field_removed field_present type_changed now_null "
    "value_changed text_changed media_type_changed selector_missing redirected field_added "
    "field_sometimes_absent requests_changed origin_changed robots_changed usage_signal "
    "description_changed enum_narrowed limit_tightened parameter_added parameter_removed "
    "parameter_required parameter_retyped prompt_added prompt_removed read_only_withdrawn "
    "schema_changed tool_added tool_removed": "Check that your agent copes with this change.",
    # Canaries
    "no_baseline baseline_outdated baseline_unreadable": "To record one: dejarun canary record",
    "little_to_compare unsteady": "Choose what to watch with compare, same and ignore.",
    "not_watched nothing_observed": "Check that the agent runs, and records its traces here.",
    "access_denied login_failed payment_required": "Check the credentials and the account.",
    "bot_challenge robots_disallowed crawl_delay rate_limited": (
        "Ask less often, or get the site's permission."
    ),
    "response_too_deep response_too_large": "Watch a smaller response.",
    "not_found status_changed error_page reported_failure body_unparseable tool_raised mcp_failed "
    "unreachable tls_failure robots_unavailable too_many_redirects redirect_refused": (
        "Try the request by hand, and tell its owner if it fails there too."
    ),
    "certificate_expiring slow": "Tell the host's owner.",
    "deprecated sunset": "Move to its successor before that date.",
}

REMEDIES = {code: remedy for codes, remedy in _BY_CODES.items() for code in codes.split()}
