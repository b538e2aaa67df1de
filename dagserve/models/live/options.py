"""What a user says about where a model's versions come from, and when to change them."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal

import attrs

from dagserve.errors import ModelError
from dagserve.models.live.downloads.urls import Url
from dagserve.runtime.checks import positive_int

if TYPE_CHECKING:
    from dagserve.models.storage.sealing import Key

_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")
LOCAL_INTERVAL = 2.0
REMOTE_INTERVAL = 30.0


@attrs.frozen
class ReloadEvent:
    """What `on_reload=` is told. `version` was swapped in or refused, while `previous` was serving."""

    model: str
    kind: Literal["swapped", "rolled back", "refused"]
    version: int | None
    previous: int | None
    error: ModelError | None = None


def is_url(source: str) -> bool:
    return bool(_SCHEME.match(source))


def is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def _is_version(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _mapping(values: Mapping[str, Any] | None) -> dict[str, Any]:
    return dict(values or {})


def _plain_name(_: object, __: object, name: str | None) -> None:
    if name is not None and (not isinstance(name, str) or name in ("", "..") or PurePath(name).name != name):
        raise ValueError(f"filename= is a name inside each version's folder, such as 'model.onnx', not {name!r}")


def _policy(policy: Any) -> Any:
    if isinstance(policy, list | tuple) and all(map(_is_version, policy)):
        return tuple(policy)
    if policy != "all" and not (_is_version(policy) and policy):
        raise ValueError(f"serve_versions= is how many of the latest, 'all', or a list of numbers, not {policy!r}")
    return policy


@attrs.frozen(eq=False, kw_only=True)
class LiveOptions:
    """The arguments of `ds.Model` that lead to a path for `ModelOptions`. Those that may hold secrets have no repr."""

    url: Url | None = attrs.field(default=None, repr=False)
    version: int | str | None = None
    labels: dict[str, int] = attrs.field(default=None, converter=_mapping)
    serve_versions: int | Literal["all"] | tuple[int, ...] = attrs.field(default=1, converter=_policy)
    """What a server offers beside the labelled ones: so many of the latest, all, or those listed."""
    filename: str | None = attrs.field(default=None, validator=_plain_name)
    """The model's own file or folder in each version, where that holds several."""
    watch: bool | float | None = None
    on_reload: Callable[[ReloadEvent], object] | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.is_callable())
    )
    key: "Key | None" = attrs.field(default=None, repr=False)
    storage_options: dict[str, Any] = attrs.field(default=None, converter=_mapping, repr=False)
    max_bytes: int = attrs.field(default=64 * 2**30, validator=positive_int)
    """The most that a download or an archive may put on the disk."""

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(label, str) and _is_version(number) for label, number in self.labels.items()):
            raise ValueError(f"labels= maps names to version numbers, as in {{'stable': 2}}, not {self.labels!r}")
        if not isinstance(self.version, str | None) and not _is_version(self.version):
            raise ValueError(f"version= is a number from 0 up or a label, not {self.version!r}")
        if not isinstance(self.watch, bool | None) and not (
            isinstance(self.watch, int | float) and 0 < self.watch < math.inf
        ):
            raise ValueError(f"watch= is True, or the seconds between looks, not {self.watch!r}")
        if not isinstance(self.key, str | bytes | None) and not callable(self.key):
            raise TypeError(f"key= is a key or a function that gives it, not {type(self.key).__name__}")
        if inspect.iscoroutinefunction(self.on_reload):
            raise TypeError("on_reload= is called on a thread and never awaited, so it cannot be an async function")
        if self.storage_options and self.url is None:
            raise ValueError("storage_options= applies only to a URL")

    @classmethod
    def take_from(cls, source: object, arguments: dict[str, Any]) -> "LiveOptions":
        """Remove this class's arguments from `arguments`."""
        own = {name: arguments.pop(name) for name in attrs.fields_dict(cls).keys() & arguments.keys() - {"url"}}
        return cls(url=Url.parse(source) if isinstance(source, str) and is_url(source) else None, **own)

    @property
    def interval(self) -> float | None:
        """The seconds between looks, if anything watches."""
        if self.watch is True:
            return LOCAL_INTERVAL if self.url is None else REMOTE_INTERVAL
        return self.watch or None

    @property
    def named_versions(self) -> set[int]:
        """Those that a server must offer."""
        return {*self.labels.values(), *(self.serve_versions if isinstance(self.serve_versions, tuple) else ())}

    def versions_to_serve(self, current: int, existing: Iterable[int]) -> set[int]:
        """None is higher than `current` unless it is named, since that would undo a rollback or a refusal."""
        latest = sorted({current, *(number for number in existing if number < current)}, reverse=True)
        count = 1 if isinstance(self.serve_versions, tuple) else self.serve_versions
        return self.named_versions.union(latest if count == "all" else latest[:count])

    @property
    def pinned(self) -> int | None:
        """The number asked for, or `None` for the highest."""
        if not isinstance(self.version, str):
            return self.version
        if self.version in self.labels:
            return self.labels[self.version]
        if is_number(self.version):
            return int(self.version)
        raise ModelError(f"there is no label {self.version!r}; labels= has {list(self.labels)}")
