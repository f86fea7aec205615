"""The wire formats. The first that fits a path or an event is taken."""

from dejarun.providers.formats import (
    anthropic,
    bedrock,
    gemini,
    ollama,
    openai_chat,
    openai_responses,
)

FORMATS = (
    openai_chat.FORMAT,
    openai_responses.FORMAT,
    anthropic.FORMAT,
    gemini.FORMAT,
    bedrock.FORMAT,
    ollama.FORMAT,
)
