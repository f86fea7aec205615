"""What becomes of a request that is no part of its run: it is sent, or gets a made-up answer."""

import json
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urljoin

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.run import Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.hooks.http.exchange import Asked, Head, by_name
from dejarun.net import left_out
from dejarun.net.left_out import Reason

_TOKEN = "made-up-for-a-replay"
_LIFE = 20  # seconds: within every SDK's margin, so none keeps the token for a live call
_STS_ACTION = re.compile(rb"\bAction=(\w+)")


def reason_for(asked: Asked) -> Reason | None:
    if left_out.is_fetching_credentials():
        return "token"
    headers = by_name(asked.headers)
    return left_out.why_left_out(asked.method, asked.url, headers, settings.ignore_http)


def is_sent(scope: Scope, reason: Reason) -> bool:
    run: Run = scope.run
    if reason == "token":
        return run.may.ask_model or bool(scope.parent and scope.parent.is_live)
    # A dry run is a real run that holds back writes, and a user's pattern may name one.
    return run.may.go_live if reason == "telemetry" else run.may.write


def excuse(run: Run, asked: Asked) -> None:
    """Excuse the replay from making this request.

    A trace from before such requests were left out may hold this one.
    """
    if run.tape:
        with run.lock:
            run.tape.excuse(asked.name)


def made_up_answer(asked: Asked, reason: Reason, sent: bytes | None) -> tuple[Head, bytes]:
    kind, body = "application/json", "{}"
    if reason == "token":
        kind, body = _token(asked.url, sent or b"")
    elif by_name(asked.headers).get("content-type") == "application/x-protobuf":
        kind, body = "application/x-protobuf", ""
    headers = [("content-type", kind), ("content-length", str(len(body)))]
    return Head(200, headers, None), body.encode()


def _token(url: str, sent: bytes) -> tuple[str, str]:
    """A stand-in token response, with the fields that each of the SDKs reads."""
    ends = datetime.now(UTC) + timedelta(seconds=_LIFE)
    date, timestamp = f"{ends:%Y-%m-%dT%H:%M:%SZ}", int(ends.timestamp())
    aws = dict.fromkeys(("AccessKeyId", "SecretAccessKey", "SessionToken", "Token"), _TOKEN)
    aws["Expiration"] = date
    if found := _STS_ACTION.search(sent):
        action, fields = found[1].decode(), "".join(f"<{k}>{v}</{k}>" for k, v in aws.items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return "text/xml", f"<{action}Response>{result}</{action}Response>"
    if url.endswith("/openid-configuration"):
        names = {"token_endpoint": "token", "authorization_endpoint": "authorize", "issuer": ""}
        return "application/json", json.dumps(
            {k: urljoin(url, f"../{v}") for k, v in names.items()}
        )
    oauth = {"access_token": _TOKEN, "token_type": "Bearer", "expires_in": _LIFE}
    others = {"expires_on": timestamp, "accessToken": _TOKEN, "expireTime": date}
    return "application/json", json.dumps(oauth | others | aws)
