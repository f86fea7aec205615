"""How large and how deep a response may be."""

from typing import Any

from dejarun.canary.findings import CaseAborted, failure

MAX_BYTES = 10 * 1024 * 1024
MAX_DEPTH = 100


def too_large() -> CaseAborted:
    message = f"the response is over the limit of {MAX_BYTES // 2**20} MiB, decompressed"
    remedy = "Ask for less, such as one page of results, or use method: HEAD."
    return failure("response_too_large", message, remedy)


def too_deep(limit: int = MAX_DEPTH) -> CaseAborted:
    message = f"the response is nested over the limit of {limit:,} levels"
    return failure("response_too_deep", message, "Watch a simpler response.")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if type(item) in (dict, list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if type(item) is dict else item)]
    raise too_deep()
