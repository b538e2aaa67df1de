"""Lists and downloads remote files through fsspec, and evens out how HTTP differs from the rest."""

import email.utils
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import attrs

from dagserve.errors import ModelError, import_extra
from dagserve.models.live.downloads.urls import Url, strip_urls
from dagserve.models.storage.files import MAX_FILES, is_hidden

# What the file systems call the facts that change with a file's content.
_VALIDATORS = (
    *("ETag", "etag", "Last-Modified", "LastModified", "last_modified", "Content-MD5", "Digest"),
    *("md5Hash", "generation", "blob_id", "mtime", "created", "ino"),
)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "huggingface"}
_CONNECT_SECONDS, _SILENCE_SECONDS = 10, 30
_MAX_DEPTH = 16
_FRESH_SECONDS = 3


@attrs.frozen
class RemoteFile:
    location: str
    size: int | None
    validators: tuple[str, ...]
    is_sure: bool
    """Whether any change to the content will show in `validators`."""


class FileSystem:
    """What lies at one URL. Errors are the libraries' own, and may quote credentials."""

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self._url = url
        fsspec = import_extra("fsspec", _EXTRAS.get(url.scheme, "remote"), ModelError)
        location = f"{url.scheme}://{url.user}{'@' * bool(url.user)}{url.place}"
        if url.is_http:
            location, options = url.shown, _http_options(url, options)
        elif url.scheme in ("s3", "s3a"):
            location, options = url.shown, _s3_options(url, options)
        try:
            self._system, self.root = fsspec.url_to_fs(location, **{"skip_instance_cache": True, **options})
        except ImportError as error:
            extra = f", which comes with the extra dagserve[{_EXTRAS[url.scheme]}]" if url.scheme in _EXTRAS else ""
            raise ModelError(f"{url.scheme}:// needs another package{extra}: {error}") from None
        except (TypeError, ValueError) as error:
            raise ModelError(f"fsspec refuses it: {error}") from None
        self._callback = fsspec.callbacks.Callback

    def forget(self) -> None:
        """Drop the listings that the file system has kept."""
        self._system.invalidate_cache()

    def is_folder(self, location: str) -> bool:
        info = self._info(location)
        return info.get("mimetype") == "text/html" if self._url.is_http else bool(info["type"] == "directory")

    def child(self, location: str, name: str) -> str:
        return f"{location.rstrip('/')}/{quote(name) if self._url.is_http else name}"

    def children(self, location: str) -> dict[str, dict[str, Any]]:
        """What the file system says of each thing in a folder, by name."""
        prefix = location.rstrip("/") + "/"
        found = {}
        for info in self._system.ls(prefix if self._url.is_http else location, detail=True):
            if not info["name"].startswith(prefix):
                continue
            name = info["name"].removeprefix(prefix).removeprefix("./").removesuffix("/")
            if self._url.is_http:  # An index page also links to its sort orders, its anchors and other sites.
                name = "" if any(mark in name for mark in "?#:") else unquote(name)
            if name and "/" not in name and not is_hidden(name):
                found[name] = info
        return found

    def file(self, location: str, info: Mapping[str, Any] | None = None) -> RemoteFile:
        if info is None or self._url.is_http:
            info = self._info(location)
        validators = tuple(str(info[name]) for name in _VALIDATORS if info.get(name) is not None)
        return RemoteFile(location, info.get("size"), validators, bool(validators) and not _is_fresh(info))

    def files_below(self, location: str) -> dict[str, RemoteFile]:
        files: dict[str, RemoteFile] = {}
        folders = [("", location)]
        for prefix, folder in folders:
            for name, info in sorted(self.children(folder).items()):
                if prefix.count("/") > _MAX_DEPTH or len(files) + len(folders) > MAX_FILES:
                    raise ModelError(f"it holds over {MAX_FILES} files, or folders over {_MAX_DEPTH} deep")
                if info["type"] == "directory":
                    folders.append((f"{prefix}{name}/", self.child(folder, name)))
                else:
                    files[prefix + name] = self.file(self.child(folder, name), info)
        return files

    def download(self, file: RemoteFile, target: Path, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is told the bytes so far, and may raise to stop."""
        target.parent.mkdir(parents=True, exist_ok=True)
        callback = self._callback(hooks={"progress": lambda size, value, **_: on_progress(value)})
        self._system.get_file(file.location, str(target), callback=callback)

    def _info(self, location: str) -> Mapping[str, Any]:
        try:
            return self._system.info(location)  # type: ignore[no-any-return]
        except FileNotFoundError as error:
            # Over HTTP this stands for any failure at all, with the real one as its cause.
            raise (self._url.is_http and error.__cause__) or error from None


def _is_fresh(info: Mapping[str, Any]) -> bool:
    """HTTP dates count seconds, and servers make their ETags of them. Another write may yet get the same date."""
    date = email.utils.parsedate_tz(info.get("Last-Modified", ""))
    return date is not None and abs(time.time() - email.utils.mktime_tz(date)) < _FRESH_SECONDS


def _http_options(url: Url, options: Mapping[str, Any]) -> dict[str, Any]:
    """Credentials move out of the URL, which fsspec logs, and so reach every file of a folder."""
    aiohttp = import_extra("aiohttp", "remote", ModelError)
    # By default a whole download gets five minutes, and a silent server just as long.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
    headers = {"Accept-Encoding": "identity"} | ({"Authorization": url.basic_authorization} if url.user else {})
    if url.query:
        logging.getLogger("fsspec.http").addFilter(_hide_queries)
    return {
        "simple_links": False,
        "params": parse_qsl(url.query, keep_blank_values=True),
        **options,
        "headers": headers | dict(options.get("headers", {})),
        "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})},
    }


def _hide_queries(record: logging.LogRecord) -> bool:
    """fsspec logs the errors of aiohttp, which quote the whole URL."""
    error = f" {record.exc_info[1]}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = strip_urls(record.getMessage() + error), (), None
    return True


def _s3_options(url: Url, options: Mapping[str, Any]) -> dict[str, Any]:
    key, _, secret = url.user.partition(":")
    # The client's own retries would keep a start from the cache waiting for minutes.
    config = {"connect_timeout": _CONNECT_SECONDS, "read_timeout": _SILENCE_SECONDS, "retries": {"max_attempts": 1}}
    return {
        **({"key": unquote(key), "secret": unquote(secret)} if url.user else {}),
        **options,
        "config_kwargs": config | dict(options.get("config_kwargs", {})),
    }
