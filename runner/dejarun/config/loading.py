"""Find config.yaml and its job files, and gather every problem in them."""

import os
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from secrets import token_urlsafe
from typing import Any

from dejarun.common.results import Kind
from dejarun.common.text import composed
from dejarun.config.deployment import Deployment, Job, Receiver
from dejarun.config.names import ByName
from dejarun.config.specs.canary import CanaryJob
from dejarun.config.specs.evals import EvalSuite
from dejarun.config.specs.fields import JobSpec
from dejarun.config.specs.settings import Settings
from dejarun.config.specs.suite import ReplaySuite
from dejarun.config.yaml.binding import Bound, bind, salvage
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.config.yaml.document import Document, Node, read_document, shown
from dejarun.errors import ConfigError

SPECS: dict[Kind, type[JobSpec]] = {"replay": ReplaySuite, "eval": EvalSuite, "canary": CanaryJob}

_SUFFIXES = (".yaml", ".yml")
# An unset variable under any other key is an error: no default could stand in for it safely.
_WITHOUT_ITS_VARIABLE = {
    "alerts": "Until then this receiver is sent nothing.",
    "heartbeat": "Until then no heartbeat is sent.",
    "web": "Until then the web pages are locked.",
}
_UNKNOWABLE = token_urlsafe(32)  # one for the process, or every reload would look like an edit


def load(path: Path | None = None) -> Deployment:
    deployment, problems = survey(path)
    if problems:
        raise ConfigError("\n".join(problems))
    return deployment


def survey(
    path: Path | None = None, *, sound_settings: bool = False
) -> tuple[Deployment, list[str]]:
    """Every problem, and as much of the deployment as loads. With problems it is not fit to run.

    With `sound_settings`, a problem in config.yaml itself raises ConfigError.
    """
    return _Survey(find_config(path)).take(sound_settings)


def defaults(file: Path = Path("config.yaml")) -> Deployment:
    """What an empty file there would give, less its jobs."""
    settings = Settings.model_validate({}, context={"folder": file.absolute().parent})
    return Deployment(file.absolute(), settings, {}, [], [], ())


def find_config(path: Path | None = None) -> Path:
    named = Path(os.path.abspath(path or "."))
    candidates = [named / f"config{end}" for end in _SUFFIXES] if os.path.isdir(named) else [named]
    found = [file for file in candidates if os.path.lexists(file)]
    if len(found) > 1:
        raise ConfigError(f"Both {shown(found[0])} and {shown(found[1])} exist. Remove one.")
    if not found:
        raise ConfigError(
            f"{shown(candidates[0])} does not exist. "
            'Run "dejarun init" to make it, or name another file with --config.'
        )
    return found[0]


def job_files(folder: Path) -> list[Path]:
    """The job files in a folder.

    Hidden files are left out: editors and macOS keep locks and metadata in them.
    """
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir()
    )


