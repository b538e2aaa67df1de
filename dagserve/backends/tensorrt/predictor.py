"""One replica of a TensorRT engine."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from dagserve.backends.choices import Names, select_inputs, select_outputs
from dagserve.backends.predictor import Predictor
from dagserve.backends.tensorrt.engine import Engine
from dagserve.backends.tensorrt.execution import BYTE, Execution, Replay
from dagserve.backends.tensorrt.profiles import Shape
from dagserve.cuda.array import DeviceArray, allocate, bring
from dagserve.cuda.driver import CudaError, OutOfMemory
from dagserve.errors import logger

# A graph saves launches but copies its inputs and outputs, so it pays only for small ones.
_GRAPH_BYTES = 1 << 20
_RUNS_BEFORE_GRAPH = 3
_MOST_GRAPHS = 16
_MOST_SHAPES = 4096


class TensorRTPredictor(Predictor):
    """It takes arrays on the host or a GPU, and gives `DeviceArray`s as soon as their work is queued."""

    on_device = True
    platform = "tensorrt_plan"

    def __init__(self, engine: Engine, inputs: Names | None, outputs: Names | None, cuda_graphs: bool) -> None:
        self._engine, self._choices = engine, (inputs, outputs, cuda_graphs)
        feeds, fetches = select_inputs(engine.inputs, inputs), select_outputs(engine.outputs, outputs)
        self.inputs = {name: engine.inputs[tensor] for name, tensor in feeds.items()}
        self.outputs = {name: engine.outputs[tensor] for name, tensor in fetches.items()}
        self._names = {tensor: name for name, tensor in feeds.items()}
        self._order = [list(feeds.values()).index(tensor) for tensor in engine.inputs]
        self._fetches = list(fetches.values())
        self._makes_graphs = cuda_graphs
        self._executions: dict[int, Execution] = {}
        self._replays: dict[tuple[Shape, ...], Replay] = {}
        self._profiles: dict[tuple[Shape, ...], int] = {}
        self._runs: collections.Counter[tuple[Shape, ...]] = collections.Counter()
        self._index = len(engine.replicas)
        self._lane = lane = engine.device.open_replica(joins_default=False)
        engine.replicas.add(self._index)
        try:
            with lane:
                self._scratch = allocate(lane, (engine.native.device_memory_size_v2,), BYTE)
                self._execution(self._index % len(engine.profiles))
        except BaseException:
            self.close()
            raise

    @property
    def max_rows(self) -> Mapping[str, int]:
        """The longest first axis that each input may have."""
        return {
            name: max(profile[tensor].largest[0] for profile in self._engine.profiles)
            for tensor, name in self._names.items()
            if self._engine.inputs[tensor].shape
        }

    def predict(self, *inputs: Any) -> Sequence[Any]:
        values = [inputs[index] for index in self._order]
        shapes = tuple([value.shape for value in values])
        lane = self._lane
        with lane:
            lane.pace()
            replay = self._replays.get(shapes)
            made = self._launch(values, shapes) if replay is None or replay.graph is None else replay.run(values)
        return [made[tensor]._handed_on(None, lane.last) for tensor in self._fetches]

    def _launch(self, values: list[Any], shapes: tuple[Shape, ...]) -> dict[str, DeviceArray]:
        profile = self._profile(shapes)
        execution = self._execution(profile)
        execution.set_shapes(shapes)
        made = execution.run([bring(self._lane, value, private=False) for value in values])
        self._runs[shapes] += 1
        if shapes in self._replays:
            self._capture(values, shapes, profile)
        elif self._makes_graphs and self._runs[shapes] == _RUNS_BEFORE_GRAPH and len(self._replays) < _MOST_GRAPHS:
            is_small = sum(array.nbytes for array in (*values, *made.values())) <= _GRAPH_BYTES
            if is_small and None not in execution.output_shapes.values():
                self._capture(values, shapes, profile)
        return made

    def _capture(self, values: list[Any], shapes: tuple[Shape, ...], profile: int) -> None:
        try:
            if shapes not in self._replays:
                execution = Execution(self._engine, self._lane, profile, self._scratch)
                self._replays[shapes] = Replay(execution, self._lane, values)
            self._replays[shapes].capture()
        except CudaError as error:  # Loops and conditions, for example, cannot be captured.
            if failed := self._replays.pop(shapes, None):
                failed.close()
            self._makes_graphs = isinstance(error, OutOfMemory)
            logger.info("an engine runs without a CUDA graph: %s", str(error))

    def _profile(self, shapes: tuple[Shape, ...]) -> int:
        if shapes not in self._profiles:
            if len(self._profiles) >= _MOST_SHAPES:
                self._profiles.clear()
                self._runs.clear()
            fitting = self._engine.profiles_for(dict(zip(self._engine.inputs, shapes, strict=True)), self._names)
            self._profiles[shapes] = fitting[self._index % len(fitting)]
        return self._profiles[shapes]

    def _execution(self, profile: int) -> Execution:
        if profile not in self._executions:
            self._executions[profile] = Execution(self._engine, self._lane, profile, self._scratch)
        return self._executions[profile]

    def replicate(self) -> Predictor:
        return TensorRTPredictor(self._engine, *self._choices)

    def close(self) -> None:
        if self._index in self._engine.replicas:
            self._lane.finish(self._release)

    def _release(self) -> None:
        """Graphs, then contexts, then the engine: each needs those after it."""
        while self._replays:
            self._replays.popitem()[1].close()
        while self._executions:
            self._executions.popitem()[1].close()
        vars(self).pop("_scratch", None)
        self._engine.replicas.discard(self._index)
        if not self._engine.replicas:
            self._engine.close()
