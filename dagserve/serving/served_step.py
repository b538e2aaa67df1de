"""A served step of any kind but `Model`: its parameters are its inputs, and it has one version and one signature."""

from collections.abc import Mapping
from typing import Any

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.runtime.life import watch_stand_ins
from dagserve.serving.endpoint import Answer, Endpoint, Inference
from dagserve.serving.faults import Fault, Status
from dagserve.serving.formed_calls import Arguments, CallChecker
from dagserve.serving.parameters import declared, parameters_of
from dagserve.serving.results import LONE_OUTPUT, outputs_of, tensors_of
from dagserve.serving.served import Served
from dagserve.serving.tensors import Tensor
from dagserve.steps.experiment import Experiment
from dagserve.steps.pipeline import Pipeline
from dagserve.steps.step import Options, Step
from dagserve_ext.bindings import Bindings


class StepEndpoint(Endpoint):
    def __init__(self, step: Step[..., Any]) -> None:
        self.step = step
        inner = step.step if isinstance(step, Options) else step
        self._parameters = parameters_of(step)
        self.inputs = {each.name: each.spec for each in self._parameters.named}
        self.required = [each.name for each in self._parameters.named if each.required]
        self.outputs = outputs_of(step)
        self._is_experiment = isinstance(inner, Experiment)
        self._lone_name = next(iter(declared(inner, "outputs") or [LONE_OUTPUT]))
        self._checker = CallChecker(step, self._parameters)

    def arguments(self, inference: Inference) -> Arguments:
        """By position as far as possible, since the branches of a combinator may name their parameters differently."""
        inputs = inference.inputs
        args: list[Any] = []
        kwargs = {}
        in_order = True
        for parameter in self._parameters.named:
            tensor = inputs.get(parameter.name)
            if tensor is None:
                if parameter.required:
                    raise self._wrong_names(inputs)
                in_order = False
            elif in_order and parameter.by_position:
                args.append(parameter.value_of(tensor))
            elif parameter.by_name:
                kwargs[parameter.name] = parameter.value_of(tensor)
            else:
                raise Fault(f"input {parameter.name!r} goes by position, so it needs all the inputs before it")
        if len(args) + len(kwargs) < len(inputs):
            if not self._parameters.takes_any_name:
                raise self._wrong_names(inputs)
            kwargs |= {
                name: each if each.ndim else each.item() for name, each in inputs.items() if name not in self.inputs
            }
        return args, kwargs

    def answer(self, result: Any) -> Answer:
        if self._is_experiment:
            variant, outputs = tensors_of(result[0], "variant"), tensors_of(result[1])
            for name in variant.keys() & outputs.keys():
                raise TypeError(f"the result has a part named {name!r}, which is also the experiment's")
            return Answer(variant | outputs, self.version)
        return Answer(tensors_of(result, self._lone_name), self.version)

    def formed_arguments(self, inference: Inference, formed: Arguments) -> Arguments:
        return self._checker.fit(*formed)

    def formed_answer(self, result: Any) -> Answer:
        return Answer.formed(result, self.version)

    def _wrong_names(self, inputs: Mapping[str, Tensor]) -> Fault:
        missing = [name for name in self.required if name not in inputs]
        unknown = [] if self._parameters.takes_any_name else [name for name in inputs if name not in self.inputs]
        faults = [
            *(f"unknown input {name!r}" for name in unknown[:5]),
            *(f"missing input {name!r}" for name in missing),
        ]
        return Fault(f"{', '.join(faults)}; the inputs are {list(self.inputs)}")


class ServedStep(Served):
    def __init__(self, name: str, step: Step[..., Any]) -> None:
        self.name, self.step = name, step.start()
        self.describe()

    @property
    def versions(self) -> list[int]:
        return [Endpoint.version]

    def signatures(self, version: int | None = None, label: str | None = None) -> Mapping[str, Endpoint]:
        if label is not None:
            raise Fault(f"{self.name!r} has no label {label!r}", Status.NOT_FOUND)
        if version not in (None, Endpoint.version):
            raise Fault(f"{self.name!r} has no version {version}; it serves {self.versions}", Status.NOT_FOUND)
        return self._signatures

    def endpoint(self, version: int | None = None, label: str | None = None, signature: str | None = None) -> Endpoint:
        signatures = self.signatures(version, label)
        endpoint = signatures.get(signature) if signature else next(iter(signatures.values()))
        if endpoint is None:
            raise Fault(
                f"{self.name!r} has no signature {signature!r}; it has {list(signatures)}", Status.FAILED_PRECONDITION
            )
        return endpoint

    def describe(self) -> None:
        watched, steps, seen = [watch_stand_ins()], [self.step], set()
        for step in steps:
            if step not in seen:
                seen.add(step)
                if isinstance(step, Pipeline):
                    watched.append(step._trace().bindings)
                steps += step._parts()
        self._signatures = {DEFAULT_SIGNATURE: StepEndpoint(self.step)}
        self.bindings = Bindings(others=watched)