class _Survey:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._problems: list[str] = []
        self._warnings: list[str] = []
        self._secrets: set[str] = set()
        self._files: dict[str, Path] = {}
        self._jobs: dict[str, Job[Any]] = ByName()

    def take(self, sound_settings: bool) -> tuple[Deployment, list[str]]:
        document = self._read(self._file) or Document(self._file, Node(1, {}))
        bound = self._bind(document, Settings)
        if bound.spec is None:
            document, bound = salvage(document, Settings)
        if bound.spec is None:
            bound = bind(Document(self._file, Node(1, {})), Settings)
        settings = self._without_unset(bound)
        receivers = self._receivers(document, settings, bound)
        if sound_settings and self._problems:
            raise ConfigError("\n".join(self._problems))
        if settings.suites == settings.canaries:
            self._problems.append(
                f"{document.place('canaries')}: suites and canaries share a folder. "
                "Give each its own."
            )
        else:
            self._folder(settings.suites, document.place("suites"), ("replay", "eval"))
            self._folder(settings.canaries, document.place("canaries"), ("canary",))
        self._warn_of_idle_matches(document, receivers)
        web = settings.web
        self._secrets.update(filter(None, [web.token, web.admin_token, web.ingest_token]))
        for source in settings.traces.sources:
            self._secrets.add(source.secret_key if source.type == "langfuse" else source.api_key)
        secrets = tuple(sorted(self._secrets, key=lambda secret: (-len(secret), secret)))
        written = document.root.written()
        deployment = Deployment(
            self._file, settings, self._jobs, receivers, self._warnings, secrets, written
        )
        return deployment, self._problems

    def _read(self, file: Path) -> Document | None:
        try:
            document = read_document(file)
        except ConfigError as error:
            self._problems += str(error).split("\n")
            return None
        if not isinstance(document.root.value, dict):
            self._problems.append(f'{document.place()}: expected "key: value" lines here.')
            return None
        return document

    def _bind(self, document: Document, model: type[Any]) -> Bound[Any]:
        bound = bind(document, model)
        self._problems += bound.problems
        self._secrets |= bound.secrets
        for keys, message in bound.unset:
            if model is not Settings:
                self._warnings.append(f'{message} Until then "{document.file.stem}" will not run.')
            elif consequence := _WITHOUT_ITS_VARIABLE.get(str(keys[0])):
                self._warnings.append(f"{message} {consequence}")
            elif keys[:2] == ("traces", "sources"):
                self._warnings.append(f"{message} Until then this source is not pulled.")
            else:
                self._problems.append(message)
        return bound

    def _without_unset(self, bound: Bound[Any]) -> Settings:
        settings = bound.spec
        assert isinstance(settings, Settings)
        unset = {keys[0] for keys, _ in bound.unset}
        if "heartbeat" in unset:
            settings = settings.model_copy(update={"heartbeat": None})
        if "web" in unset:
            # The text "${NAME}" must never become the password.
            web = settings.web.model_copy(
                update={
                    "token": _UNKNOWABLE,
                    "admin_token": None,
                    "ingest_token": None,
                    "url": None,
                }
            )
            settings = settings.model_copy(update={"web": web})
        return settings

    def _receivers(
        self, document: Document, settings: Settings, bound: Bound[Any]
    ) -> list[Receiver]:
        receivers: list[Receiver] = []
        for index, spec in enumerate(settings.alerts):
            if spec.name and any(other.spec.name == spec.name for other in receivers):
                self._problems.append(
                    f"{document.place('alerts', index, 'name')}: another receiver has this name. "
                    "Rename one."
                )
            unset = tuple(text for keys, text in bound.unset if keys[:2] == ("alerts", index))
            receivers.append(Receiver(spec, unset, document.root.written()["alerts"][index]))
        return receivers

    def _warn_of_idle_matches(self, document: Document, receivers: list[Receiver]) -> None:
        for index, receiver in enumerate(receivers):
            for pattern in receiver.spec.match.job:
                if not any(job == pattern or fnmatchcase(job, pattern) for job in self._files):
                    remedy = did_you_mean(pattern, self._files) if self._files else "Add one."
                    self._warnings.append(
                        f"{document.place('alerts', index, 'match', 'job')}: no job fits "
                        f'"{pattern}", so no alert is sent for it. {remedy}'
                    )

    def _folder(self, folder: Path, place: str, kinds: tuple[Kind, ...]) -> None:
        try:
            files = job_files(folder)
        except FileNotFoundError:
            self._warnings.append(
                f"{place}: there is no folder {shown(folder)}/, so it has no jobs."
            )
            return
        except OSError as error:
            self._problems.append(
                f"{place}: {shown(folder)} cannot be listed ({error.strerror}). "
                "Name a folder that can be read."
            )
            return
        for file in files:
            if (other := self._files.setdefault(composed(file.stem), file)) != file:
                self._problems.append(
                    f'{shown(file)}:1: {shown(other)} is also named "{file.stem}". Rename one.'
                )
            if document := self._read(file):
                self._any_job(document, kinds)

    def _any_job(self, document: Document, kinds: tuple[Kind, ...]) -> None:
        entries = document.root.value
        assert isinstance(entries, dict)
        node = entries.get("kind")
        written = (node and node.value) or ("canary" if "canary" in kinds else None)
        for kind in kinds:
            if written == kind:
                self._job(document, kind)
                return
        misplaced = written in tuple(SPECS)
        if written is None:
            problem = 'a suite needs its kind. Add "kind: replay" or "kind: eval".'
        elif misplaced:
            folder = "canaries" if written == "canary" else "suites"
            problem = f'"kind: {written}" belongs in the {folder} folder. Move the file there.'
        else:
            problem = f'"kind" is not one that is known. {did_you_mean(str(written), kinds)}'
        self._problems.append(f"{document.place('kind')}: {problem}")
        if misplaced or entries.keys() <= {"kind"}:
            self._problems += document.problems
            return

        def read_as(kind: Kind) -> Document:
            root = replace(document.root, value=entries | {"kind": Node(1, kind)})
            return replace(document, root=root)

        # The rest is checked as the kind that it fits best.
        likely = get_close_matches(str(written).lower(), kinds, n=1) or kinds
        guesses = (kind for kind in kinds if kind in likely)
        guess = min(guesses, key=lambda kind: len(bind(read_as(kind), SPECS[kind]).problems))
        self._job(read_as(guess), guess)

    def _job(self, document: Document, kind: Kind) -> None:
        bound = self._bind(document, SPECS[kind])
        if bound.spec is None:
            document, bound = salvage(document, SPECS[kind])
            self._problems += [each for each in bound.conflicts if each not in self._problems]
        if bound.spec is None:
            return
        unset = tuple(message for _, message in bound.unset)
        job = Job(composed(document.file.stem), kind, bound.spec, document, unset)
        self._jobs.setdefault(job.name, job)
        first: dict[str, int] = {}
        for index, case in enumerate(bound.spec.cases):
            if case.name and first.setdefault(case.name, index) != index:
                self._problems.append(
                    f"{job.place('cases', index, 'name')}: the case on line "
                    f"{document.line(('cases', first[case.name]))} has this name too. Rename one."
                )
