"""A response's body as a trace stores it, which is in a form that can be redacted, and back.

What is needed to get the bytes again is kept among the headers, under names that no header has.
"""

import codecs
import re
from base64 import b16decode, b16encode
from hashlib import shake_256
from typing import Any

from dejarun.net import aws_eventstream, sse
from dejarun.trace.codec import decoding, values

REASON = ":reason"
_STORED_AS = ":stored-as"  # a charset other than UTF-8, or a framing
_TAIL = ":tail"  # the start of the character that the body was cut in
WIRE = ":wire"  # compressed bytes, for an agent that reads them so

_FRAMES = "aws-eventstream"
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # the longer marks first
_WIDE_CHARSET = re.compile(r'charset="?utf-?(16|32)-?([lb]e)?', re.IGNORECASE)
_CHECK = bytes(16)


def store(data: bytes, content_type: str, *, is_cut: bool) -> tuple[Any, dict[str, str]]:
    """Text or tagged bytes, and the notes that `restore` needs."""
    if content_type.lower().startswith(aws_eventstream.MEDIA_TYPE):
        try:
            return aws_eventstream.to_text(data), {_STORED_AS: _FRAMES}
        except ValueError as error:
            raise values.Unencodable(f"an event stream cannot be read: {error}") from None
    wide = _wide_charset(data, content_type)
    decoder = codecs.getincrementaldecoder(wide or "utf-8")()
    try:
        text = decoder.decode(data, final=not is_cut)
    except UnicodeError:
        return values.encode_bytes(data), {}
    notes = {_STORED_AS: wide, _TAIL: decoder.getstate()[0].hex()}
    return text, {name: note for name, note in notes.items() if note}


def restore(body: Any, notes: dict[str, Any]) -> list[bytes]:
    """The body in the chunks that a server would send."""
    if not isinstance(body, str):
        return [decoding.decode(body)]
    if notes.get(_STORED_AS) == _FRAMES:
        return aws_eventstream.to_frames(body)
    charset = notes[_STORED_AS] if notes.get(_STORED_AS) in _MARKED else "utf-8"
    return sse.chunks(body.encode(charset) + bytes.fromhex(notes.get(_TAIL, "")))


def _wide_charset(data: bytes, content_type: str) -> str | None:
    """Redaction reads UTF-8, and what is compatible with ASCII."""
    for charset in _MARKED:
        if data.startswith("\ufeff".encode(charset)):
            return charset
    if named := _WIDE_CHARSET.search(content_type):
        return f"utf-{named[1]}-{(named[2] or ('be' if data[:1] == bytes(1) else 'le')).lower()}"
    return None


def lock(wire: bytes, body: Any) -> str:
    """Encrypted with the stored body as its key, since redaction cannot look into it.

    If a secret is found in that body later, its stand-in makes this copy unreadable.
    """
    return b16encode(_xor(_CHECK + wire, body)).decode()


def unlock(locked: str, body: Any) -> bytes | None:
    try:
        data = _xor(b16decode(locked), body)
    except ValueError:
        return None
    return data.removeprefix(_CHECK) if data.startswith(_CHECK) else None


def _xor(data: bytes, body: Any) -> bytes:
    key = shake_256(values.canonical(body)).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(key)).to_bytes(len(data))
