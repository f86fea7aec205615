"""Slack's incoming webhooks."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from dejarun.common.spec import HttpUrl
from dejarun.common.text import shorten
from dejarun.receivers.base import Failure, HttpReceiver, Notification, fitted, inert

_SECTION = 3000
_ALL_SECTIONS = 9000  # Slack refuses a message at about 13,000 characters
_PLAIN = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


class SlackSpec(HttpReceiver):
    """A Slack channel's incoming webhook."""

    pace = 1.0

    type: Literal["slack"]
    url: HttpUrl = Field(repr=False)

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        (news,) = notifications
        blocks = [_block("header", _text(news.title, 150))]
        blocks += [_block("section", text) for text in _sections(_fitting(news.body))]
        runbook = news.data.get("runbook")
        if runbook and re.fullmatch(r"https?://[^\s<>|]{1,500}", runbook):
            link = {"type": "mrkdwn", "text": f"<{runbook.replace('&', '&amp;')}|Open the runbook>"}
            blocks.append({"type": "context", "elements": [link]})
        text = _text(news.headline, _SECTION)
        return self.post(self.url, {"text": text, "blocks": blocks, **_PLAIN})


def _block(kind: str, text: str) -> dict[str, Any]:
    return {"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}}


def _text(text: str, limit: int) -> str:
    escaped = inert(text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"))
    return re.sub("&[a-z]*…$", "…", shorten(escaped, limit))


def _fitting(text: str) -> str:
    limit = _ALL_SECTIONS
    while sum(map(len, _sections(fitted(text, limit)))) > _ALL_SECTIONS:  # escapes lengthen it
        limit = limit * 3 // 4
    return fitted(text, limit)


def _sections(text: str) -> Iterator[str]:
    section = ""
    for line in text.splitlines():
        escaped = _text(line, _SECTION)
        if len(section) + len(escaped) > _SECTION and section.strip():
            yield section.strip()
            section = ""
        section += f"{escaped}\n"
    if section.strip():
        yield section.strip()
