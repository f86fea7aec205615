"""Find config.yaml and its job files, and gather every problem in them."""

import os
from copy import deepcopy
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from secrets import token_urlsafe
from typing import Any

from dejarun.common.results import Kind
from dejarun.common.spec import Keys
from dejarun.common.text import composed
from dejarun.config.binding import Bound, bind
from dejarun.config.deployment import Deployment, Job, Receiver
from dejarun.config.document import Document, Node, read_document, shown
from dejarun.config.names import ByName, did_you_mean
from dejarun.config.specs.canary import CanaryJob
from dejarun.config.specs.fields import JobSpec
from dejarun.config.specs.settings import Settings
from dejarun.config.specs.suites import EvalSuite, ReplaySuite
from dejarun.errors import ConfigError

SPECS: dict[Kind, type[JobSpec]] = {"replay": ReplaySuite, "eval": EvalSuite, "canary": CanaryJob}

_SUFFIXES = (".yaml", ".yml")
# What is turned off when a key's variable is unset. Under any other key, that is an error.
_WITHOUT_ITS_VARIABLE: dict[Keys, str] = {
    ("alerts",): "this receiver is sent nothing",
    ("heartbeat",): "no heartbeat is sent",
    ("web",): "the web pages are locked",
    ("traces", "sources"): "this source is not pulled",
}
# A token nobody knows locks the pages. It is made once, or each reload would look like an edit.
_LOCKED = {"token": token_urlsafe(32), "admin_token": None, "ingest_token": None, "url": None}


def load(path: Path | None = None) -> Deployment:
    deployment, problems = survey(path)
    if problems:
        raise ConfigError("\n".join(problems))
    return deployment


def survey(
    path: Path | None = None, *, sound_settings: bool = False
) -> tuple[Deployment, list[str]]:
    """Load as much of the deployment as possible, and list the problems that keep it from running.

    With `sound_settings`, a problem in config.yaml itself raises ConfigError.
    """
    return _Survey().take(find_config(path), sound_settings)


