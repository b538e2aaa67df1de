"""`ds.inspect`: explains a model file without running it, and without importing a framework."""

from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.formats import ModelFile
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.inspection.readers import READERS
from dagserve.models.inspection.report import Inspection
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.versions import best_candidate
from dagserve.models.options import ModelOptions, PathLike, explained
from dagserve.models.storage.locations import absolute


def inspect(source: PathLike, *, tensorboard: PathLike | None = None, **load: Any) -> Inspection:
    """Tell a model's format, tags, signatures, inputs, outputs and variables, and the line that loads it.

    `tensorboard` is a folder to write the model's TensorFlow graph to. The other arguments are those of `ds.Model`, of
    which a Keras model may need `architecture`, `custom_objects` or `trusted` for that.
    """
    live = LiveOptions.take_from(source, load)
    options = ModelOptions(source if live.url is None else "", **load)
    label = options.label if live.url is None else live.url.shown
    with explained(f"cannot inspect {label}"):
        if not isinstance(options.source, Path):
            raise ModelError("it is not a file; ds.Model(model).inputs and .outputs describe a live model")
        if tensorboard is not None and live.key is not None:
            raise ModelError("tensorboard= would write a sealed model's graph to the disk")
        candidate = best_candidate(options, live)
        with candidate.opened() as path:
            found = _read(attrs.evolve(options, source=path), tensorboard)
    return attrs.evolve(
        found,
        source=options.source if live.url is None else label,
        arguments=({} if candidate.number is None else {"version": candidate.number}) | found.arguments,
        notes=found.notes + ["it is encrypted, so add key= below."] * (live.key is not None),
    )


def _read(options: ModelOptions, tensorboard: PathLike | None) -> Inspection:
    file = opening.find_file(options)
    assert file is not None  # Only a live model has none.
    found = READERS[file.format](file, options)
    if tensorboard is not None:
        _write_for_tensorboard(file, options, absolute(tensorboard))
    return found


def _write_for_tensorboard(file: ModelFile, options: ModelOptions, folder: Path) -> None:
    from dagserve.backends.converters.isolation import isolated
    from dagserve.backends.converters.to_tensorflow import write_events

    if file.format not in opening.GRAPHS | opening.KERAS:
        raise ModelError(f"TensorBoard shows TensorFlow graphs, which this {file.format.value} does not hold")
    folder.mkdir(parents=True, exist_ok=True)
    with opening.runnable(file, options) as graph:
        isolated(write_events, graph, options.tags, folder)
