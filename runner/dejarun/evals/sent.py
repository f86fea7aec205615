"""What a trial sent to its model, in a form that can be compared from run to run.

A later request depends on what the model answered before it. So requests are filed under a digest
of those answers, and only requests under the same digest are compared.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from dejarun.common.text import lazy_pattern
from dejarun.providers import split_request
from dejarun.providers.wire import less
from dejarun.trace.events import Call, Trace
from dejarun.trace.turns import Exchange, exchanges_in

PARTS = ("model", "prompt", "tool_schema", "request")  # "request" is everything else
FIRST = ""  # the key of the requests that were sent before any answer
_OUTCOME = "="  # starts the key of a trial's status, which follows all of its answers
_MOST_KEYS = 8  # the most keys kept for one case in one run
_to_json = json.JSONEncoder(sort_keys=True).encode

# Fields that label or store a request, and that the model never sees.
_LABELS = (
    *("user", "metadata", "labels", "requestMetadata", "safety_identifier", "prompt_cache_key"),
    *("conversation", "container", "thread", "store", "seed"),
)
_DECLARED = ("tools", "functions", "toolConfig", "prompt")
_ID_FIELD = lazy_pattern(r"(?:^|_)id$|[a-z]Id$|[sS]ignature$|^encrypted_")
_PAYLOADS = ("response", "json", "args", "arguments", "input")  # a tool's own data
_MONTH = (
    r"(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
    r"(?:r?uary?|ch|il|ust|t?ember|ober|[eiytz.])?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_IDS = (
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,64}(?![^\W_])",
    r"\b(?:call|toolu|tooluse|msg|resp|req|run)_(?=\w*\d)\w{8,}|\b1\d{9}\.\d+",
    r"\b(?=(?:[a-z_]*\d+[a-z]){2})[a-z\d_]{8,64}\b",  # letters and digits, well mixed
)
_TIMES = (
    r"\d{4}-\d\d-\d\dT|\d{4}[-/年]\d\d?[-/月]\d\d?|\b\d\d?[-./]\d\d?[-./](?:20)?\d\d\b",
    r"(?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m\b)?",
    rf"\b(?:{_MONTH} +{_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?(?!\w)",
    r"\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)(?=,? (?:\d|\w{3} +\d))",
)
_IDS_AND_TIMES = lazy_pattern("|".join((*_IDS, *_TIMES)), re.IGNORECASE)

Digests = Mapping[str, list[str]]  # the distinct digests of a case's trials, by key


def requests_in(trace: Trace) -> dict[str, list[dict[str, Any]]]:
    """The first live requests by key, without ids. Requests that overlap share a key."""
    return _by_key(_answered(exchanges_in(trace)))


def trial_digests(exchanges: list[Exchange], status: str) -> dict[str, str]:
    """The digests of a trial's requests, and the status that its answers led to.

    Each key has a digest for each of `PARTS`.
    """
    answered = _answered(exchanges)
    digests = {key: _request_digest(requests) for key, requests in _by_key(answered).items()}
    if status != "error":
        digests[_OUTCOME + _key(answer for _, answer in answered)] = status
    return digests


def _key(answers: Iterable[str]) -> str:
    ordered = sorted(answers)
    return _digest(ordered) if ordered else FIRST


def _by_key(answered: list[tuple[Call, str]]) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict[str, list[dict[str, Any]]](list)
    for call, _ in answered:
        key = _key(answer for each, answer in answered if max(each.n, each.until) < call.n)
        if key not in found and len(found) == _MOST_KEYS - 1:
            break
        args = call.args if call.kind == "http" else {"body": call.args}
        found[key].append({"url": args.get("url", ""), "body": without_ids(args.get("body"))})
    return found


def _request_digest(requests: list[dict[str, Any]]) -> str:
    split = (split_request(each["url"], each["body"]) for each in requests)
    parts = ((p.model, [p.system, p.descriptions], p.tools, _without_tools(p.rest)) for p in split)
    return ".".join(_digest(sorted(map(_digest, part))) for part in zip(*parts, strict=True))


def case_digests(trials: Iterable[Mapping[str, str]]) -> dict[str, list[str]]:
    """The digests of a case's trials, under the keys that most of them reached."""
    trials = list(trials)
    keys = Counter(key for trial in trials for key in trial).most_common(_MOST_KEYS)
    return {key: sorted({each[key] for each in trials if key in each})[:3] for key, _ in keys}


def without_statuses(digests: Digests) -> Digests:
    return {key: seen for key, seen in digests.items() if not key.startswith(_OUTCOME)}


def compare(before: Digests, now: Digests) -> tuple[set[str], set[str]]:
    """Return the parts that changed, and those too unsteady between trials to compare.

    "code" has changed if the same answers led to another status, or ended the trial elsewhere.
    """
    changed, unsteady = set[str](), set[str]()
    for one, other in ((before, now), (now, before)):
        went_on = (key for key in one if key not in other and _OUTCOME + key not in one)
        changed |= {"code" for key in went_on if _OUTCOME + key in other}
    for key in before.keys() & now.keys():
        names = ("code",) if key.startswith(_OUTCOME) else PARTS
        for index, name in enumerate(names):
            was, has = ({each.split(".")[index] for each in side[key]} for side in (before, now))
            if was.isdisjoint(has):
                (unsteady if len(was) > 1 and len(has) > 1 else changed).add(name)
    changed -= unsteady
    return changed - {"code"} or changed, unsteady


def _answered(exchanges: list[Exchange]) -> list[tuple[Call, str]]:
    """Each live request and its answer's digest. A model tool is replaced by its own requests."""
    live = [each for each in exchanges if each.call.source == "live"]
    outer = {each.call.parent for each in live}
    return [(e.call, _answer(e)) for e in live if e.call.n not in outer and _reached_the_model(e)]


def _reached_the_model(exchange: Exchange) -> bool:
    call, problem = exchange.call, exchange.problem
    if call.kind != "http" or not call.result:
        return call.kind != "http"
    return call.result["status"] < 300 or not problem or problem.kind == "output"


def _answer(exchange: Exchange) -> str:
    if exchange.call.kind != "http":
        return _digest(without_ids(exchange.call.result))
    reply = exchange.reply
    return _digest([reply.text, [[each.name, each.arguments] for each in reply.tool_calls]])


def without_ids(body: Any) -> Any:
    """A request without what differs from trial to trial by itself: ids, times and labels."""
    if not isinstance(body, dict):
        return _masked(body)
    kept = less(body, *_LABELS)
    return {
        key: value if _is_declared(key, value) else _masked(value, key)
        for key, value in kept.items()
    }


def _is_declared(key: str, value: Any) -> bool:
    """Whether this field holds a model, tools or a stored prompt, whose ids and dates matter."""
    return key == "model" or (key in _DECLARED and not isinstance(value, str))


def _masked(value: Any, key: str = "", *, is_payload: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            name: _masked(item, name, is_payload=is_payload or name in _PAYLOADS)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_masked(item, is_payload=is_payload) for item in value]
    if not isinstance(value, str):
        return value
    return "…" if not is_payload and _ID_FIELD.search(key) else _masked_text(value)


@lru_cache(maxsize=256)  # each request repeats the prompt and the turns before it
def _masked_text(text: str) -> str:
    return _IDS_AND_TIMES.sub("…", text)


def _without_tools(rest: Any) -> Any:
    return less(rest, "tools", "functions") if isinstance(rest, dict) else rest


def _digest(value: Any) -> str:
    return hashlib.sha256(_to_json(value).encode()).hexdigest()[:8]
