"""Builds a plan from an ONNX file."""

import sys
import time
from pathlib import Path
from typing import Any

from dagserve.backends.tensorrt.library import Library
from dagserve.backends.tensorrt.profiles import ShapeHints
from dagserve.errors import ModelError

REPORT_SECONDS = 2.0


def build_plan(library: Library, onnx: Path, hints: ShapeHints, profiles: int, label: str) -> bytes:
    """Precision comes from the types in the file. `profiles` is how many replicas are each to have their own."""
    trt = library.trt
    builder = trt.Builder(library.logger)
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = library.require(builder.create_network(strongly_typed), "TensorRT cannot start a network")
    parser = trt.OnnxParser(network, library.logger)  # It owns the weights, so it must outlive the build.
    if not parser.parse_from_file(str(onnx)):
        problems = dict.fromkeys(_describe(parser.get_error(index)) for index in range(parser.num_errors))
        raise ModelError(f"{library.title} cannot run it: {'; '.join(problems) or 'the file does not parse'}")

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if steering := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        raise ModelError(f"the values of the inputs {steering} decide shapes, which is not supported on TensorRT")
    declared = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    ranges = {name: each for name, each in hints.profile(declared).items() if -1 in declared[name]}
    config = builder.create_builder_config()
    if not library.is_rtx:  # By default, fp32 products are rounded to 10 bits.
        config.clear_flag(trt.BuilderFlag.TF32)
    for _ in range(profiles if ranges else 0):
        profile = builder.create_optimization_profile()
        for name, each in ranges.items():
            profile.set_shape(name, each.smallest, each.usual, each.largest)
        library.require(config.add_optimization_profile(profile) >= 0, "TensorRT refuses the range of shapes")

    progress = Progress(label)
    config.progress_monitor = monitor = progress.monitor(trt)
    plan = builder.build_serialized_network(network, config)
    del monitor
    if progress.interrupt is not None:
        raise progress.interrupt
    return bytes(library.require(plan, f"{library.title} cannot build it"))


def _describe(error: Any) -> str:
    return (
        f"{error.node_operator()} node {error.node_name()!r}: {error.desc()}"
        if error.node() >= 0
        else str(error.desc())
    )


class Progress:
    """A line on stderr every few seconds, since a build can take minutes. A quick build prints nothing."""

    def __init__(self, label: str) -> None:
        self.interrupt: KeyboardInterrupt | None = None
        self._label = label
        self._phases: dict[str, tuple[int, int]] = {}
        self._began = self._reported = time.monotonic()

    def monitor(self, trt: Any) -> Any:
        progress, phases = self, self._phases

        class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
                phases[phase_name] = 0, num_steps
                progress.report()

            def step_complete(self, phase_name: str, step: int) -> bool:
                phases[phase_name] = step + 1, phases.get(phase_name, (0, 0))[1]
                progress.report()
                return progress.interrupt is None

            def phase_finish(self, phase_name: str) -> None:
                phases.pop(phase_name, None)

        return Monitor()

    def report(self) -> None:
        try:
            now = time.monotonic()
            if now - self._reported >= REPORT_SECONDS:
                self._reported = now
                phases = ", ".join(f"{name} {done}/{steps}" for name, (done, steps) in dict(self._phases).items())
                print(f"building an engine for {self._label}, {now - self._began:.0f} s: {phases}", file=sys.stderr)
        except KeyboardInterrupt as interrupt:  # TensorRT would only print it.
            self.interrupt = interrupt
