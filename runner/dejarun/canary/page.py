"""Extracts the visible text of a web page, and describes how it changed."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from dejarun.canary.findings import too_deep
from dejarun.common.text import composed, shorten
from dejarun.config.specs.fields import compile_pattern

MAX_HTML_DEPTH = 2000

_UNSEEN = re.compile("head|script|style|noscript|template|svg|iframe|canvas|-comment|-doctype")
_BLOCK = re.compile(
    "address|article|aside|blockquote|br|caption|dd|details|dialog|div|dl|dt|fieldset|figcaption"
    "|figure|footer|form|h[1-6]|header|hr|legend|li|main|nav|ol|option|p|pre|section|summary"
    "|table|tr|ul"
)
_NEVER_NESTED = re.compile(
    "a|area|base|br|col|dd|dt|embed|hr|img|input|li|link|meta|option|p|param|source|tbody|td|th"
    "|tr|track|wbr|path|circle|rect|line|polygon|polyline|use|stop|ellipse"
)
_TAG = re.compile(r"<(/?)([a-z][a-z0-9-]{0,30})", re.IGNORECASE)
_HIDING = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_ATTRIBUTE = re.compile(r"(?P<css>.*[^\\])(?:@(?P<at>[\w:-]+)|::attr\((?P<scrapy>[\w:-]+)\))")
_HOLDS_ITS_TEXT_IN = {"meta": "content", "input": "value"}
_DIFF_LINES = 40
_DIFF_WINDOW = 2000
_WIDTH = 240


def parse_html(html: bytes, declared_inside: bool = False) -> LexborHTMLParser:
    """Parse HTML as UTF-8, or with `declared_inside` as its byte-order mark or meta tag says."""
    # Parsing time is quadratic in the depth, so check the depth first.
    if html.count(b"<") > MAX_HTML_DEPTH:
        _check_depth(html.replace(b"\0", b"").decode("latin-1"))
    return LexborHTMLParser(html, encoding=declared_inside)


def _check_depth(html: str) -> None:
    opened: dict[str, int] = {}
    depth = 0
    for tag in _TAG.finditer(html):
        name = tag[2].lower()
        if _NEVER_NESTED.fullmatch(name) or (tag[1] and not opened.get(name)):
            continue
        step = -1 if tag[1] else 1
        opened[name] = opened.get(name, 0) + step
        depth += step
        if depth > MAX_HTML_DEPTH:
            raise too_deep(MAX_HTML_DEPTH)


def visible_lines(page: LexborHTMLParser, selector: str | None = None) -> list[str] | None:
    """The text that a selector picks from a page, with one line for each block or attribute.

    Returns None if the selector matches nothing.
    """
    css, attribute = split_selector(selector or "html")
    roots = page.css(css)
    if attribute:
        return attribute_lines((root.attributes for root in roots), attribute)
    if not roots:
        return None
    lines = plain_lines("\n".join("".join(_visible(root)) for root in roots))
    held = (root.attributes.get(_HOLDS_ITS_TEXT_IN.get(root.tag or "", "")) for root in roots)
    return lines or plain_lines("\n".join(filter(None, held)))


def split_selector(selector: str) -> tuple[str, str | None]:
    """The CSS, and the attribute that follows it as in `a.terms@href`."""
    found = _ATTRIBUTE.fullmatch(selector.strip())
    return (found["css"], found["at"] or found["scrapy"]) if found else (selector, None)


def attribute_lines(elements: Iterable[Mapping[str, str | None]], name: str) -> list[str] | None:
    """The attribute's values, or None if no element has it. An empty one reads as its name."""
    pairs = (pair for attributes in elements for pair in attributes.items())
    values = [value or key for key, value in pairs if key.lower() == name.lower()]
    return plain_lines("\n".join(values)) if values else None


def _visible(root: LexborNode) -> Iterator[str]:
    waiting: list[LexborNode | str] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, str):
            yield node
        elif node.tag == "-text":
            yield " ".join((node.text_content or "").replace("\n", " ").splitlines())
        elif node is root or not _is_hidden(node):
            tag = node.tag or ""
            edge = "\n" if _BLOCK.fullmatch(tag) else " " if tag in ("td", "th") else ""
            waiting += [edge, *reversed(list(node.iter(include_text=True))), edge]


def _is_hidden(node: LexborNode) -> bool:
    if not node.tag or _UNSEEN.fullmatch(node.tag):
        return True
    attributes = node.attributes
    return "hidden" in attributes or bool(_HIDING.search(attributes.get("style") or ""))


def plain_lines(text: str) -> list[str]:
    text = composed(text.translate(_INVISIBLE))
    return [line for raw in text.splitlines() if (line := " ".join(raw.split()))]


def without_patterns(lines: list[str], patterns: Iterable[str]) -> list[str]:
    for pattern in map(compile_pattern, patterns):
        lines = [pattern.sub("", line.encode(errors="replace").decode()) for line in lines]
        lines = plain_lines("\n".join(lines))
    return lines


def check_selector(selector: str) -> None:
    """Raise ValueError unless the text is a CSS selector."""
    try:
        LexborHTMLParser("").css(split_selector(selector)[0])
    except SelectolaxError:
        remedy = "Write it like main .terms, or for an attribute like a.terms@href"
        raise ValueError(f'"{selector}" is not a CSS selector. {remedy}') from None


def same_words(before: list[str], after: list[str]) -> bool:
    """Whether two texts are the same, wherever their lines break."""
    return before == after or " ".join(before) == " ".join(after)


def describe_edit(before: list[str], after: list[str]) -> str:
    # Matching is quadratic at worst, so it gets only a stretch from the first difference on.
    start = _shared_start(before, after)
    old, new = before[start : start + _DIFF_WINDOW], after[start : start + _DIFF_WINDOW]
    lines = []
    for action, a, a_end, b, b_end in SequenceMatcher(None, old, new).get_opcodes():
        if action != "equal":
            skip = _shared_start(old[a], new[b]) - 60 if action == "replace" else 0
            lines += _marked("-", old[a:a_end], skip) + _marked("+", new[b:b_end], skip)
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = ["and more"]
    return "\n".join(lines)


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _marked(sign: str, lines: list[str], skip: int) -> list[str]:
    if skip > 60:
        lines = [f"…{lines[0][skip:]}", *lines[1:]]
    return [f"{sign} {shorten(line, _WIDTH)}" for line in lines]
