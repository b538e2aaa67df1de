"""The one request path. A protocol decodes a request into an `Inference`, runs it, and encodes the `Answer`."""

import abc
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.predictor import TensorSpec
from dagserve.serving import forms
from dagserve.serving.faults import Fault, Status
from dagserve.serving.formed_calls import Arguments, as_model_inputs, lone_or_named
from dagserve.serving.tensors import Tensor
from dagserve.steps.step import Step

PREDICT = "tensorflow/serving/predict"


@attrs.define
class Answer:
    outputs: dict[str, Tensor]
    version: int
    form: str | None = None
    """How the outputs make up the result, if the request had a form."""

    @classmethod
    def formed(cls, result: Any, version: int) -> "Answer":
        try:
            form, outputs = forms.pack([result])
        except TypeError as cause:
            raise Fault(f"the result cannot be sent: {cause}", Status.UNIMPLEMENTED) from None
        return cls(outputs, version, form)


class Endpoint(abc.ABC):
    """One way to call a served step: its tensors by name, and how they become arguments and come from a result."""

    step: Step[..., Any]
    inputs: Mapping[str, TensorSpec | None]
    """`None` where nothing says what an input holds."""
    required: Sequence[str]
    """The inputs that have no default."""
    outputs: Mapping[str, TensorSpec | None]
    """As far as they are known before a call."""
    signature = DEFAULT_SIGNATURE
    method = PREDICT
    version = 1
    tensor_names: Mapping[tuple[str, str], str] = MappingProxyType({})
    """The tensor in a TensorFlow graph that each name stands for, by ("inputs" or "outputs", name)."""

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """For a protocol whose values come without a type."""
        spec = self.inputs.get(name)
        return None if spec is None else spec.dtype

    @abc.abstractmethod
    def arguments(self, inference: "Inference") -> Arguments: ...

    @abc.abstractmethod
    def answer(self, result: Any) -> Answer: ...

    def formed_arguments(self, inference: "Inference", formed: Arguments) -> Arguments:
        """For the call of a `Remote`. A model takes and gives nothing but tensors by name."""
        inference.inputs = as_model_inputs(self.inputs, formed)
        return self.arguments(inference)

    def formed_answer(self, result: Any) -> Answer:
        answer = self.answer(result)
        return Answer.formed(lone_or_named(answer.outputs), answer.version)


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
    formed: Arguments | None = None
    """The arguments, if the request had a form. Only a `Remote` sends one, and it gets one back."""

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
        if self.formed is not None:
            return self.endpoint.formed_arguments(self, self.formed)
        return self.endpoint.arguments(self)

    def _answer(self, result: Any) -> Answer:
        if self.formed is not None:
            return self.endpoint.formed_answer(result)
        answer = self.endpoint.answer(result)
        return self._select(answer) if self.wanted else answer

    def _step(self) -> Step[..., Any]:
        step = self.endpoint.step
        if self.timeout is None and self.priority is None:
            return step
        limits = [seconds for seconds in (self.timeout, step._timeout) if seconds is not None]
        return step.options(min(limits, default=None), self.priority)

    def _select(self, answer: Answer) -> Answer:
        for name in self.wanted:
            if name not in answer.outputs:
                raise Fault(f"unknown output {name!r}; the outputs are {list(answer.outputs)}")
        answer.outputs = {name: answer.outputs[name] for name in self.wanted}
        if len(answer.outputs) < len(self.wanted):
            raise Fault("an output is asked for twice")
        return answer
