"""The jobs that `dejarun init` writes for the agents that it finds in a folder of traces."""

import json
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import fmean
from urllib.parse import urlsplit

import yaml

from dejarun.common.spec import is_http_url
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.specs.suites import EvalSuite, Seed
from dejarun.errors import ConfigError, TraceError
from dejarun.evals import seeding
from dejarun.evals.cases import listed_cases
from dejarun.evals.direct import can_send, deciding_turn, recorded_requests
from dejarun.evals.trials import open_trial_runner
from dejarun.jobs.runner import open_history
from dejarun.providers import split_request
from dejarun.providers.formats import anthropic
from dejarun.providers.requests import format_at
from dejarun.runtime.context import JobContext
from dejarun.trace import storage
from dejarun.trace.storage.summary import Summary
from dejarun.workers.local import LocalWorkers

URL_VARIABLE = "PROVIDER_URL"
_SAMPLE = 20  # traces of each agent that are read
_REPEAT = 3
_JUDGE_TOKENS = 600
_BUDGET_NIGHTS = 5  # a suspected drop adds up to three times the usual trials
# A vendor's API key variable is used only with its own host, so no other host gets that key.
_VENDORS = {
    "api.openai.com": ("openai", "OPENAI_API_KEY"),
    "api.anthropic.com": ("anthropic", "ANTHROPIC_API_KEY"),
}
# Patterns of each vendor's model names. A rebuilt import's format does not show its vendor.
_OWN_MODELS = {"openai": r"(?:ft:)?(?:gpt-(?!oss)|chatgpt|codex|o\d)", "anthropic": "claude-"}
_OTHER_KEY = "PROVIDER_API_KEY"


@dataclass
class Starter:
    """The job files that `init` will create, and notes for the user."""

    agents: int = 0
    files: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class _ModelUse:
    """The API, model and token use that an agent's traces show."""

    api: str
    model: str | None
    tokens: float  # the tokens that one deciding turn uses


def starter_jobs(deployment: Deployment, provider: str | None, now: datetime) -> Starter:
    """Draft an eval and an observed canary for each agent in the traces that has none yet."""
    folder = storage.open(deployment.settings.traces.dir)
    runs: dict[str, list[Summary]] = defaultdict(list)
    for summary in folder.list(limit=10_000 if folder.is_remote else None):
        if summary.agent:
            runs[summary.agent].append(summary)
    starter, settings = Starter(len(runs)), deployment.settings
    taken = {name.casefold() for name in deployment.jobs}
    evals = (job for job in deployment.jobs.values() if runs and job.has_trials)
    watched = {agent for job in evals for agent in _evaluated_by(deployment, job) or runs}
    cases = (case for job in deployment.canary_jobs for case in job.spec.cases)
    observed = {case.observe.agent for case in cases if case.observe}
    vendor = _VENDORS.get(urlsplit(provider or "").hostname or "")
    for agent in sorted(runs):
        if agent not in watched:
            if use := _model_use(runs[agent], vendor and vendor[0]):
                file = _new_file(settings.suites, agent, "model", taken)
                starter.files[file] = _eval(starter, folder, agent, use, provider, now)
            else:
                why = "its traces hold no model request that can be sent again"
                starter.notes.append(f'"{agent}" has no eval: {why}.')
        if agent not in observed:
            starter.files[_new_file(settings.canaries, agent, "tools", taken)] = _canary(agent)
    starter.notes = list(dict.fromkeys(starter.notes))
    return starter


def check_provider(deployment: Deployment, url: str) -> None:
    """Raise ConfigError unless a provider's URL is fit for a file that will be committed."""
    if not is_http_url(url) or len(url.split()) > 1:
        raise ConfigError("--provider is the API's base URL, such as https://api.openai.com/v1.")
    if "@" in urlsplit(url).netloc or DeploymentRedactor(deployment).text(url) != url:
        raise ConfigError(
            "--provider holds a credential, which would be written to a file. "
            f"Leave the option out, and set {URL_VARIABLE} to that URL."
        )


def _evaluated_by(deployment: Deployment, job: Job[EvalSuite]) -> set[str | None]:
    """The agents that an eval tests. It is empty for a direct eval that seeds from all agents."""
    suite = job.spec
    if suite.seed and (suite.seed.agent or suite.provider):
        return {suite.seed.agent} - {None}
    if listed := {case.trace.header.agent for case in listed_cases(job) if case.trace}:
        return listed
    with open_history(deployment) as store:
        context = JobContext(deployment, store, LocalWorkers(deployment.root), run_id=0)
        with open_trial_runner(job, context) as runner:
            name = runner.agent_name()
    return {name if isinstance(name, str) else (suite.agent or "").rpartition(":")[2]}


