"""dejarun demo."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli.render import console, summary
from dejarun.results import JobResult


def demo(
    model_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server. Key: EXAMPLE_MODEL_KEY."),
    ] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help="Its model's name.")] = "support",
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where to work. By default, a temporary folder."),
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Leave the daemon running.")] = False,
) -> None:
    """See the whole story on loopback, with no key and no network."""
    from dejarun import daemon
    from dejarun.demo.story import Story, copy_deployment
    from dejarun.demo.world import open_world

    folder = (folder or Path(tempfile.mkdtemp(prefix="dejarun-demo-"))).absolute()
    copy_deployment(folder)
    if model_url:
        console.say(f'The model is "{model}" at the server that you named.')
    else:
        console.say("The model is a scripted stand-in. For a real one, give --model-url.")
    with open_world() as world:
        os.environ.update(_environment(folder, world.url, model_url, model))
        report = Story(folder, world, _Narrator(), scripted=not model_url).tell()
        console.say(("\nReport: ", "bold"), str(report))
        if serve:
            daemon.serve(folder / "config.yaml", ready=_announce, make_admin=True)


def _announce(url: str) -> None:
    console.say(f"The daemon is at {url}. Ctrl-C stops it.")


def _environment(folder: Path, world: str, model_url: str | None, model: str) -> dict[str, str]:
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    server = (model_url or world).rstrip("/")
    return {
        "EXAMPLE_URL": world,
        "EXAMPLE_ALERT_URL": f"{world}/alerts",
        "EXAMPLE_MODEL": model,
        "EXAMPLE_MODEL_URL": server if server.count("/") > 2 else f"{server}/v1",
        "DEJARUN_TRACES": str(folder / "traces"),
        "DEJARUN_RECORD": "1",
        "no_proxy": ",".join(filter(None, ["127.0.0.1", direct])),
    }


class _Narrator:
    def __init__(self) -> None:
        self._steps = 0

    def step(self, title: str) -> None:
        self._steps += 1
        console.say((f"\n{self._steps}. {title}", "bold cyan"))

    def line(self, text: str) -> None:
        console.say(text)

    def result(self, result: JobResult) -> None:
        summary.show_job(result, None, everything=False)
