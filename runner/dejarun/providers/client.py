"""The client for requests that dejarun itself sends to a model: a judge's, or a direct trial's."""

import json
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Literal, Protocol
from urllib.parse import urlsplit

from dejarun.net.retry_after import ATTEMPTS, pause_before_retry
from dejarun.providers.responses import problem_in
from dejarun.providers.wire import Object

CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/v1/messages"
_LONGEST_WORD = 11


class NoAnswer(Exception):
    """The provider could not be reached. The message names its host, and never its URL."""


class ModelSettings(Protocol):
    """A suite's `judge` or `provider`."""

    url: str
    api: Literal["openai", "anthropic"]
    api_key: str | None
    timeout: timedelta


class ModelClient:
    """Sends requests to one provider, and tries again where that can help. Threads may share it.

    `wait` pauses before a retry. A true result means that the job is stopping, as with Event.wait.
    """

    def __init__(self, settings: ModelSettings, wait: Callable[[float], object]) -> None:
        from dejarun.net.client import HttpClient  # slow to import, and most suites need none

        self._settings, self._wait, self._client = settings, wait, HttpClient(per_thread=True)
        self._url, key = urlsplit(settings.url), settings.api_key
        self._headers = {"content-type": "application/json"}
        if settings.api == "anthropic":
            self._headers |= {"anthropic-version": "2023-06-01", "x-api-key": key or ""}
        elif key:
            self._headers["authorization"] = f"Bearer {key}"
            if "api-version=" in self._url.query:  # Azure
                self._headers["api-key"] = key

    def close(self) -> None:
        self._client.close()

    def path_of(self, endpoint: str) -> str:
        """The path of an endpoint at this provider.

        The setting may be a base URL, as the provider's SDK takes it, or a whole one.
        """
        base = self._url.path.rstrip("/")
        if endpoint == MESSAGES:
            return base.removesuffix("/messages").removesuffix("/v1") + endpoint
        return base.removesuffix(CHAT).removesuffix(RESPONSES) + endpoint

    def post(
        self, endpoint: str, request: Object, headers: Mapping[str, str] | None = None
    ) -> tuple[int, str]:
        """The last answer's status and body. Raises NoAnswer if there was none."""
        from dejarun.net.client import HttpError

        url = self._url._replace(path=self.path_of(endpoint)).geturl()
        sent, body = {**(headers or {}), **self._headers}, json.dumps(request).encode()
        timeout = self._settings.timeout.total_seconds()
        for attempt in range(1, ATTEMPTS + 1):
            try:
                response = self._client.send("POST", url, sent, body, timeout=timeout)
            except HttpError as error:
                may_pass = error.kind in ("timeout", "unreachable")
                if not (may_pass and self._pause(pause_before_retry(attempt, {}))):
                    raise NoAnswer(str(error)) from None
                continue
            problem = problem_in(response.status, response.text)
            if not (problem and problem.kind == "retry"):
                break
            if not self._pause(pause_before_retry(attempt, response.headers, problem.delay)):
                break
        # A local server's key may be an ordinary word, such as "ollama", so leave such a key.
        key, text = self._settings.api_key, response.text
        if key and (problem or len(key) > _LONGEST_WORD):
            text = text.replace(key, "…")
        return response.status, text

    def _pause(self, seconds: float | None) -> bool:
        """Wait before a retry, and return whether to try again."""
        return seconds is not None and not self._wait(seconds)