def defaults(file: Path = Path("config.yaml")) -> Deployment:
    """Return the deployment that an empty config file would give, without any jobs."""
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
    def __init__(self) -> None:
        self._problems: list[str] = []
        self._warnings: list[str] = []
        self._secrets: set[str] = set()
        self._files: dict[str, Path] = {}
        self._jobs: dict[str, Job[Any]] = ByName()

    def take(self, file: Path, sound_settings: bool) -> tuple[Deployment, list[str]]:
        document = self._read(file) or Document(file, Node(1, {}))
        bound = self._bind(document, Settings)
        settings, receivers = self._settings(bound), self._receivers(document, bound)
        if sound_settings and self._problems:
            raise ConfigError("\n".join(self._problems))
        if settings.suites == settings.canaries:
            problem = "suites and canaries share a folder. Give each its own."
            self._problems.append(f"{document.place('canaries')}: {problem}")
        else:
            self._folder(settings.suites, document.place("suites"), ("replay", "eval"))
            self._folder(settings.canaries, document.place("canaries"), ("canary",))
        self._warn_of_idle_matches(document, receivers)
        secrets = tuple(sorted(self._secrets, key=lambda secret: (-len(secret), secret)))
        written = document.root.written()
        loaded = Deployment(file, settings, self._jobs, receivers, self._warnings, secrets, written)
        return loaded, self._problems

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
        return bound

    def _settings(self, bound: Bound[Settings]) -> Settings:
        """The settings, with each part that lacks a variable turned off."""
        settings = bound.spec
        assert settings  # each of its keys has a default
        for keys, message in bound.unset:
            effect = _WITHOUT_ITS_VARIABLE.get(keys[:1]) or _WITHOUT_ITS_VARIABLE.get(keys[:2])
            # Leaving out a whole list, or a source's rules, would silently lose alerts or marks.
            is_needed = keys[-1] in ("alerts", "sources") or "failed" in keys
            if effect and not is_needed:
                self._warnings.append(f"{message} Until then {effect}.")
            else:
                self._problems.append(message)
            if keys[0] == "heartbeat":
                settings = settings.model_copy(update={"heartbeat": None})
            elif keys[0] == "web":  # the text "${NAME}" must never become the password
                web = settings.web.model_copy(update=_LOCKED)
                settings = settings.model_copy(update={"web": web})
        web = settings.web
        self._secrets.update(filter(None, [web.token, web.admin_token, web.ingest_token]))
        for source in settings.traces.sources:
            self._secrets.add(source.secret_key if source.type == "langfuse" else source.api_key)
        return settings

    def _receivers(self, document: Document, bound: Bound[Any]) -> list[Receiver]:
        receivers: list[Receiver] = []
        for index, spec in enumerate(bound.spec.alerts if bound.spec else ()):
            if spec.name and any(other.spec.name == spec.name for other in receivers):
                problem = "another receiver has this name. Rename one."
                self._problems.append(f"{document.place('alerts', index, 'name')}: {problem}")
            unset = tuple(text for keys, text in bound.unset if keys[:2] == ("alerts", index))
            receivers.append(Receiver(spec, unset, document.written("alerts", index)))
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
        files = []
        try:
            files = job_files(folder)
        except FileNotFoundError:
            warning = f"there is no folder {shown(folder)}/, so it has no jobs."
            self._warnings.append(f"{place}: {warning}")
        except OSError as error:
            problem = f"{shown(folder)} cannot be listed ({error.strerror})."
            self._problems.append(f"{place}: {problem} Name a folder that can be read.")
        for file in files:
            if (other := self._files.setdefault(composed(file.stem), file)) != file:
                problem = f'{shown(other)} is also named "{file.stem}". Rename one.'
                self._problems.append(f"{shown(file)}:1: {problem}")
            if (document := self._read(file)) and (kind := self._kind_of(document, kinds)):
                self._job(document, kind)

    def _kind_of(self, document: Document, kinds: tuple[Kind, ...]) -> Kind | None:
        """Return a job's kind. If the file names no known kind, infer one from its keys."""
        written = document.written("kind") or ("canary" if "canary" in kinds else None)
        if written in kinds:
            return kinds[kinds.index(written)]
        entries, is_misplaced = document.root.value, written in tuple(SPECS)
        assert isinstance(entries, dict)
        if written is None:
            problem = 'a suite needs its kind. Add "kind: replay" or "kind: eval".'
        elif is_misplaced:
            folder = "canaries" if written == "canary" else "suites"
            problem = f'"kind: {written}" belongs in the {folder} folder. Move the file there.'
        else:
            problem = f'"kind" is not one that is known. {did_you_mean(str(written), kinds)}'
        self._problems.append(f"{document.place('kind')}: {problem}")
        if is_misplaced or entries.keys() <= {"kind"}:
            self._problems += document.problems
            return None
        alike = get_close_matches(str(written).lower(), kinds, n=1) or kinds
        likely = (kind for kind in kinds if kind in alike)
        guess = min(likely, key=lambda kind: len(bind(deepcopy(document), SPECS[kind]).problems))
        entries["kind"] = Node(1, guess)
        return guess

    def _job(self, document: Document, kind: Kind) -> None:
        bound, name = self._bind(document, SPECS[kind]), composed(document.file.stem)
        unset = tuple(message for _, message in bound.unset)
        self._warnings += (f'{message} Until then "{name}" will not run.' for message in unset)
        assert bound.spec  # no job's spec refuses a file as a whole
        self._jobs.setdefault(name, Job(name, kind, bound.spec, document, unset))
        first: dict[str, int] = {}
        for index, case in enumerate(bound.spec.cases):
            if case.name and first.setdefault(case.name, index) != index:
                self._problems.append(
                    f"{document.place('cases', index, 'name')}: the case on line "
                    f"{document.line(('cases', first[case.name]))} has this name too. Rename one."
                )
