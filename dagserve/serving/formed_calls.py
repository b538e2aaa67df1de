"""A `Remote`'s call as a form: the caller's own arguments, checked against the step that is served."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import InputError
from dagserve.serving.parameters import Parameter, Parameters
from dagserve.serving.tensors import Tensor
from dagserve.steps.step import Step
from dagserve_ext.signature import Binder

Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]


def as_model_inputs(specs: Mapping[str, TensorSpec | None], arguments: Arguments) -> dict[str, Tensor]:
    """Cast as the model would. It checks the number of rows itself, since `batch=` may free that."""
    loose = {
        name: spec and TensorSpec(spec.dtype, spec.shape and (None, *spec.shape[1:])) for name, spec in specs.items()
    }
    return dict(zip(specs, Binder(loose)(by_name(list(specs), *arguments)), strict=True))


def lone_or_named(outputs: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    """A model's result."""
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


class CallChecker:
    def __init__(self, step: Step[..., Any], parameters: Parameters) -> None:
        self._parameters = parameters
        self._check_call = functools.lru_cache(64)(step._check_call)
        self._checked = [(at, each) for at, each in enumerate(parameters.named) if each.is_checked and each.spec]

    def fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        """As they came if the step takes them so. Otherwise they go by the names of its inputs, as from any client."""
        try:
            return self._check(args, kwargs)
        except InputError:
            values = by_name([each.name for each in self._parameters.named], args, kwargs)
            if not self._parameters.takes_any_name and values.keys() - {each.name for each in self._parameters.named}:
                raise
        leading = []
        for parameter in self._parameters.named:
            if not parameter.by_position or parameter.name not in values:
                break
            leading.append(values.pop(parameter.name))
        return self._check(leading, values)

    def _check(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        try:
            self._check_call(len(args), tuple(kwargs))
        except TypeError as cause:
            raise InputError(f"{cause}; the inputs are {[each.name for each in self._parameters.named]}") from None
        for at, parameter in self._checked:
            value = args[at] if parameter.by_position and at < len(args) else kwargs.get(parameter.name)
            assert parameter.spec is not None
            _check_values(parameter, parameter.spec, [value])
        return args, kwargs


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that came by position, by name or as one dict."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        values = dict(args[0])
        if not all(isinstance(name, str) for name in values):
            raise InputError(f"a dict of inputs has their names as its keys; the inputs are {list(names)}")
    elif len(args) > len(names):
        raise InputError(f"got {len(args)} argument(s) by position, but the inputs are {list(names)}")
    else:
        values = dict(zip(names, args, strict=False))
    for name in values.keys() & kwargs.keys():
        raise InputError(f"input {name!r} was given twice")
    return {**values, **kwargs}


def _check_values(parameter: Parameter, spec: TensorSpec, values: Sequence[Any]) -> None:
    """An annotation holds for every client. Here it only refuses, and what passes is not converted."""
    bind = None
    for value in values:
        if value is None or (type(value) is parameter.plain and spec.shape == ()):
            continue
        if isinstance(value, list | tuple) and (spec.shape is None or spec.shape[:1] == (None,)):  # Perhaps ragged.
            _check_values(parameter, TensorSpec(spec.dtype, spec.shape and spec.shape[1:]), value)
        else:
            bind = bind or Binder({parameter.name: spec})
            bind({parameter.name: value})
