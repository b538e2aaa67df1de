"""Checks the arguments of a model that takes arrays on a GPU."""

from collections.abc import Mapping
from typing import Any

from dagserve.backends.predictor import TensorSpec
from dagserve_ext.device_views import DeviceView
from dagserve_ext.signature import Binder


class DeviceBinder(Binder):
    """A device array that fits its input stays where it is. Any other is downloaded, and cast or refused as usual."""

    def __init__(self, inputs: Mapping[str, TensorSpec]) -> None:
        super().__init__(inputs)
        self._specs = dict(inputs)
        self._binders = {name: Binder({name: spec}) for name, spec in inputs.items()}
        self._fitting: dict[str, tuple[Any, ...]] = {}  # The last dtype and shape that each input accepted.

    def packed(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
        kwargs = kwargs or {}
        if len(args) == 1 and isinstance(args[0], DeviceView) and len(self._specs) == 1 and not kwargs:
            return (self._accept(next(iter(self._specs)), args[0]),)
        is_dict = len(args) == 1 and isinstance(args[0], Mapping) and kwargs.keys().isdisjoint(args[0])
        named = {**args[0], **kwargs} if is_dict else kwargs
        if (args and not is_dict) or named.keys() != self._specs.keys():
            return super().packed(args, kwargs)
        return tuple([self._accept(name, named[name]) for name in self._specs])

    def _accept(self, name: str, value: Any) -> Any:
        if isinstance(value, DeviceView):
            form = value.dtype, value.shape
            if self._fitting.get(name) == form:
                return value
            if value.nbytes and _fits(value, self._specs[name]):  # Zero rows are answered on the host.
                self._fitting[name] = form
                return value
        return self._binders[name]({name: value})[0]


def _fits(array: DeviceView, spec: TensorSpec) -> bool:
    wanted = array.shape if spec.shape is None else spec.shape
    if array.dtype != spec.dtype or len(array.shape) != len(wanted):
        return False
    return all(size in (None, actual) for size, actual in zip(wanted, array.shape, strict=True))
