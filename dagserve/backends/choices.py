"""Resolves `signature=`, `inputs=` and `outputs=` for files that list their inputs and outputs themselves."""

from collections.abc import Collection, Mapping, Sequence

from dagserve.errors import ModelError

DEFAULT_SIGNATURE = "serving_default"

Names = str | Sequence[str] | Mapping[str, str]


def select_signature(present: Collection[str], wanted: str | None) -> str:
    if wanted is None and len(present) == 1:
        return next(iter(present))
    if (name := wanted or DEFAULT_SIGNATURE) in present:
        return name
    problem = f"has no signature {wanted!r}" if wanted else "has several signatures"
    raise ModelError(f"the model {problem}; the choices for signature= are {sorted(present)}")


def select_outputs(present: Collection[str], wanted: Names | None) -> dict[str, str]:
    """Map the names that the caller will use to the file's own."""
    return _select("output", present, wanted)


def select_inputs(present: Collection[str], wanted: Names | None) -> dict[str, str]:
    """Like `select_outputs`, but none can be left out."""
    chosen = _select("input", present, wanted)
    if sorted(chosen.values()) != sorted(present):
        raise ModelError(f"inputs= must name each input once: {list(present)}")
    return chosen


def _select(role: str, present: Collection[str], wanted: Names | None) -> dict[str, str]:
    if isinstance(wanted, Mapping):
        chosen = dict(wanted)
    else:
        chosen = {name: name for name in ([wanted] if isinstance(wanted, str) else wanted or present)}
    for name in chosen.values():
        if name not in present:
            raise ModelError(f"the model has no {role} {name!r}; the choices for {role}s= are {list(present)}")
    return chosen
