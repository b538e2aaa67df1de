"""The settings of `dagserve serve`. Each is both a flag and a key of its TOML file."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from dagserve.cli.credentials import TOKEN_VARIABLE
from dagserve.cli.kinds import (
    COUNT,
    DURATION,
    INTERVAL,
    LABELS,
    NAMES,
    PATH,
    PATHS,
    POLICY,
    PORT,
    SECONDS,
    SWITCH,
    TEXT,
    TEXTS,
    VERSION,
    WHOLE,
    Kind,
    one_of,
)
from dagserve.models.live.options import LOCAL_INTERVAL, REMOTE_INTERVAL
from dagserve.models.options import PRECISIONS
from dagserve.serving.api import serve
from dagserve.serving.limits import Limits
from dagserve.serving.server import GRACE
from dagserve.steps.step import DEFAULT_MAX_PENDING

Settings: TypeAlias = dict[str, Any]
"""By their names in Python, with underscores."""

LOG_LEVEL = "info"
_HOST, _PORT = (inspect.signature(serve).parameters[name].default for name in ("host", "port"))
_LIMITS = Limits()
_MIB = 2**20
_LEAST_LIKENESS = 0.75  # Any less, and another server's http-port would be taken for grpc-port.

SERVER: Mapping[str, tuple[Kind, str]] = {
    "host": (TEXT, f"the address to listen on ({_HOST}); 0.0.0.0 is every interface"),
    "port": (PORT, f"for HTTP ({_PORT}); 0 picks a free one"),
    "grpc_port": (PORT, "for gRPC, which is off without it"),
    "name": (TEXT, "what clients call a lone target"),
    "token_file": (PATH, "holds the bearer token that requests need"),
    "token_env": (TEXT, f"the variable that holds it ({TOKEN_VARIABLE}, if that is set)"),
    "tls_cert": (PATH, "a PEM certificate, to serve over TLS"),
    "tls_key": (PATH, "its key, unless the same file holds that"),
    "max_request_bytes": (COUNT, f"the largest request ({_LIMITS.max_request_bytes // _MIB} MiB)"),
    "max_json_bytes": (COUNT, f"the most JSON in a request ({_LIMITS.max_json_bytes // _MIB} MiB)"),
    "max_buffered_bytes": (COUNT, f"the most that all requests may hold ({_LIMITS.max_buffered_bytes // _MIB} MiB)"),
    "max_connections": (COUNT, f"the most HTTP connections, and gRPC calls ({_LIMITS.max_connections})"),
    "idle_timeout": (DURATION, f"how long a connection may be silent ({_LIMITS.idle_timeout:g})"),
    "grace": (SECONDS, f"how long admitted requests get to finish at the end ({GRACE:g})"),
    "log_level": (one_of("debug", "info", "warning", "error"), f"what to log ({LOG_LEVEL})"),
}
TARGET: Mapping[str, tuple[Kind, str]] = {
    "batch": (WHOLE, "fuse calls into batches of up to this many rows; 0 is never"),
    "batch_wait": (SECONDS, "how long a partial batch waits (0)"),
    "replicas": (COUNT, "how many calls or batches run at once"),
    "threads": (COUNT, "for one call of a model, or for a pipeline's nodes"),
    "device": (TEXTS, "cpu, cuda:0, or several GPUs"),
    "max_pending": (COUNT, f"the most calls, queued and running ({DEFAULT_MAX_PENDING})"),
    "timeout": (DURATION, "the longest that a call may take"),
    "retries": (WHOLE, "extra attempts after an error"),
    "cache": (WHOLE, "how many results to keep"),
    "backend": (one_of("tensorflow", "onnxruntime", "litert", "tensorrt"), "the engine, converting if need be"),
    "precision": (one_of(*PRECISIONS), "what to convert to; int8 needs --warmup"),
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
    "key_file": (PATH, "holds the key of a sealed model, from ds.generate_key()"),
    "key_env": (TEXT, "the environment variable that holds it"),
    "version": (VERSION, "the current version (the highest)"),
    "labels": (LABELS, "versions to serve by name as well"),
    "serve_versions": (POLICY, "how many of the latest to serve (1), all, or a list such as 1,3"),
    "filename": (TEXT, "the model's file in each version, where there are several"),
    "watch": (INTERVAL, f"between looks for new versions ({LOCAL_INTERVAL:g}; a URL {REMOTE_INTERVAL:g}); 0 is never"),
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


def advice_on(unknown: str, known: Iterable[str], prefix: str = "") -> str | None:
    """What to write in place of a setting that there is not, if that can be told."""
    if unknown in ("token", "key"):
        return f"say where the {unknown} is with {prefix}{unknown}-file or {prefix}{unknown}-env"
    close = difflib.get_close_matches(spelled(unknown).lower(), list(map(spelled, known)), 1, _LEAST_LIKENESS)
    return f"did you mean {prefix}{close[0]}?" if close else None
