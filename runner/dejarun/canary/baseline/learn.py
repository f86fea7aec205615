"""A baseline from observations. Pure."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from dejarun.canary.baseline.compare import blanked, hidden_lines, refusal, shape_of, value_changes
from dejarun.canary.baseline.file import FORMAT, Baseline, Expected
from dejarun.canary.baseline.shape import learn
from dejarun.canary.cases import Case
from dejarun.canary.findings import Stopped, breaking, notice
from dejarun.canary.redaction import Hider
from dejarun.canary.response.observation import Answer, Observation
from dejarun.canary.response.signals import is_html, looks_like_error, media_type
from dejarun.paths import format_path
from dejarun.results import Finding


def refuse_errors(case: Case, seen: Observation, *, force: bool) -> None:
    """Raises Stopped: once enshrined, an error page would pass for ever."""
    if seen.stop or not seen.answer:
        raise seen.stop or AssertionError("an observation has an answer or a reason")
    if finding := refusal(seen.answer):
        raise Stopped(finding)
    if force:
        return
    remedy = "If this is the answer to expect, add --force."
    inner = [answer for answers in seen.http.values() for answer in answers]
    for answer in inner:
        redirect = answer.reply and 300 <= answer.reply.status < 400
        if not redirect and (finding := refusal(answer)):
            raise Stopped(replace(finding, remedy=remedy))
    if any(looks_like_error(answer.reply, answer.value) for answer in [seen.answer, *inner]):
        raise Stopped(breaking("error_page", "the answer looks like an error", remedy))
    if case.spec.compare == "text" and not seen.answer.value:
        remedy = f"It may be drawn by JavaScript, which a canary does not run. {remedy}"
        raise Stopped(breaking("error_page", "the page has no visible text", remedy))


def learn_baseline(case: Case, samples: list[Observation], hider: Hider) -> Baseline:
    answers = [seen.answer for seen in samples if seen.answer]
    exchanges: dict[str, list[Answer]] = {}
    for seen in samples:
        for endpoint, found in seen.http.items():
            exchanges.setdefault(hider.value(endpoint), []).extend(found)
    origin = case.literal_origin
    return Baseline(
        format=FORMAT,
        request=hider.request(),
        origin=origin and hider.value(origin),
        latency_ms=100 * math.ceil(10 * max(seen.seconds for seen in samples)),
        robots=samples[-1].robots,
        signals=sorted({hider.value(signal) for seen in samples for signal in seen.signals}),
        ignored_text=case.spec.ignore_text,
        answer=replace(_expected(answers, hider), sample=_sample(case, answers[-1], hider)),
        http={name: _expected(exchanges[name], hider) for name in sorted(exchanges)},
    )


def _expected(answers: list[Answer], hider: Hider) -> Expected:
    last = answers[-1]
    if len({answer.kind for answer in answers} - {"empty"}) > 1:
        remedy = "Try again once the service is steady."
        raise Stopped(breaking("unsteady", "the samples are of different kinds", remedy))
    values = [answer.value for answer in answers if answer.kind == "json"]
    media_types = {media_type(answer.reply) for answer in answers if answer.reply}
    hosts = {answer.redirected_to for answer in answers if answer.redirected_to}
    return Expected(
        status=last.reply.status if last.reply else None,
        media_types=hider.value(sorted(media_types)),
        redirects_to=hider.value(sorted(hosts)),
        body=last.kind,
        looks_like_error=any(looks_like_error(answer.reply, answer.value) for answer in answers),
        shape=learn(values, hider.is_private).written() if last.kind == "json" else {},
    )


def _sample(case: Case, answer: Answer, hider: Hider) -> object:
    if answer.kind == "json":
        return hider.value(blanked(answer.value, case.ignore))
    if case.spec.compare == "shape":
        return None
    return hidden_lines(answer.value, hider) if answer.kind == "text" else answer.value


def widened(case: Case, old: Baseline, new: Baseline) -> Baseline:
    """Allows whatever either allows. Pinned values are the new one's."""

    def both(before: Expected | None, after: Expected) -> Expected:
        if before is None or before.body != after.body:
            return after
        shape = shape_of(case, before).merged(shape_of(case, after))
        return replace(
            after,
            looks_like_error=before.looks_like_error or after.looks_like_error,
            media_types=sorted({*before.media_types, *after.media_types}),
            redirects_to=sorted({*before.redirects_to, *after.redirects_to}),
            shape=shape.written() if after.body == "json" else {},
        )

    http = old.http | {name: both(old.http.get(name), item) for name, item in new.http.items()}
    return replace(
        new,
        latency_ms=max(old.latency_ms, new.latency_ms),
        answer=both(old.answer, new.answer),
        http=dict(sorted(http.items())),
    )


def blind_spots(case: Case, baseline: Baseline, samples: list[Observation]) -> Iterator[Finding]:
    """Where this baseline will miss a change, or raise a false alarm."""
    first, last = samples[0].answer, samples[-1].answer
    assert first and last
    if case.spec.compare == "shape" and last.kind != "json" and case.spec.method != "HEAD":
        better = "text" if last.reply and is_html(last.reply) else "exact"
        message = "the body is not JSON, so only its status and media type are watched"
        yield notice("little_to_compare", message, f'To watch its content: "compare: {better}"')
    shape = baseline.answer.shape
    if case.spec.compare == "shape" and shape.get("$") in ("string", "null"):
        what = "nothing" if shape["$"] == "null" else "plain text"
        message = f"the answer is {what}, so an error message in its place would pass"
        yield notice("little_to_compare", message, 'To watch its content: "compare: text"')
    for path, types in shape.items():
        if "array" in types and f"{path}[*]" not in shape:
            message = f"{path} was empty, so nothing is known of its items"
            remedy = f"When it has some: {case.command} --add"
            yield notice("little_to_compare", message, remedy, path=path)
    if last.kind == "json":
        for change in value_changes(case, first.value, last.value)[:5]:
            place = format_path(change.path)
            remedy = 'This case will keep failing until you unpin it or list it under "ignore".'
            yield notice("unsteady", f"{place} differs between samples", remedy, path=place)
    elif case.spec.compare != "shape" and first.value != last.value:
        remedy = 'This case will keep failing. Narrow it with "selector" or "ignore_text".'
        yield notice("unsteady", "the body differs between samples", remedy)