def _model_use(runs: list[Summary], api: str | None) -> _ModelUse | None:
    apis, models, tokens = Counter[str](), Counter[str](), list[float]()
    # Always include the newest runs, as content capture may just have been turned on.
    for summary in runs[:_SAMPLE] + runs[_SAMPLE :: max(1, len(runs) // _SAMPLE)]:
        with suppress(TraceError, KeyError):
            trace = storage.read(summary.location)
            call = recorded_requests(trace)[deciding_turn(trace)]
            path, body, usage = call.args["url"], call.args["body"], call.usage
            spoken = api or ("anthropic" if format_at(path) is anthropic.FORMAT else "openai")
            provider = {"url": "https://provider.example", "api": spoken, "model": "any"}
            if not can_send(
                trace, EvalSuite.model_validate({"kind": "eval", "provider": provider})
            ):
                continue
            apis[spoken] += 1
            if model := split_request(path, body).model or (usage.model if usage else None):
                models[model] += 1
            counted = (
                usage and usage.input_tokens and usage.input_tokens + (usage.output_tokens or 0)
            )
            tokens.append(counted or len(json.dumps(body)) / 4)
    if not tokens:
        return None
    model = models.most_common(1)[0][0] if models else None
    return _ModelUse(apis.most_common(1)[0][0], model, fmean(tokens))


def _eval(
    starter: Starter,
    folder: storage.TraceFolder,
    agent: str,
    use: _ModelUse,
    provider: str | None,
    now: datetime,
) -> str:
    seed = Seed.model_validate({})
    since = now - seed.failed_within
    found = seeding.seed(folder, agent, since=since, limit=seed.max_cases, pinned=(), covered=())
    failures = len(found.chosen)
    cases = max(1, min(seed.max_cases, failures + min(seed.reference, len(found.others))))
    night = _rounded(_REPEAT * (cases * use.tokens + failures * _JUDGE_TOKENS))
    # The budget allows for a full suite, since new failures become cases.
    fullest = _REPEAT * seed.max_cases * (use.tokens + _JUDGE_TOKENS)
    budget = _rounded(max(_BUDGET_NIGHTS * night, fullest))
    host = urlsplit(provider or "").hostname or ""
    api, key = _VENDORS.get(host, (use.api, _OTHER_KEY))
    url = _quoted(provider) if provider else f'"${{{URL_VARIABLE}}}"'
    address = f'url: {url}\n  api: {api}\n  api_key: "${{{key}{"" if host in _VENDORS else ":-"}}}"'
    # If the provider cannot serve the recorded model, the user must name one in a variable.
    is_served = use.model and (host not in _VENDORS or re.match(_OWN_MODELS[api], use.model))
    model = _quoted(use.model or "") if is_served else '"${PROVIDER_MODEL}"'
    chosen = "" if is_served else f"\n  model: {model}"

    starter.notes.append(
        f'A night of "{agent}" costs about {night:,} tokens ({plural(cases, "case")}, '
        f"{_REPEAT} trials each). Its budget is {budget:,}."
    )
    if not provider:
        starter.notes.append(
            f"Nothing is sent until you say where conversations may go: set {URL_VARIABLE} to "
            "the API's base URL, such as https://api.openai.com/v1."
        )
    needed = "" if host in _VENDORS else ", if it needs one"
    starter.notes.append(f"Set {key} to the provider's key{needed}.")
    if not is_served:
        starter.notes.append(f'Set PROVIDER_MODEL to the model that "{agent}" is to be tried on.')
    return f"""\
# Did the model change? Each trial sends a recorded request again. No agent or tool runs.
kind: eval
schedule: "0 3 * * *"
provider:
  {address}{chosen}
seed: {{agent: {_quoted(agent)}}} # its failed runs become cases, and ten others are watched
judge: # reads the reason of a failure that names no wrong call
  {address}
  model: {model}
repeat: {_REPEAT}
concurrency: 4
budget: {{tokens: {budget}, time: 1h}}
"""


def _canary(agent: str) -> str:
    return f"""\
# Did the world change? This watches the tools' results in production's traces, and sends nothing.
schedule: every 1h
cases:
  - {{name: results, observe: {{agent: {_quoted(agent)}}}}}
"""


def _new_file(folder: Path, agent: str, ending: str, taken: set[str]) -> Path:
    """A path for a new job's file. A job is named after its file, and no two may share a name."""
    stem = name = f"{seeding.slug(agent).lower() or 'agent'}-{ending}"
    number = 1
    while name.casefold() in taken or os.path.lexists(folder / f"{name}.yaml"):
        name = f"{stem}-{(number := number + 1)}"
    taken.add(name.casefold())
    return folder / f"{name}.yaml"


def _quoted(text: str) -> str:
    """Quote text from a trace, so that it is read as neither YAML nor a variable."""
    dumped = yaml.safe_dump(
        text.replace("${", "$${"), default_style='"', allow_unicode=True, width=2**30
    )
    return dumped.rstrip("\n")


def _rounded(tokens: float) -> int:
    return int(float(f"{tokens:.2g}"))
