"""The TOML file of `dagserve serve`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.formats import decode_text
from dagserve.cli.kinds import TEXT, TEXTS, Kind
from dagserve.cli.settings import SERVER, TARGET, Settings, advice_on, rivals_among, spelled
from dagserve.errors import Error

_TABLES = Kind(
    "",
    "a table for each model, as in [models.digits]",
    lambda value: isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()),
)
_PER_MODEL = {"target": TEXT} | {name: kind for name, (kind, _) in TARGET.items()}
_AT_THE_TOP = {"targets": TEXTS, "models": _TABLES} | {name: kind for name, (kind, _) in {**SERVER, **TARGET}.items()}


@attrs.frozen
class Config:
    folder: Path = Path()
    """What its targets are relative to. Its other paths have been made whole."""
    targets: list[str] = attrs.Factory(list)
    settings: Settings = attrs.Factory(dict)
    models: dict[str, Settings] = attrs.Factory(dict)


def read_config(path: Path) -> Config:
    try:
        document = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as cause:
        raise Error(f"cannot read {path}: {cause.strerror}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        raise Error(f"{path} is not TOML: {cause}") from None
    folder = path.absolute().parent
    settings = _checked(document, _AT_THE_TOP, folder, str(path))
    targets = settings.pop("targets", [])
    models = {
        name: _checked(table, _PER_MODEL, folder, f"{path}, [models.{name}]")
        for name, table in settings.pop("models", {}).items()
    }
    return Config(folder, [targets] if isinstance(targets, str) else targets, settings, models)


def _checked(table: Mapping[str, Any], kinds: Mapping[str, Kind], folder: Path, where: str) -> Settings:
    settings: Settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in kinds:
            raise Error(f"{where}: {_why_unknown(key, name, kinds)}")
        if name in settings:
            raise Error(f"{where}: {spelled(name)} is given twice")
        kind = kinds[name]
        if not kind.accepts(value):
            raise Error(f"{where}: {key} must be {kind.expected}, not {value!r:.200}")
        if kind.is_path:
            value = [_within(folder, each) for each in value] if isinstance(value, list) else _within(folder, value)
        settings[name] = value
    if rivals := rivals_among(settings):
        raise Error(f"{where}: {rivals} say the same thing; give only one")
    return settings


def _within(folder: Path, path: str) -> Path:
    return folder / os.path.expanduser(path)


def _why_unknown(key: str, name: str, kinds: Mapping[str, Kind]) -> str:
    if name in _AT_THE_TOP:
        return f"{key} belongs at the top of the file, above the first [models.NAME]"
    advice = advice_on(name, kinds) or f"the keys are {', '.join(map(spelled, kinds))}"
    return f"there is no setting {key!r}; {advice}"
