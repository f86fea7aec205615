"""The conventions by which spans describe model calls and tools. One span may follow several."""

from collections.abc import Callable, Sequence

from dejarun.importing.conventions import (
    adk,
    chat,
    genai,
    langfuse,
    langsmith,
    openinference,
    openllmetry,
    vercel,
)
from dejarun.importing.conventions.view import View
from dejarun.importing.records import Event, Span

# Each reader, with the starts of the attribute names that show its convention. Where two views
# of a call hold as much, the earlier is taken.
_READERS: tuple[tuple[Callable[[Span, Sequence[Event]], list[View]], tuple[str, ...]], ...] = (
    (openinference.read, ("openinference.", "llm.input_", "llm.output_", "llm.model_name")),
    (langsmith.read, ("langsmith.",)),
    (vercel.read, ("ai.",)),
    (genai.read, ("gen_ai.",)),
    (adk.read, ("gcp.vertex.agent.",)),
    (openllmetry.read, ("gen_ai.prompt.", "gen_ai.completion.", "llm.request.", "traceloop.")),
    (langfuse.read, ("langfuse.observation.",)),
    (chat.read, ("chat.",)),
)
_SIGNS = tuple(sign for _, signs in _READERS for sign in signs)
_ALSO_READ = ("llm.", "input.", "output.", "tool.", "session.id", "agent.name", "annotations.")


def views_of(span: Span, events: Sequence[Event]) -> list[View]:
    names = "\n" + "\n".join(span.attributes) + ("\ngen_ai." if events else "")
    readers = (read for read, signs in _READERS if any(f"\n{sign}" in names for sign in signs))
    return [view for read in readers for view in read(span, events)]


def is_read(attribute: str) -> bool:
    """Whether an import may need this attribute. The others need not be kept."""
    return attribute.startswith((*_SIGNS, *_ALSO_READ, "evaluations.", "langfuse.trace.name"))
