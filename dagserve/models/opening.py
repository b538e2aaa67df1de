"""Opens a model on the engine that its format belongs to. Keras models get there by way of a SavedModel.

Each format's modules are imported when a model needs them, to keep the time to a first answer short.
"""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.cpu import cores
from dagserve.backends.formats import Format, ModelFile, checkpoint_prefix, recognise
from dagserve.backends.predictor import Predictor
from dagserve.backends.tensorflow import runtime
from dagserve.backends.tensorflow.predictor import GraphOptions, TensorFlowPredictor
from dagserve.backends.tensorflow.signatures import load_all_signatures
from dagserve.errors import ModelError, import_extra
from dagserve.models.options import ModelOptions
from dagserve.models.storage.locations import temporary_folder

KERAS = frozenset({Format.KERAS_H5, Format.KERAS_ZIP})
GRAPHS = frozenset({Format.SAVED_MODEL, Format.CHECKPOINT, Format.GRAPH_DEF})

# Keras holds up to five copies of the weights as it loads, and much of that memory stays with the process. From this
# size up, a child process for it is worth the seconds that it takes to start.
_LARGE_KERAS_BYTES = 32 * 2**20

_tracing = threading.RLock()  # Keras keeps global state as it builds, and is not written for two threads at once.

# Ignoring one of these elsewhere would run something other than what the user asked for.
_ONLY_FOR = {
    "signature": GRAPHS | KERAS | {Format.TFLITE},
    "tags": GRAPHS,
    "checkpoint": GRAPHS,
    "architecture": KERAS,
    "dequantize": {Format.TFLITE},
}


def find_file(options: ModelOptions) -> ModelFile | None:
    """The file that `options.source` stands for, or `None` for a live model."""
    if not isinstance(options.source, Path):
        file = None
    elif options.architecture is not None and Path(f"{checkpoint_prefix(options.source)}.index").exists():
        file = ModelFile(Format.KERAS_H5, Path(f"{checkpoint_prefix(options.source)}.index"))
    else:
        file = recognise(options.source)
    for name, formats in _ONLY_FOR.items():
        applies = file.format in formats if file else name == "signature"
        if getattr(options, name) not in (None, False, DEFAULT_SIGNATURE) and not applies:
            raise ModelError(f"{name}= does not apply to this {file.format.value if file else 'live model'}")
    return file


def is_checkpoint_of_keras(file: ModelFile) -> bool:
    return file.format in KERAS and file.path.suffix == ".index"


def depends_on_host(file: ModelFile | None, options: ModelOptions) -> bool:
    """Whether the model is partly code in this process, which no other process has and no hash of files covers."""
    if file is None:
        return True
    if file.format not in KERAS:
        return False
    if options.custom_objects or callable(options.architecture):
        return True
    from dagserve.backends.keras.file import read_architecture, read_keras
    from dagserve.backends.keras.loading import uses_host_code

    config = read_architecture(options.architecture) if options.architecture else read_keras(file.path).config
    return config is not None and uses_host_code(config)


@contextlib.contextmanager
def runnable(file: ModelFile | None, options: ModelOptions) -> Iterator[ModelFile]:
    """Give a file that an engine opens by itself. For a Keras or live model, that lasts only as long as the block."""
    if file is not None and file.format not in KERAS:
        yield file
        return
    if file is not None:
        import_extra("h5py", "keras", ModelError)  # First, to name the extra that brings TensorFlow too.
    with temporary_folder() as folder:
        if file is not None and file.path.stat().st_size >= _LARGE_KERAS_BYTES and not depends_on_host(file, options):
            from dagserve.backends.converters.isolation import isolated

            isolated(_trace, file, options, folder)
        else:
            runtime.start(options.op_libraries)  # In a process that has lost TensorFlow's threads, Keras would hang.
            with _tracing:
                _trace(file, options, folder)
            _free_what_keras_held()
        yield recognise(folder)


def _free_what_keras_held() -> None:
    """Before the session reads its own weights. A Keras model is a cycle, and glibc keeps freed memory."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _trace(file: ModelFile | None, options: ModelOptions, folder: Path) -> None:
    from dagserve.backends.keras.tracing import export

    export(
        options.source if file is None else _load_keras(file, options),
        str(folder),
        signature=options.signature,
        samples=[sample if isinstance(sample, Mapping) else {"input": sample} for sample in options.examples],
        shapes=options.shapes,
    )


def _load_keras(file: ModelFile, options: ModelOptions) -> Any:
    from dagserve.backends.keras.loading import load_checkpoint, load_keras

    settings: dict[str, Any] = {name: getattr(options, name) for name in ("architecture", "custom_objects", "trusted")}
    if is_checkpoint_of_keras(file):
        return load_checkpoint(file.path.with_suffix(""), **settings)
    return load_keras(file.path, **settings)


def graph_options(options: ModelOptions) -> GraphOptions:
    return GraphOptions(**{name: getattr(options, name) for name in attrs.fields_dict(GraphOptions)})


def open_file(
    file: ModelFile,
    options: ModelOptions,
    *,
    replicas: int = 1,
    encode_strings: bool = False,
    all_signatures: bool = False,
) -> Predictor:
    """Open a file that `runnable` gave."""
    if file.format is Format.ONNX:
        from dagserve.backends.onnx.predictor import OnnxPredictor

        return OnnxPredictor(
            file.path,
            inputs=options.inputs,
            outputs=options.outputs,
            providers=options.providers,
            op_libraries=options.op_libraries,
            threads=options.threads or max(1, cores() - replicas + 1),  # One pool, which each caller joins.
            encode_strings=encode_strings,
        )
    if file.format is Format.TFLITE:
        from dagserve.backends.litert.predictor import LiteRtPredictor

        return LiteRtPredictor(
            file.path,
            signature=options.signature,
            inputs=options.inputs,
            outputs=options.outputs,
            dequantize=options.dequantize,
            threads=options.threads or max(1, cores() // replicas),  # A pool for each replica.
        )
    if all_signatures and file.format is Format.SAVED_MODEL:
        return load_all_signatures(file, graph_options(options))
    return TensorFlowPredictor.from_file(file, graph_options(options))
