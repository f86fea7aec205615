"""The wire formats. The first that fits a path or an event is taken."""

from dejarun.providers.formats import (
    anthropic,
    bedrock,
    cohere,
    gemini,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_responses,
)

FORMATS = (
    openai_chat.FORMAT,
    openai_responses.FORMAT,
    cohere.FORMAT,
    anthropic.FORMAT,
    gemini.FORMAT,
    bedrock.FORMAT,
    ollama.FORMAT,
    gemini_interactions.FORMAT,
)
