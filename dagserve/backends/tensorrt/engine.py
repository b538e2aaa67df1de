"""A plan loaded onto one GPU, which that GPU's replicas share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dagserve.backends.predictor import TensorSpec
from dagserve.backends.tensorrt.library import Library
from dagserve.backends.tensorrt.profiles import Shape, ShapeRange
from dagserve.cuda.devices import Device
from dagserve.cuda.driver import OutOfMemory
from dagserve.errors import InputError, ModelError, import_extra

RTX_MAGIC = b"vtrt"


class Engine:
    """`inputs`, `outputs` and each of `profiles` go by the plan's tensor names."""

    def __init__(self, library: Library, device: Device, plan: bytes, trusted: bool) -> None:
        self.library, self.device = library, device
        self.replicas: set[int] = set()
        self.native: Any = None
        try:
            with device.captures, device:
                self._load(plan, trusted)
            self._describe()
        except BaseException:
            self.close()
            raise

    def _load(self, plan: bytes, trusted: bool) -> None:
        library = self.library
        self._runtime = library.trt.Runtime(library.logger)
        if trusted:
            self._runtime.engine_host_code_allowed = True
        try:
            self._deserialize(plan)
        except OutOfMemory:  # Weights do not come from the pool, whose idle blocks may have the room.
            self.device.memory.trim()
            self._deserialize(plan)

    def _deserialize(self, plan: bytes) -> None:
        self.native = self.library.require(
            self._runtime.deserialize_cuda_engine(plan),
            f"{self.library.title} on {self.device.model} cannot load this plan. A plan is tied to the TensorRT "
            f"version and the kind of GPU that built it, so build it again here, or load its ONNX file with "
            f'backend="tensorrt"; one that carries its own runtime needs trusted=True. TensorRT says',
            without_room=f"{self.device.name} has no room for this plan",
        )

    def _describe(self) -> None:
        trt = self.library.trt
        names = [self.native.get_tensor_name(index) for index in range(self.native.num_io_tensors)]
        is_input = {name: self.native.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names}
        self.inputs = {name: self._spec(name) for name in names if is_input[name]}
        self.outputs = {name: self._spec(name) for name in names if not is_input[name]}
        self.profiles = [
            {name: self._range(name, index) for name in self.inputs}
            for index in range(self.native.num_optimization_profiles)
        ]

    def _spec(self, name: str) -> TensorSpec:
        trt, engine = self.library.trt, self.native
        if engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
            raise ModelError(f"{name!r} is a shape tensor, which lives on the host; that is not supported")
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise ModelError(f"{name!r} is not laid out row by row; build the plan with linear inputs and outputs")
        shape = list(engine.get_tensor_shape(name))
        kind = engine.get_tensor_dtype(name)
        if kind == trt.DataType.BF16:
            return TensorSpec(np.dtype(import_extra("ml_dtypes", "tensorrt", ModelError).bfloat16), shape)
        try:
            return TensorSpec(trt.nptype(kind), shape)
        except TypeError:
            raise ModelError(
                f"{name!r} has the type {kind.name}, which NumPy lacks; cast it inside the model"
            ) from None

    def _range(self, name: str, profile: int) -> ShapeRange:
        shape = tuple(self.native.get_tensor_shape(name))
        return ShapeRange(*(self.native.get_tensor_profile_shape(name, profile) if -1 in shape else [shape] * 3))

    def profiles_for(self, shapes: Mapping[str, Shape], names: Mapping[str, str]) -> list[int]:
        """The profiles that take these shapes. `names` are what the caller knows the tensors by."""
        fitting = [
            index
            for index, profile in enumerate(self.profiles)
            if all(profile[tensor].holds(shape) for tensor, shape in shapes.items())
        ]
        if fitting:
            return fitting
        tensor = next(tensor for tensor, shape in shapes.items() if not self.profiles[0][tensor].holds(shape))
        ranges = " or ".join(dict.fromkeys(str(profile[tensor]) for profile in self.profiles))
        raise InputError(
            f"input {names[tensor]!r} has shape {shapes[tensor]}, outside the engine's profile of {ranges}; "
            f"batch= splits a large call, and profile= builds for other shapes"
        )

    def close(self) -> None:
        with self.device.captures, self.device:
            self.native = None
            self._runtime = None
