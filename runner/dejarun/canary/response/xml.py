"""XML and feeds, as a value to compare or as lines of text. No entity is expanded or fetched."""

import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import webencodings
from defusedxml import DefusedXmlException, ElementTree
from selectolax.lexbor import LexborHTMLParser, LexborNode

from dejarun.canary.response.limits import MAX_DEPTH, too_deep
from dejarun.canary.response.model import LiveResponse
from dejarun.canary.response.page import plain_lines

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.:-]+)""")
_ALWAYS_A_LIST = ("item", "entry", "sitemap")  # a feed may have one today and ten tomorrow


def parse_xml(response: LiveResponse) -> Element:
    """Raises ValueError, or CaseAborted."""
    label = _DECLARED.match(response.body)
    declared = label and webencodings.lookup(label[1].decode())
    text, _ = webencodings.decode(response.body, response.charset or declared or webencodings.UTF8)
    try:
        root: Element = ElementTree.fromstring(text.lstrip())
    except DefusedXmlException:
        raise ValueError("it declares entities, which are not expanded") from None
    except ParseError as error:
        raise ValueError(str(error)) from None
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise too_deep()


def as_value(root: Element) -> dict[str, Any]:
    """Attributes are "@name", text beside them is "#text", and repeated elements are a list."""
    return {_name(root.tag): _value(root)}


def _value(element: Element) -> Any:
    text = " ".join("".join([element.text or "", *(child.tail or "" for child in element)]).split())
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(_name(child.tag), []).append(_value(child))
    fields: dict[str, Any] = {f"@{_name(name)}": value for name, value in element.attrib.items()}
    for name, items in children.items():
        fields[name] = items if len(items) > 1 or name in _ALWAYS_A_LIST else items[0]
    return fields | ({"#text": text} if text else {}) if fields else text


def as_lines(root: Element, selector: str | None) -> list[str] | None:
    """None if the selector matches nothing."""
    chosen = _selected(root, selector) if selector else [root]
    return (
        plain_lines("\n".join(line for each in chosen for line in _lines(each))) if chosen else None
    )


def _lines(element: Element) -> Iterator[str]:
    yield from (f'{_name(name)}="{value}"' for name, value in sorted(element.attrib.items()))
    yield element.text or ""
    for child in element:
        yield from _lines(child)
        yield child.tail or ""


def _selected(root: Element, selector: str) -> list[Element]:
    """The tree is built node by node, so that none of HTML's parsing rules applies."""
    page, elements = LexborHTMLParser(""), list[Element]()

    def add(element: Element, parent: LexborNode) -> None:
        parent.insert_child(page.create_node(_name(element.tag)))
        node = parent.last_child
        assert node
        for name, value in element.attrib.items():
            node.attrs[_name(name).lower()] = value
        node.attrs["dejarun-index"] = str(len(elements))
        elements.append(element)
        for child in element:
            add(child, node)

    assert page.body
    add(root, page.body)
    places = (node.attributes.get("dejarun-index") for node in page.css(selector))
    return [elements[int(place)] for place in places if place]


def _name(qualified: str) -> str:
    return qualified.rpartition("}")[2]
