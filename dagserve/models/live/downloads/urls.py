"""Tells the parts of a URL and its options that name a model from those that are credentials."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import attrs

_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|cookie|sig|connection_string", re.I)
_SIGNING_NAME = re.compile(r"x-amz-|x-goog-|expires$|policy$", re.I)
_URL_EXTRAS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL", "HF_ENDPOINT")
_SHORTEST_SECRET = 4


@attrs.frozen(repr=False)
class Url:
    scheme: str
    user: str
    """With its password."""
    place: str
    """The host and the path."""
    query: str

    @classmethod
    def parse(cls, url: str) -> "Url":
        scheme, _, rest = url.partition("://")
        scheme, query = scheme.lower(), ""
        # A password may hold a "/" or "?" that nobody escaped. After a port, an "@" belongs to the path.
        user = re.match(r"[^/?#]*@|[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@", rest)
        place = rest[user.end() :] if user else rest
        if scheme in ("http", "https"):
            place, _, query = place.partition("#")[0].partition("?")
        return cls(scheme, user[0][:-1] if user else "", place, query)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def shown(self) -> str:
        return f"{self.scheme}://{self.place.partition('?')[0]}"

    @property
    def name(self) -> str:
        """The last part of the path."""
        name = self.shown.rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def basic_authorization(self) -> str:
        user, _, password = self.user.partition(":")
        return "Basic " + base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()

    def identity(self, options: Mapping[str, Any]) -> str:
        """Differs between models, and stays the same when credentials are renewed."""
        query = [
            pair
            for pair in parse_qsl(self.query, keep_blank_values=True)
            if not (_SIGNING_NAME.match(pair[0]) or re.search("token|sig|accesskey", pair[0], re.I))
        ]
        settings = sorted(f"{name}={value}" for name, value in _leaves(options) if not _SECRET_NAME.search(name))
        endpoints = [] if self.is_http else [os.environ.get(name) for name in _ENDPOINT_VARIABLES]
        facts = [self.scheme, self.place.rstrip("/"), query, settings, endpoints]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def redact(self, text: str, options: Mapping[str, Any]) -> str:
        """Libraries quote URLs, headers and keys in their errors."""
        secrets = [self.query, *self.user.split(":", 1), *(value for _, value in parse_qsl(self.query))]
        secrets += [self.basic_authorization.removeprefix("Basic ")] * bool(self.user)
        secrets += [str(value) for name, value in _leaves(options) if _SECRET_NAME.search(name) or "headers" in name]
        secrets += [value for name, value in os.environ.items() if re.match(r"(AWS|HF)_.*(KEY|TOKEN)", name)]
        forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
        text = strip_urls(text)
        for secret in sorted(forms, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def strip_urls(text: str) -> str:
    """Take the user and the query out of each URL."""
    return _URL_EXTRAS.sub("", text)


def _leaves(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str | float]]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, str | int | float):
            yield f"{prefix}{name}", value
