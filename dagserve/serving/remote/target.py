"""What a `Remote` calls: the servers' addresses, the model's name, and how to talk to them."""

import os
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import attrs

from dagserve.errors import Error
from dagserve.runtime.checks import check_number, check_token, positive_int

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 80, "grpcs": 443}


@attrs.frozen
class Address:
    scheme: str
    host: str
    port: int
    prefix: str
    """The path under which the server is mounted, percent-encoded, with no slash at its end."""

    @classmethod
    def of(cls, url: "str | Address") -> "Address":
        if isinstance(url, Address):
            return url
        if not isinstance(url, str):
            raise TypeError(f"a URL is a string, not {url!r}")
        if "@" in url or "?" in url or "#" in url:  # Not quoted, as it may hold a secret.
            raise ValueError("a server's URL has no user, password, query or fragment; give a token as token=")
        try:
            parts = urlsplit(url.strip())
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError as cause:
            raise ValueError(f"{url!r} is not a URL: {cause}") from None
        if parts.scheme not in _DEFAULT_PORTS or host.split() != [host] or not host.isprintable() or port == 0:
            raise ValueError(f"{url!r} must be like http://host:port, or begin with https://, grpc:// or grpcs://")
        prefix = quote(parts.path.rstrip("/"), safe="/%:,;=+")
        if prefix and parts.scheme.startswith("grpc"):
            raise ValueError(f"{url!r} has a path, and gRPC takes none")
        if prefix.endswith("/v2") or "/v2/models/" in prefix:
            raise ValueError(f"{url!r} must end before /v2; the model's name is the second argument")
        return cls(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], prefix)

    @property
    def is_grpc(self) -> bool:
        return self.scheme.startswith("grpc")

    @property
    def is_secure(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"


def _as_addresses(urls: str | Iterable[str | Address]) -> tuple[Address, ...]:
    if isinstance(urls, bytes) or not isinstance(urls, Iterable):
        raise TypeError(f"urls is one URL or a list of them, not {urls!r}")
    addresses = tuple(dict.fromkeys(map(Address.of, [urls] if isinstance(urls, str) else urls)))
    if not addresses:
        raise ValueError("urls is empty")
    return addresses


def _as_path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _seconds(_: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
    check_number(field.name, value)
    if value <= 0:
        raise ValueError(f"{field.name} must be over 0 seconds, not {value}")


@attrs.frozen
class Target:
    urls: tuple[Address, ...] = attrs.field(converter=_as_addresses)
    model: str
    version: int | str | None
    token: str | None = attrs.field(repr=False)
    tls_ca: Path | None = attrs.field(converter=_as_path)
    timeout: float = attrs.field(validator=_seconds)
    connect_timeout: float = attrs.field(validator=_seconds)
    max_reply_bytes: int = attrs.field(validator=positive_int)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model or not self.model.isprintable():
            raise TypeError(f"name is the name under which the step is served, not {self.model!r}")
        if isinstance(self.version, bool) or not isinstance(self.version, int | str | None) or self.version == "":
            raise TypeError(f"version is a whole number, or text that the server knows, not {self.version!r}")
        check_token(self.token)
        if self.tls_ca is not None and not any(address.is_secure for address in self.urls):
            raise ValueError("tls_ca= is for https:// and grpcs:// URLs, and there is none")

    def reply_too_large(self) -> Error:
        return Error(f"the reply is over max_reply_bytes, which is {self.max_reply_bytes}")

    def tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.tls_ca)
        except OSError as cause:
            raise Error(f"cannot use {self.tls_ca} as PEM certificates: {cause}") from None
