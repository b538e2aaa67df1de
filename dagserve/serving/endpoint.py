"""The one request path. A protocol decodes a request into an `Inference`, runs it, and encodes the `Answer`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.predictor import TensorSpec
from dagserve.models.model import Model
from dagserve.serving.faults import Fault
from dagserve.serving.formed_calls import (
    Arguments,
    CallChecker,
    as_model_inputs,
    lone_or_named,
    pack_result,
)
from dagserve.serving.forms import unpack
from dagserve.serving.parameters import declared, parameters_of
from dagserve.serving.results import LONE_OUTPUT, outputs_of, tensors_of
from dagserve.serving.tensors import Tensor
from dagserve.steps.experiment import Experiment
from dagserve.steps.step import Options, Step

PREDICT = "tensorflow/serving/predict"


@attrs.define
class Answer:
    outputs: dict[str, Tensor]
    version: int
    form: str | None = None
    """How the outputs make up the result, if the request had a form."""


class Endpoint:
    """One way to call a served step: its tensors by name, and how they become arguments and come from a result."""

    inputs: Mapping[str, TensorSpec | None]
    """`None` where nothing says what an input holds."""
    outputs: Mapping[str, TensorSpec | None]
    """As far as they are known before a call."""
    signature = DEFAULT_SIGNATURE
    method = PREDICT
    version = 1
    tensor_names: Mapping[tuple[str, str], str] = MappingProxyType({})
    """The tensor in a TensorFlow graph that each name stands for, by ("inputs" or "outputs", name)."""
    checker: CallChecker | None = None
    """For the calls of a `Remote`. A model has none, as it takes and gives nothing but tensors by name."""

    def __init__(self, step: Step[..., Any]) -> None:
        self.step = step
        inner = step.step if isinstance(step, Options) else step
        self._parameters = parameters_of(step)
        self.inputs = {each.name: each.spec for each in self._parameters.named}
        self.outputs = outputs_of(step)
        self._is_experiment = isinstance(inner, Experiment)
        self._lone_name = next(iter(declared(inner, "outputs") or [LONE_OUTPUT]))
        if not isinstance(inner, Model):
            self.checker = CallChecker(step, self._parameters)

    @property
    def required(self) -> list[str]:
        """The inputs that have no default."""
        return [each.name for each in self._parameters.named if each.required]

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """For a protocol whose values come without a type."""
        spec = self.inputs.get(name)
        return None if spec is None else spec.dtype

    def arguments(self, inference: "Inference") -> tuple[Sequence[Any], dict[str, Any]]:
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
            else:
                kwargs[parameter.name] = parameter.value_of(tensor)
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

    def _wrong_names(self, inputs: Mapping[str, Tensor]) -> Fault:
        missing = [name for name in self.required if name not in inputs]
        unknown = [] if self._parameters.takes_any_name else [name for name in inputs if name not in self.inputs]
        faults = [
            *(f"unknown input {name!r}" for name in unknown[:5]),
            *(f"missing input {name!r}" for name in missing),
        ]
        return Fault(f"{', '.join(faults)}; the inputs are {list(self.inputs)}")


@attrs.define
class Inference:
    """One request, decoded."""

    endpoint: Endpoint
    inputs: dict[str, Tensor]
    wanted: Sequence[str] = ()
    """The outputs to give, in order; all of them if it is empty."""
    timeout: float | None = None
    priority: float | None = None
    checks_shapes: bool = True
    """TensorFlow Serving leaves that to TensorFlow."""
    form: object = None
    """How the inputs make up the arguments. Only a `Remote` sends one, and it gets one back."""

    async def run(self) -> Answer:
        """Cancelling it drops the work that has not begun."""
        args, kwargs = self._arguments()
        return self._answer(await self._step().acall(*args, **kwargs))

    def wait(self, on_disconnect: Callable[[Callable[[], object]], object]) -> Answer:
        """The same from a thread. `on_disconnect` is given the function to call if the client goes."""
        args, kwargs = self._arguments()
        future = self._step().submit(*args, **kwargs)
        on_disconnect(getattr(future, "abandon", future.cancel))
        return self._answer(future.result())

    def _arguments(self) -> Arguments:
        endpoint = self.endpoint
        if self.form is not None:
            arguments = unpack(self.form, self.inputs)
            if endpoint.checker is not None:
                return endpoint.checker.fit(*arguments)
            self.inputs = as_model_inputs(endpoint.inputs, arguments)
        return endpoint.arguments(self)

    def _answer(self, result: Any) -> Answer:
        endpoint, version = self.endpoint, self.endpoint.version
        if self.form is None:
            return self._select(endpoint.answer(result))
        if endpoint.checker is None:
            answer = endpoint.answer(result)
            result, version = lone_or_named(answer.outputs), answer.version
        form, outputs = pack_result(result)
        return Answer(outputs, version, form)

    def _step(self) -> Step[..., Any]:
        step = self.endpoint.step
        if self.timeout is None and self.priority is None:
            return step
        limits = [seconds for seconds in (self.timeout, step._timeout) if seconds is not None]
        return step.options(min(limits, default=None), self.priority)

    def _select(self, answer: Answer) -> Answer:
        if self.wanted:
            for name in self.wanted:
                if name not in answer.outputs:
                    raise Fault(f"unknown output {name!r}; the outputs are {list(answer.outputs)}")
            answer.outputs = {name: answer.outputs[name] for name in self.wanted}
            if len(answer.outputs) < len(self.wanted):
                raise Fault("an output is asked for twice")
        return answer
