"""Keep the configuration current. A bad one is reported, and the last good one stays."""

from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from dejarun import config
from dejarun.config import Deployment
from dejarun.config.loading import job_files
from dejarun.errors import ConfigError

_FIXED_AT_START = ("state", "database", "broker", "web.listen")

_Stamps = dict[Path, tuple[int, int, int]]


class Configuration:
    """The deployment in use, and whether its files have been edited."""

    def __init__(self, path: Path | None) -> None:
        self.current = config.load(path)
        # Nothing counts as seen yet, so an edit made during the first load is not missed.
        self._loaded: _Stamps = {}
        self._seen = self._stamps()

    def edited(self) -> bool:
        """Only once the files are the same on two looks: an editor may be halfway through."""
        before, self._seen = self._seen, self._stamps()
        return self._seen == before != self._loaded

    def read(self) -> Deployment:
        """Raises ConfigError."""
        self._loaded = self._stamps()
        deployment = config.load(self.current.file)
        for key in _FIXED_AT_START:
            if attrgetter(key)(deployment.settings) != attrgetter(key)(self.current.settings):
                raise ConfigError(
                    f'{deployment.file.name}: "{key}" cannot change while the daemon runs. '
                    "Restart it, or put the old value back."
                )
        return deployment

    def _stamps(self) -> _Stamps:
        files, stamps = [self.current.file], {}
        for folder in (self.current.settings.suites, self.current.settings.canaries):
            with suppress(OSError):
                files += job_files(folder)
        for file in files:
            with suppress(OSError):
                stat = file.stat()
                stamps[file] = stat.st_ino, stat.st_ctime_ns, stat.st_size
        return stamps
