"""A step's parameters as named inputs, with what its annotations and its graph say of their types."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Error, ModelError, logger
from dagserve.graph.spec import GraphSpec, NodeSpec
from dagserve.serving.annotations import SCALARS, read_annotation, resolved
from dagserve.serving.faults import Fault
from dagserve.serving.tensors import STRINGS, Tensor
from dagserve.steps.combinators import Each, Switch
from dagserve.steps.experiment import Experiment
from dagserve.steps.op import Op
from dagserve.steps.pipeline import Pipeline
from dagserve.steps.step import Options, Step
from dagserve_ext.signature import Binder


@attrs.frozen(eq=False)
class Parameter:
    name: str
    spec: TensorSpec | None = None
    required: bool = True
    by_position: bool = True
    by_name: bool = True
    plain: type | None = None
    """The Python type of its value, or of the items in its lists, if it is annotated with one."""
    is_checked: bool = False
    """Whether `spec` is enforced here. A model checks its own inputs."""
    _bind: Binder | None = attrs.field(init=False)

    @_bind.default
    def _binder(self) -> Binder | None:
        return Binder({self.name: self.spec}) if self.is_checked and self.spec else None

    def value_of(self, tensor: Tensor) -> Any:
        """A scalar becomes a Python value, so that it is a setting when calls fuse."""
        if self._bind is not None and self.spec is not None:
            if self.spec.shape == () and tensor.size == 1:  # Triton's clients have no scalars.
                tensor = tensor.reshape(())
            (tensor,) = self._bind(tensor)
        if self.plain is str:
            try:
                tensor = np.array([item.decode() for item in tensor.flat], STRINGS).reshape(tensor.shape)
            except UnicodeDecodeError as cause:
                raise Fault(f"input {self.name!r} takes text, but is not UTF-8: {cause}") from None
        return tensor.tolist() if self.plain or not (tensor.ndim or self.spec) else tensor


class _Key(Parameter):
    """A key of no one type."""

    def value_of(self, tensor: Tensor) -> Any:
        return tensor.item() if tensor.size == 1 else tensor


class _Items(Parameter):
    """The items of an `each`, of no one type."""

    def value_of(self, tensor: Tensor) -> Any:
        if not tensor.ndim:  # A string would pass for its characters.
            raise Fault(f"input {self.name!r} takes a list of items, but is a single value")
        return tensor


@attrs.frozen
class Parameters:
    named: Sequence[Parameter]
    takes_any_name: bool = False


def parameters_of(step: Step[..., Any]) -> Parameters:
    """The step has been started."""
    if specs := declared(step, "inputs"):
        return Parameters([Parameter(name, spec, by_position=len(specs) == 1) for name, spec in specs.items()])
    if isinstance(step, Options):
        return parameters_of(step.step)
    if isinstance(step, Op):
        return _from_signature(step._signature, step._callee)
    if (graph := step._graph()) is not None:
        found = (
            _from_signature(inspect.signature(step.function), step.function).named
            if isinstance(step, Pipeline)
            else [Parameter(name) for name in graph.parameters.names]
        )
        return Parameters([each if each.spec else _as_read(each, slot, graph) for slot, each in enumerate(found)])
    inner = [
        parameters_of(part) for part in (step._parts() if isinstance(step, Switch | Experiment) else step._parts()[:1])
    ]
    if not inner:
        return Parameters([], takes_any_name=True)
    named = list(inner[0].named)
    if isinstance(step, Each) and named:
        named[0] = _one_axis_more(named[0])
    if isinstance(step, Switch | Experiment):
        keys = [key for key in step.keys if key is not None] if isinstance(step, Switch) else []
        kind = next((kind for kind in SCALARS if keys and all(isinstance(key, kind) for key in keys)), None)
        key = _annotated("key", kind) if kind else _Key("key")
        named = [key, *(_agreed(each, index, inner) for index, each in enumerate(named))]
    return Parameters(named, inner[0].takes_any_name)


def declared(step: Step[..., Any], side: str) -> Mapping[str, TensorSpec | None] | None:
    """A model, or a step on another server, lists its inputs and outputs."""
    if not isinstance(getattr(type(step), side, None), property):
        return None
    if step._door.stand_in and step._door.share.service is None:  # What a test has overridden is not loaded.
        return None
    try:
        return getattr(step, side)  # type: ignore[no-any-return]
    except ModelError:
        raise
    except Error as cause:  # The other server may be up by the first call.
        logger.warning("%r is served without the names and types of its %s: %s", step.name, side, cause)
        return None


def _from_signature(signature: inspect.Signature | None, function: Any) -> Parameters:
    listed = [] if signature is None else list(signature.parameters.values())
    kinds = {each.kind for each in listed}
    named = [
        attrs.evolve(
            _annotated(each.name, resolved(each.annotation, function)),
            required=each.default is each.empty,
            by_position=each.kind != each.KEYWORD_ONLY,
            by_name=each.kind != each.POSITIONAL_ONLY,
        )
        for each in listed
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if not named and (signature is None or inspect.Parameter.VAR_POSITIONAL in kinds):
        named = [Parameter("input", required=signature is None)]
    return Parameters(named, inspect.Parameter.VAR_KEYWORD in kinds)


def _annotated(name: str, annotation: Any) -> Parameter:
    spec, plain = read_annotation(annotation)
    return Parameter(name, spec, plain=plain, is_checked=True)


def _as_read(parameter: Parameter, slot: int, graph: GraphSpec) -> Parameter:
    """A pipeline's input that has no annotation has the type on which the nodes that read it agree."""
    readers = [
        _parameter_at(node, index)
        for node in graph.nodes
        for index, argument in enumerate(node.arguments)
        if argument == slot
    ]
    known = [each for each in readers if each is not None and each.spec]
    if not known or any((each.spec, each.plain) != (known[0].spec, known[0].plain) for each in known):
        return parameter
    return attrs.evolve(parameter, spec=known[0].spec, plain=known[0].plain, is_checked=known[0].is_checked)


def _parameter_at(node: NodeSpec, index: int) -> Parameter | None:
    if not isinstance(node.step, Step):
        return None
    named = parameters_of(node.step).named
    keyword = index - (len(node.arguments) - len(node.keywords))
    if keyword >= 0:
        return next((each for each in named if each.name == node.keywords[keyword]), None)
    return named[index] if index < len(named) and named[index].by_position else None


def _one_axis_more(parameter: Parameter) -> Parameter:
    spec = parameter.spec
    if spec is None:
        return _Items(parameter.name, by_position=parameter.by_position)
    if spec.shape is None:
        return parameter
    return attrs.evolve(parameter, spec=TensorSpec(spec.dtype, (None, *spec.shape)))


def _agreed(parameter: Parameter, index: int, branches: Sequence[Parameters]) -> Parameter:
    peers = [each.named[index] for each in branches if index < len(each.named)]
    readings = [(type(each), each.spec, each.plain) for each in (parameter, *peers)]
    if readings[1:] == readings[:1] * len(branches):
        return parameter
    return Parameter(parameter.name, None, parameter.required, parameter.by_position, parameter.by_name)
