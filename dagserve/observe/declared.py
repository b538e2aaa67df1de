"""Reading the arguments that a step was declared with, and writing them as Python."""

from typing import Any

import attrs

from dagserve.runtime.batch import Batch
from dagserve.steps.step import Step

# Of a model's other options, only these are ever shown. The rest include its key and its credentials.
_SHOWN = {
    "load_options": ("backend", "precision", "device", "threads"),
    "live_options": ("version",),
    "target": ("version",),
}


def declared(step: Step[..., Any]) -> dict[str, Any]:
    """The settings of an op or a model that differ from the defaults. Other steps have none."""
    settings = getattr(step, "settings", None)
    found = _changed_fields(settings) if attrs.has(type(settings)) else {}
    owners = [(getattr(step, group, None), names) for group, names in _SHOWN.items()]
    for owner, names in (*owners, (step, ("device",))):
        values = {name: getattr(owner, name, None) for name in names}
        found |= {name: value for name, value in values.items() if value not in (None, (), "fp32")}
    return found


def as_source(value: Any) -> str:
    """A setting as it would be typed."""
    if not isinstance(value, Batch):
        return repr(value)
    others = [f"{name}={each!r}" for name, each in _changed_fields(value).items() if name != "max_rows"]
    return f"ds.Batch({value.max_rows}, {', '.join(others)})" if others else str(value.max_rows)


def _changed_fields(instance: Any) -> dict[str, Any]:
    values = ((field, getattr(instance, field.name)) for field in attrs.fields(type(instance)))
    return {field.name: value for field, value in values if value not in (field.default, None, ())}
