"""What `ds.inspect` found, as data, as a table and as JSON."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.tensor_info import SignatureInfo, TensorInfo

_MAX_VARIABLES_SHOWN = 20


@attrs.frozen(kw_only=True, repr=False)
class Inspection:
    """What a model file says of itself. Printing it gives a table."""

    source: Path | str
    """A path, or a URL without its credentials."""
    format: str
    signatures: list[SignatureInfo]
    """Every way to call the model, with the one that `load` runs first."""
    variables: dict[str, TensorInfo]
    operations: Mapping[str, int]
    """How often each operation occurs; for Keras, each kind of layer."""
    metadata: Mapping[str, Any] = attrs.field(factory=dict)
    functions: dict[str, list[str]] = attrs.field(factory=dict)
    """The methods of a TensorFlow 2 SavedModel, with the arguments of each of their traces."""
    assets: list[str] = attrs.field(factory=list)
    """The other files that the model reads."""
    arguments: dict[str, Any] = attrs.field(factory=dict)
    """What `ds.Model` needs to be told beside the source."""
    notes: list[str] = attrs.field(factory=list)

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return self.signatures[0].inputs if self.signatures else {}

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return self.signatures[0].outputs if self.signatures else {}

    @property
    def tags(self) -> list[tuple[str, ...]]:
        """The tags of each graph in a SavedModel."""
        return list(dict.fromkeys(signature.tags for signature in self.signatures if signature.tags))

    @property
    def load(self) -> str:
        """The line of Python that loads the model."""
        arguments = [repr(str(self.source)), *(f"{name}={value!r}" for name, value in self.arguments.items())]
        return f"ds.Model({', '.join(arguments)})"

    def to_json(self) -> str:
        ends = {side: {name: attrs.asdict(info) for name, info in getattr(self, side).items()} for side in _SIDES}
        return json.dumps(attrs.asdict(self) | ends | {"tags": self.tags, "load": self.load}, indent=2, default=_plain)

    def __repr__(self) -> str:
        # Names come from the file, and a control character in one could drive the terminal.
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.source}: {self.format}"
        yield from _table([(f"{key}:", _brief(value)) for key, value in self.metadata.items()])
        for signature in self.signatures:
            yield from ("", _heading(signature))
            yield from _table(
                [
                    (side.removesuffix("s"), name, *_cells(info))
                    for side in _SIDES
                    for name, info in getattr(signature, side).items()
                ]
            )
        if self.functions:
            yield from ("", "functions")
            yield from (f"  {name}({call})" for name, calls in self.functions.items() for call in calls)
        if self.variables:
            size = sum(math.prod(size or 0 for size in info.shape or ()) for info in self.variables.values())
            yield from ("", f"{len(self.variables)} variables, {size:,} values")
            yield from _table([(name, *_cells(info)) for name, info in self.variables.items()][:_MAX_VARIABLES_SHOWN])
            if len(self.variables) > _MAX_VARIABLES_SHOWN:
                yield f"  and {len(self.variables) - _MAX_VARIABLES_SHOWN} more, which --json lists"
        if self.assets:
            yield from ("", f"assets: {', '.join(self.assets)}")
        if self.operations:
            yield from ("", f"operations: {', '.join(sorted(self.operations))}")
        yield from ("", *(f"Note: {note}" for note in self.notes), self.load)


_SIDES = ("inputs", "outputs")


def _plain(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _brief(value: object) -> str:
    text = f"{len(value)} bytes" if isinstance(value, bytes) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _heading(signature: SignatureInfo) -> str:
    title = f"signature {signature.name}" if signature.name else "likely " * signature.guessed + "inputs and outputs"
    details = [f"tags {', '.join(signature.tags)}"] * bool(signature.tags)
    details += [f"method {signature.method}"] * bool(signature.method)
    return title + f" ({'; '.join(details)})" * bool(details)


def _cells(info: TensorInfo) -> tuple[str, ...]:
    scale = "scale {:.6g}, zero point {}".format(*info.quantization) if info.quantization else ""
    return info.dtype, "unknown shape" if info.shape is None else str(info.shape), info.tensor or "", scale


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
