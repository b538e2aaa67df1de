"""Compares a converted model with its source, on the user's samples or on made-up ones."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.errors import ModelError
from dagserve_ext.signature import Binder

Arrays: TypeAlias = dict[str, NDArray[Any]]
Trial: TypeAlias = tuple[Arrays, Arrays]
"""Inputs, and the source's outputs for them."""

# The largest difference accepted, as a share of the output's largest value. These tell a broken conversion from a
# rounded one; whether the rounding is acceptable is for the user to judge from the reported difference.
TOLERANCES = {"fp32": 0.005, "fp16": 0.1, "int8": 0.35}
_NOISE = 1e-6
# What to try for an axis or a rank that the file leaves open. The empty string is also an empty `tf.Example`.
_LENGTHS = (32, 3, 224)
_RANKS = (1, 0, 2, 4)
_TEXTS = (("1", "2", "30"), ("",))


def run(predictor: Predictor, sample: Any) -> Trial:
    arrays = Binder(predictor.inputs)(sample)
    outputs = predictor.predict(*arrays)
    return dict(zip(predictor.inputs, arrays, strict=True)), dict(zip(predictor.outputs, outputs, strict=True))


def record_trials(source: Predictor, specs: Mapping[str, TensorSpec], samples: Sequence[Any]) -> list[Trial]:
    """Run the source on `samples`, or without any, on inputs made up to fit `specs`."""
    if samples:
        try:
            return [run(source, sample) for sample in samples]
        except Exception as error:
            raise ModelError(f"the source fails on a sample: {error}") from error
    failures = []
    for texts, length, rank in itertools.product(_TEXTS, _LENGTHS, _RANKS):
        try:
            # Two batch sizes, to expose a converter that has built one in.
            return [run(source, _made_up(specs, rows, length, rank, texts)) for rows in (3, 1)]
        except Exception as error:
            failures.append(error)
    raise ModelError(f"pass samples= to check the result with, as the source fails on made-up inputs: {failures[0]}")


def _made_up(specs: Mapping[str, TensorSpec], rows: int, length: int, rank: int, texts: Sequence[str]) -> Arrays:
    random = np.random.default_rng(rows)
    sample = {}
    for name, spec in specs.items():
        declared = (None, None, None, 3)[:rank] if spec.shape is None else spec.shape
        shape = [(length if axis else rows) if size is None else size for axis, size in enumerate(declared)]
        values: Any
        if spec.dtype.kind == "O":
            values = random.choice(texts, shape)
        elif not shape:  # A setting, such as a training flag or a scale, where an extreme could run for ever.
            values = {"b": False, "i": 1, "u": 1}.get(spec.dtype.kind, 0.5)
        elif spec.dtype.kind in "biu":  # One byte is likely a pixel; more, an index with an unknown limit.
            values = random.integers(0, 128 if spec.dtype.name in ("int8", "uint8") else 2, shape)
        else:
            values = random.uniform(-1 if rows > 1 else 0, 1, shape)
        sample[name] = np.asarray(values).astype(spec.dtype)
    return sample


def compare(result: Predictor, trials: Sequence[Trial], precision: str, tolerance: float | None) -> dict[str, float]:
    """Give each output's largest difference from the source, or raise if one is too large."""
    try:
        answers = [run(result, inputs)[1] for inputs, _ in trials]
    except Exception as error:
        raise ModelError(f"the result fails on inputs that the source accepts: {error}") from error
    differences = {}
    for name in trials[0][1]:
        pairs = [(expected[name], answer[name]) for (_, expected), answer in zip(trials, answers, strict=True)]
        for wanted, got in pairs:
            if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
                raise ModelError(
                    f"the result gives {name!r} as {got.dtype} of shape {got.shape}, "
                    f"but the source as {wanted.dtype} of shape {wanted.shape}"
                )
        wanted, got = (np.concatenate([array.ravel() for array in side]) for side in zip(*pairs, strict=True))
        differences[name], allowed = _difference(wanted, got, precision)
        if differences[name] > (allowed := allowed if tolerance is None else tolerance):
            raise ModelError(
                f"the result's {name!r} differs from the source's by {differences[name]:.3g}, more than the "
                f"{allowed:.3g} accepted; tolerance= sets another limit"
            )
    return differences


def _difference(wanted: NDArray[Any], got: NDArray[Any], precision: str) -> tuple[float, float]:
    """The largest difference, and the largest allowed. For strings it is the share that differ."""
    if wanted.dtype.kind == "O":
        unequal = [not _same_object(one, other) for one, other in zip(wanted, got, strict=True)]
        return sum(unequal) / max(1, len(unequal)), 0.0 if precision == "fp32" else TOLERANCES[precision]
    is_exact = wanted.dtype.kind in "biu"
    with np.errstate(all="ignore"):
        unequal_at = (wanted != got) & ((wanted == wanted) | (got == got))  # NaN on both sides is agreement.
        gaps = np.abs(wanted[unequal_at].astype(np.clongdouble) - got[unequal_at].astype(np.clongdouble))
    largest = float(np.where(np.isfinite(gaps), gaps, np.inf).max(initial=0))
    if is_exact and precision == "fp32":
        return largest, 0.0
    if is_exact and wanted.dtype.name not in ("int8", "uint8") and unequal_at.mean() <= TOLERANCES[precision]:
        return largest, largest  # Class numbers, of which rounding flips a few; how far apart they lie means nothing.
    scale = float(np.abs(wanted[np.isfinite(wanted)].astype(np.complex128)).max(initial=0))
    return largest, _NOISE + TOLERANCES[precision] * scale


def _same_object(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and np.allclose([*one.values()], [other[key] for key in one], atol=0.01)
    one, other = (item.encode() if isinstance(item, str) else item for item in (one, other))
    return one == other if isinstance(one, bytes) else np.allclose(one, other, atol=0.01)
