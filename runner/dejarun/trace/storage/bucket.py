"""The few things that dejarun asks of an object store, through fsspec."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar

from dejarun.common.text import shorten
from dejarun.errors import BucketError
from dejarun.redaction.redactor import Redactor
from dejarun.trace.reader import MAX_FILE_BYTES

T = TypeVar("T")
R = TypeVar("R")
PAGE = 1000  # the most objects that S3 lists or deletes at once
_AT_ONCE = 8


class NoDriver(BucketError):
    """The URL's scheme has no driver here, so trying again will not help."""


class Bucket:
    """The objects under one URL, with keys relative to it."""

    def __init__(self, url: str) -> None:
        self.url = url
        with self._errors():
            self._fs, self._root = _connect(url, os.getpid())
        finder = getattr(self._fs, "_find", self._fs.find)
        self._filters_by_prefix = "prefix" in inspect.signature(finder).parameters

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        with self._errors():
            if not self._fs.async_impl:  # a store with real folders, such as SFTP
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(path, data)

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            # With a range, s3fs does not ask for the size first.
            return bytes(self._fs.cat_file(self._path(key), start=0, end=MAX_FILE_BYTES))
        return None

    def names(self, folder: str, prefix: str) -> list[str]:
        """The names of all the objects in a folder that start with the prefix."""
        path = self._path(folder)
        with self._errors():
            if self._filters_by_prefix:
                found = self._fs.find(path, prefix=prefix)
            else:
                found = self._children(path)
        names = (each.removeprefix(f"{path}/") for each in found)
        return [name for name in names if name.startswith(prefix) and "/" not in name]

    def folders(self, folder: str) -> list[str]:
        with self._errors():
            found = self._children(self._path(folder))
        if not found:
            self.names(folder, "-")  # raises if it is the bucket that is missing
        return [each.rstrip("/").rpartition("/")[2] for each in found]

    def remove(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), PAGE):
            paths = [self._path(key) for key in keys[start : start + PAGE]]
            with self._errors():
                for batch in [paths] if self._fs.async_impl else [[path] for path in paths]:
                    with suppress(FileNotFoundError):
                        self._fs.rm(batch)
            # S3 answers a bulk delete with success even where it refuses every key.
            folder, _, name = (key := keys[start]).rpartition("/")
            if name in self.names(folder, name):
                raise BucketError(f"{self.url}: {key} was not removed. Allow deleting objects.")

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `work` to each item, several at a time where the driver can take that."""
        if len(items) < 2 or not self._fs.async_impl:
            return [work(item) for item in items]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(work, items))

    def _children(self, path: str) -> list[str]:
        try:
            return list(self._fs.ls(path, detail=False))
        except FileNotFoundError:
            return []

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BucketError:
            raise
        except Exception as error:  # each driver has its own
            reason = Redactor().text(" ".join(str(error).split()) or type(error).__name__)
            raise BucketError(
                f"{self.url}: {shorten(reason, 200).rstrip('.')}. "
                "Check the bucket, the endpoint and the credentials."
            ) from None


@lru_cache(maxsize=16)
def _connect(url: str, pid: int) -> tuple[Any, str]:
    """Connect to a URL's store.

    `pid` is part of the cache's key, since a connection does not survive a fork.
    """
    scheme = url.partition("://")[0]
    is_s3 = scheme in ("s3", "s3a")
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = "Install dejarun's cluster extra, or dejarun-recorder's s3 extra."
        if not is_s3 and error.name != "fsspec":
            remedy = f"{str(error).rstrip('.')}."
        raise NoDriver(f"{url}: the driver for {scheme}:// is missing. {remedy}") from None
    except ValueError:
        raise NoDriver(f"{url}: fsspec knows no {scheme}://. Give a URL such as s3://…") from None
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if is_s3 and "config_kwargs" not in fsspec.config.conf.get(scheme, {}):
        # s3fs and botocore each try five times, which takes minutes to report an outage.
        options["config_kwargs"] = {"retries": {"mode": "standard", "total_max_attempts": 2}}
    filesystem, root = fsspec.url_to_fs(url, **options)
    if is_s3:
        filesystem.retries = 2
    return filesystem, root.rstrip("/")
