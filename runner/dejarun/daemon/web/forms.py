"""The pages' forms. Each makes its change, and sends the browser to where that shows."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from dejarun.daemon.web.changes import Change, Changes, MarkChange, SilenceChange, read_change


def form_routes(changes: Changes) -> list[Route]:
    def route(
        path: str, kind: type[Change], act: Callable[[str, Any], Any], then: Callable[[Any], str]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            change = await read_change(request, kind)
            outcome = await run_in_threadpool(act, request.path_params["id"], change)
            # Relative, since a proxy may serve the pages under a path of its own.
            return RedirectResponse(f"../../{then(outcome)}", 303)

        return Route(path, endpoint, methods=["POST"])

    def to_alert(alert: Any) -> str:
        return f"alerts#alert-{alert.id}"

    return [
        route("/alerts/{id}/ack", Change, changes.ack, to_alert),
        route("/alerts/{id}/silence", SilenceChange, changes.silence, to_alert),
        route("/alerts/{id}/accept", Change, changes.accept, lambda done: "alerts#resolved"),
        route("/jobs/{id}/runs", Change, changes.run, lambda run: f"runs/{run.id}"),
        route(
            "/traces/{id}/marks",
            MarkChange,
            changes.mark,
            lambda t: f"traces/{quote(t.header.id, safe='')}",
        ),
    ]
