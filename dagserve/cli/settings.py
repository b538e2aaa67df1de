"""The settings of `dagserve serve`. Each is both a flag and a key of its TOML file."""

import argparse
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from dagserve.cli.reading import TOKEN_VARIABLE, read_names
from dagserve.models.options import PRECISIONS

Settings: TypeAlias = dict[str, Any]
"""By their names in Python, with underscores."""


@attrs.frozen
class Kind:
    """The values of a setting, as TOML holds them. `parse` makes one from a flag's text."""

    metavar: str
    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] = str
    is_path: bool = False

    def from_flag(self, text: str) -> Any:
        with contextlib.suppress(ValueError):
            if self.accepts(value := self.parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {self.expected}")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _is_texts(value: Any) -> bool:
    return _is_text(value) or (isinstance(value, list) and all(map(_is_text, value)))


def _is_whole(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_count(value: Any) -> bool:
    return _is_whole(value) and 0 < value < 2**63


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_table_of(test: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, dict) and all(key and test(item) for key, item in value.items())


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _labels(text: str) -> dict[str, int]:
    return {label: int(number) for label, _, number in (item.rpartition("=") for item in _items(text))}


def _policy(text: str) -> Any:
    return text if text == "all" else list(map(int, _items(text))) if "," in text else int(text)


def _one_of(*choices: str) -> Kind:
    return Kind("|".join(choices), f"one of {', '.join(choices)}", lambda value: value in choices)


TEXT = Kind("NAME", "text", _is_text)
TEXTS = Kind("NAME,...", "text or a list of texts", _is_texts, _items)
PATH = Kind("FILE", "a path", _is_text, is_path=True)
PATHS = Kind("FILE", "a path or a list of paths", _is_texts, lambda text: [text], is_path=True)
SWITCH = Kind("", "true or false", lambda value: type(value) is bool)
PORT = Kind("PORT", "a number from 0 to 65535", lambda value: _is_whole(value) and value < 2**16, int)
WHOLE = Kind("N", "a whole number from 0 up", lambda value: _is_whole(value) and value < 2**63, int)
COUNT = Kind("N", "a whole number from 1 up", _is_count, int)
SECONDS = Kind("SECONDS", "a number of seconds from 0 up", _is_seconds, float)
DURATION = Kind("SECONDS", "a number of seconds above 0", lambda value: _is_seconds(value) and value > 0, float)
INTERVAL = Kind("SECONDS", "seconds, true or false", lambda value: type(value) is bool or _is_seconds(value), float)
VERSION = Kind("N|LABEL", "a number or a label", lambda value: _is_whole(value) or _is_text(value))
NAMES = Kind(
    "[ALIAS=]NAME,...",
    "a list of names, or a table of them by alias",
    lambda value: _is_texts(value) or _is_table_of(_is_text, value),
    read_names,
)
LABELS = Kind("LABEL=N,...", "versions by label, as in stable=2", lambda value: _is_table_of(_is_whole, value), _labels)
POLICY = Kind(
    "N|all|N,...",
    'a count, "all" or a list of versions',
    lambda value: value == "all" or _is_count(value) or (isinstance(value, list) and all(map(_is_whole, value))),
    _policy,
)

SERVER: Mapping[str, tuple[Kind, str]] = {
    "host": (TEXT, "the address to listen on (127.0.0.1); 0.0.0.0 is every interface"),
    "port": (PORT, "for HTTP (8000); 0 picks a free one"),
    "grpc_port": (PORT, "for gRPC, which is off without it"),
    "name": (TEXT, "what clients call a lone target"),
    "token_file": (PATH, "holds the bearer token that requests need"),
    "token_env": (TEXT, f"the variable that holds it ({TOKEN_VARIABLE}, if that is set)"),
    "tls_cert": (PATH, "a PEM certificate, to serve over TLS"),
    "tls_key": (PATH, "its key, unless the same file holds that"),
    "max_request_bytes": (COUNT, "the largest request (256 MiB)"),
    "max_json_bytes": (COUNT, "the most JSON in a request (64 MiB)"),
    "max_buffered_bytes": (COUNT, "the most that all requests may hold (1 GiB)"),
    "max_connections": (COUNT, "the most open HTTP connections (4096)"),
    "idle_timeout": (DURATION, "how long a connection may be silent (75)"),
    "grace": (SECONDS, "how long admitted requests get to finish at the end (30)"),
    "log_level": (_one_of("debug", "info", "warning", "error"), "what to log (info)"),
}
TARGET: Mapping[str, tuple[Kind, str]] = {
    "batch": (WHOLE, "fuse calls into batches of up to this many rows; 0 is never"),
    "batch_wait": (SECONDS, "how long a partial batch waits (0)"),
    "replicas": (COUNT, "how many calls or batches run at once"),
    "threads": (COUNT, "for one call of a model, or for a pipeline's nodes"),
    "device": (TEXTS, "cpu, cuda:0, or several GPUs"),
    "max_pending": (COUNT, "the most calls, queued and running (4096)"),
    "timeout": (DURATION, "the longest that a call may take"),
    "retries": (WHOLE, "extra attempts after an error"),
    "cache": (WHOLE, "how many results to keep"),
    "backend": (_one_of("tensorflow", "onnxruntime", "litert", "tensorrt"), "the engine, converting if need be"),
    "precision": (_one_of(*PRECISIONS), "what to convert to; int8 needs --warmup"),
    "max_rows": (COUNT, "the largest batch that TensorRT builds for"),
    "signature": (TEXT, "the one that answers requests which name none"),
    "tags": (TEXTS, "the graph of a SavedModel, such as serve,gpu"),
    "inputs": (NAMES, "the tensors to feed"),
    "outputs": (NAMES, "the tensors to give"),
    "checkpoint": (PATH, "the weights for a graph that is not frozen"),
    "architecture": (PATH, "the network for a Keras file of weights only"),
    "op_library": (PATHS, "custom operations"),
    "trusted": (SWITCH, "let the file run its own Python code and write files"),
    "warmup": (PATHS, "inputs to run before serving: an .npz by input name, or an .npy"),
    "key_file": (PATH, "holds the key of a sealed model"),
    "key_env": (TEXT, "the variable that holds it"),
    "version": (VERSION, "the current version (the highest)"),
    "labels": (LABELS, "versions to serve by name as well"),
    "serve_versions": (POLICY, "how many of the latest to serve (1), all, or a list such as 1,3"),
    "filename": (TEXT, "the model's file in each version, where there are several"),
    "watch": (INTERVAL, "between looks for a new version (2, or 30 for a URL); 0 is never"),
}
_RIVALS = [{"token_file", "token_env"}, {"key_file", "key_env"}]


def spelled(name: str) -> str:
    return name.replace("_", "-")


def rivals_among(settings: Settings) -> str | None:
    return next((" and ".join(map(spelled, sorted(pair))) for pair in _RIVALS if pair <= settings.keys()), None)


def merged(*layers: Settings) -> Settings:
    """Later layers win, also where they say the same thing in another way."""
    result: Settings = {}
    for layer in layers:
        beaten = {name for pair in _RIVALS if not pair.isdisjoint(layer) for name in pair}
        result = {name: value for name, value in result.items() if name not in beaten} | layer
    return result


def add_flags(command: argparse.ArgumentParser) -> None:
    for title, table in {"the server": SERVER, "each target that it applies to": TARGET}.items():
        group = command.add_argument_group(title)
        for name, (kind, summary) in table.items():
            if kind is SWITCH:
                group.add_argument(f"--{spelled(name)}", action=argparse.BooleanOptionalAction, help=summary)
            else:
                flag = f"--{spelled(name)}"
                group.add_argument(flag, type=kind.from_flag, action=_Gather, metavar=kind.metavar, help=summary)


class _Gather(argparse.Action):
    """A flag that comes again adds to its list or table, or else replaces its value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if isinstance(earlier, list) and isinstance(values, list):
            values = earlier + values
        elif isinstance(earlier, dict):
            values = earlier | values
        setattr(namespace, self.dest, values)
