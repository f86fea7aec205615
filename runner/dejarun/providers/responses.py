"""Reading a model's response, whole or streamed."""

from dejarun.providers.failures import error_in, error_message
from dejarun.providers.formats import FORMATS
from dejarun.providers.reply import Draft, Reply
from dejarun.providers.wire import Object, events, obj, total


def read_reply(body_text: str | None) -> Reply:
    draft = Draft()
    for event in events(body_text or ""):
        if error := error_in(event):
            draft.reply.error = error_message(error)
        found = next((each for each in FORMATS if each.owns(event)), None)
        draft.reply.known |= found is not None
        (found.read if found else _unknown)(event, draft)
    return draft.finish()


def _unknown(event: Object, draft: Draft) -> None:
    """Embeddings and the like still name a model and count tokens."""
    draft.served(event.get("model"))
    usage = obj(event.get("usage"))
    draft.used(total(usage, "prompt_tokens"), total(usage, "completion_tokens"))
