"""Runs an ONNX model on ONNX Runtime."""

import contextlib
import copy
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.choices import Names, select_inputs, select_outputs
from dagserve.backends.onnx.file import OnnxFile, read_onnx
from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.backends.tensor_info import TensorInfo
from dagserve.errors import InputError, ModelError, import_extra

Provider = str | tuple[str, Mapping[str, Any]]
_FATAL_ONLY = 4  # Every error also arrives as an exception.


def import_onnxruntime() -> ModuleType:
    # Its wheels report usage to their maker unless this is set before the first import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx", ModelError)


class OnnxPredictor(Predictor):
    """Strings come back as `str`, ONNX's own type, or with `encode_strings` as the bytes that TensorFlow gives."""

    platform = "onnxruntime_onnx"

    def __init__(
        self,
        path: Path,
        *,
        inputs: Names | None = None,
        outputs: Names | None = None,
        providers: Sequence[Provider] | None = None,
        op_libraries: Sequence[str | os.PathLike[str]] = (),
        threads: int | None = None,
        encode_strings: bool = False,
    ) -> None:
        file = read_onnx(path)
        feeds = select_inputs(file.inputs, inputs)
        fetches = select_outputs(file.outputs, outputs)
        self.inputs = {name: _spec(name, file.inputs[tensor]) for name, tensor in feeds.items()}
        self.outputs = {name: _spec(name, file.outputs[tensor]) for name, tensor in fetches.items()}
        self.metadata = file.metadata
        self._feeds = list(feeds.values())
        self._fetches = list(fetches.values())
        self._has_objects = any(spec.dtype == object for spec in (*self.inputs.values(), *self.outputs.values()))
        self._encode_strings = encode_strings
        self._session = _open_session(path, file, providers or ["CPUExecutionProvider"], op_libraries, threads)
        # The public `run` repeats checks that a model step has made, at a quarter of the cost of a small call.
        self._run = self._session._sess.run
        self._invalid_argument = import_onnxruntime().capi.onnxruntime_pybind11_state.InvalidArgument

    def predict(self, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        try:
            if self._has_objects:
                return self._predict_objects(inputs)
            names = self._feeds
            feeds = {names[0]: inputs[0]} if len(names) == 1 else dict(zip(names, inputs, strict=True))
            return self._run(self._fetches, feeds, None)  # type: ignore[no-any-return]
        except self._invalid_argument as error:
            raise InputError(f"ONNX Runtime rejected the inputs: {error}") from error

    def replicate(self) -> Predictor:
        return copy.copy(self)  # A session serves any number of threads.

    def close(self) -> None:
        self._session = self._run = None

    def _predict_objects(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        feeds = {name: _decoded(name, array) for name, array in zip(self._feeds, inputs, strict=True)}
        results = []
        for result in self._run(self._fetches, feeds, None):
            if not isinstance(result, np.ndarray):  # A sequence or map, such as a classifier's scores by label.
                results.append(np.fromiter(result, object) if isinstance(result, list) else np.array(result))
            elif result.dtype == object and self._encode_strings:
                results.append(_rebuilt(result, [text.encode() for text in result.flat]))
            else:
                results.append(result)
        return results


def _rebuilt(array: NDArray[Any], items: list[Any]) -> NDArray[Any]:
    return np.array(items, object).reshape(array.shape)


def _decoded(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """ONNX Runtime would take `b"cat"` for the text "b'cat'"."""
    if array.dtype != object:
        return array
    try:
        return _rebuilt(array, [item.decode() if isinstance(item, bytes) else item for item in array.flat])
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} must be UTF-8 text, as all ONNX strings are: {error}") from error


def _spec(name: str, info: TensorInfo) -> TensorSpec:
    if info.dtype in ("sequence", "map"):
        return TensorSpec(object, (None,) if info.dtype == "sequence" else ())
    return info.spec(name)


def _open_session(
    path: Path,
    file: OnnxFile,
    providers: Sequence[Provider],
    op_libraries: Sequence[str | os.PathLike[str]],
    threads: int | None,
) -> Any:
    runtime = import_onnxruntime()
    wanted = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    _require_providers(wanted, runtime.get_available_providers(), "this build of ONNX Runtime has")
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the suffix says.
    # Long enough to bridge back-to-back calls. By default a session's idle threads spin for milliseconds, on the cores
    # that the pipeline's next model needs: three models in a row then each run at a third of their speed.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "25")
    with _private_copy(path, file.external_paths(path)) as private:
        try:
            for library in op_libraries:
                options.register_custom_ops_library(os.fspath(library))
            session = runtime.InferenceSession(private, options, list(providers), enable_fallback=False)
        except Exception as error:
            raise ModelError(f"ONNX Runtime refuses it: {error}") from error
    # A provider whose driver is missing is dropped with no more than a line in the log.
    _require_providers(wanted, session.get_providers(), "ONNX Runtime could start")
    return session


def _require_providers(wanted: list[str], present: list[str], having: str) -> None:
    if missing := [provider for provider in wanted if provider not in present]:
        raise ModelError(f"it cannot run on {', '.join(missing)}: {having} only {', '.join(present)}")


@contextlib.contextmanager
def _private_copy(path: Path, external: Mapping[str, Path]) -> Iterator[Path]:
    """ONNX Runtime keeps external weights mapped: writing over their file would change its answers, or crash it."""
    if not external:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dagserve-") as folder:
        try:
            for name, source in {path.name: path, **external}.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, Path(folder, name))
        except OSError as error:
            raise ModelError(f"cannot copy its weights to {folder}; TMPDIR moves that: {error}") from error
        yield Path(folder, path.name)
