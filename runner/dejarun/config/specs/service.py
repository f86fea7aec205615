"""The parts of config.yaml that the daemon reads."""

import ipaddress
import re
from datetime import timedelta
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from dejarun.config.specs.fields import Duration, Schedule, Spec

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})")


def _host_and_port(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[3]) > 65535:
        raise ValueError(
            f'"{address}" is not an address. Give a host and a port: 127.0.0.1:8470 or [::1]:8470.'
        )
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ReportSettings(Spec):
    """When the drift report is written, and how long it is kept."""

    schedule: Schedule | None = "0 6 * * *"
    retention: Duration = timedelta(days=90)


class HistorySettings(Spec):
    """How long results are kept."""

    results: Duration = timedelta(days=90)
    trials: Duration = timedelta(days=14)  # the trials' own traces


class JobLimits(Spec):
    """How many jobs of each kind the daemon runs at once."""

    canary: int | None = Field(None, ge=1, description="64, or 16 on PostgreSQL.")
    replay: int = Field(2, ge=1)
    eval: int = Field(4, ge=1)


class WebSettings(Spec):
    """Where the pages are served, and to whom."""

    listen: str = "127.0.0.1:8470"
    token: str | None = Field(None, repr=False)
    admin_token: str | None = Field(None, repr=False)  # for changes, which are off without it
    ingest_token: str | None = Field(None, repr=False)  # for OTLP, which is off without it
    url: str | None = None  # where people reach the pages, for links and the Host check

    @property
    def host(self) -> str:
        return _host_and_port(self.listen)[0]

    @property
    def port(self) -> int:
        return _host_and_port(self.listen)[1]

    @property
    def site(self) -> str | None:
        """Where the live pages are, less any password in the address."""
        scheme, _, rest = (self.url or "").partition("://")
        return f"{scheme}://{rest.rpartition('@')[2]}" if rest and "${" not in rest else None

    @field_validator("listen", mode="before")
    @classmethod
    def _an_address(cls, listen: object) -> object:
        _host_and_port(str(listen))
        return listen

    @field_validator("url")
    @classmethod
    def _a_web_address(cls, url: str | None) -> str | None:
        if url is None or "${" in url:
            return url
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("this is not a web address. Start it with http:// or https://.")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        token, admin_token = (self.token or "").strip(), (self.admin_token or "").strip()
        if token and token == admin_token:
            raise ValueError("admin_token is the same as token, which only reads. Give another.")
        if (ingest_token := (self.ingest_token or "").strip()) and ingest_token in (
            token,
            admin_token,
        ):
            raise ValueError("ingest_token is given to every exporter, so it must be its own.")
        if not is_loopback(self.host) and not (token or admin_token):
            raise ValueError(
                f"{self.listen} can be reached from other machines, and the pages show traces. "
                'Add token: "${DEJARUN_WEB_TOKEN}", or listen on 127.0.0.1.'
            )
        return self
