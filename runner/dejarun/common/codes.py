"""Every code that a finding can have. Users match on them, so none is ever renamed."""

from typing import TYPE_CHECKING, Literal, get_args

_Known = Literal[
    # Any job
    "empty_job", "interrupted", "job_crashed", "variable_unset", "crashed", "timeout",
    "worker_crashed",
    "already_running", "daemon_failing", "job_error", "job_misconfigured", "run", "test",
    "worker_unavailable",
    # Loading a case
    "agent_not_run", "stale_trace", "trace_incomplete", "trace_unreadable",
    # Replays
    "agent_not_called", "call_after_end", "call_not_made", "declaration_changed", "extra_call",
    "input_changed", "miss", "out_of_order", "outcome_changed", "prompt_changed",
    "result_changed", "stream_overrun", "too_many_misses", "unrecorded_call",
    "base_url_changed", "nothing_replayed",
    # Blocked side effects
    "call_blocked", "network_blocked", "remote_tools", "stand_in_not_sent", "write_blocked",
    "approval_not_sent", "library_unsupported", "request_not_rewritable", "unknown_hosted_tool",
    "tool_not_held",
    "process_blocked", "sandbox_denied", "sandbox_unavailable", "unrecorded_effect",
    # Refreshing
    "new_failure", "no_recorded_answer", "not_written", "stopped",
    # Trials
    "bad_key", "left_recording", "no_live_turn", "provider_error", "quota_spent",
    "trace_not_kept", "turns_done", "write_unanswered",
    "fake_error", "history_differs", "history_refused", "model_not_replaced", "stored_state",
    "answer_not_read", "empty_answer", "malformed_answer",
    # Expectations
    "agent_failed", "agent_raised", "call_forbidden", "call_missing", "check_error",
    "check_failed", "judge_error", "judge_failed", "text_forbidden", "text_missing",
    "too_many_calls", "unknown_name", "value_hidden", "repeat_unsure",
    # Evals
    "budget_spent", "known_failing", "needs_expectation", "no_verdict", "not_run",
    "nothing_to_seed", "now_passing", "seeds_left_out", "usage_unknown",
    "own_failure_passes", "passes_by_doing_nothing", "sides_alike",
    # Drift
    "drift_confirmed", "drift_recovered", "drift_suspect", "history_too_short",
    "latency_changed", "recurrence", "served_model_changed", "tokens_changed",
    "behaviour_changed", "behaviour_recovered", "behaviour_suspect", "cannot_notice_dead_model",
    # Canaries: the case
    "bad_case", "bad_request", "baseline_outdated", "baseline_unreadable", "little_to_compare",
    "no_baseline", "redacted_argument", "unsteady", "write_refused",
    # Canaries: the request
    "bot_challenge", "crawl_delay", "origin_changed", "redirect_refused", "redirected",
    "robots_changed", "robots_disallowed", "robots_unavailable", "tls_failure",
    "too_many_redirects", "unreachable",
    "local_trouble", "login_failed", "mcp_failed",
    "access_denied", "not_found", "payment_required", "rate_limited", "status_changed",
    # Canaries: the answer
    "body_unparseable", "certificate_expiring", "deprecated", "error_page", "field_added",
    "field_removed", "field_sometimes_absent", "media_type_changed", "now_null",
    "requests_changed", "response_too_deep", "response_too_large", "selector_missing", "slow",
    "sunset", "text_changed", "tool_raised", "type_changed", "usage_signal", "value_changed",
    "field_present", "reported_failure",
    # Canaries: production's own results
    "not_watched", "nothing_observed",
    # Canaries: an MCP server
    "description_changed", "enum_narrowed", "limit_tightened", "parameter_added",
    "parameter_removed", "parameter_required", "parameter_retyped", "prompt_added",
    "prompt_removed", "read_only_withdrawn", "schema_changed", "tool_added", "tool_removed",
]  # fmt: skip

CODES: tuple[str, ...] = get_args(_Known)

if TYPE_CHECKING:
    Code = _Known
else:
    Code = str  # a result that another release stored or sent may hold one that is not listed
