"""TensorFlow Serving's gRPC API: PredictionService and ModelService."""

import functools
from collections.abc import Callable
from typing import NoReturn

from google.protobuf import json_format  # type: ignore[import-untyped]

from dagserve.backends.tensorflow.tensor_protos import read_tensor
from dagserve.serving.endpoint import Answer, Endpoint, Inference
from dagserve.serving.faults import Fault, Status
from dagserve.serving.gateway import Gateway
from dagserve.serving.rpc.methods import Method, Work
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tensors import Tensor
from dagserve.serving.tfs.examples import CLASSIFY, REGRESS, classes_of, inference_of, merge, regressions_of
from dagserve.serving.tfs.expansion import Expansion
from dagserve.serving.tfs.messages import api
from dagserve.serving.tfs.model_spec import ModelSpec
from dagserve.serving.tfs.parsing import parse
from dagserve.serving.tfs.predict_response import write_response

_SIGNATURES = "signature_def"


def _predict(gateway: Gateway, request: Message, expansion: Expansion) -> Work:
    spec = _spec_of(gateway, request.model_spec)
    endpoint = spec.endpoint(request.model_spec.signature_name, Status.FAILED_PRECONDITION)
    inputs = {name: read_tensor(name, proto, expansion.reserve) for name, proto in request.inputs.items()}

    def encode(answer: Answer) -> bytes:
        return write_response(_answered_by(spec, endpoint, answer), answer.outputs)

    return Work([Inference(endpoint, inputs, list(request.output_filter), checks_shapes=False)], encode)


def _evaluate(method: str, gateway: Gateway, request: Message, expansion: Expansion) -> Work:
    spec = _spec_of(gateway, request.model_spec)
    endpoint = spec.endpoint(request.model_spec.signature_name)
    examples = _read_examples(request.input, expansion)

    def encode(answer: Answer) -> Message:
        kind = api.ClassificationResponse if method == CLASSIFY else api.RegressionResponse
        response = kind(model_spec=_answered_by(spec, endpoint, answer))
        _write_result(response.result, method, answer, len(examples))
        return response

    return Work([inference_of(endpoint, method, examples)], encode)


def _multi_inference(gateway: Gateway, request: Message, expansion: Expansion) -> Work:
    """The first task chooses the version for all."""
    if not request.tasks:
        raise Fault("there are no tasks")
    spec = _spec_of(gateway, request.tasks[0].model_spec)
    methods: dict[Endpoint, str] = {}
    for task in request.tasks:
        if task.model_spec.name != spec.name:
            raise Fault(f"all tasks must name one model, but there are {spec.name!r} and {task.model_spec.name!r}")
        endpoint = spec.endpoint(task.model_spec.signature_name)
        if any(each.signature == endpoint.signature for each in methods):
            raise Fault(f"two tasks name the signature {endpoint.signature!r}")
        if task.method_name not in (CLASSIFY, REGRESS):
            raise Fault(f"a task's method is {CLASSIFY} or {REGRESS}, not {task.method_name!r}", Status.UNIMPLEMENTED)
        methods[endpoint] = task.method_name
    examples = _read_examples(request.input, expansion)

    def encode(*answers: Answer) -> Message:
        if len({answer.version for answer in answers}) > 1:
            raise Fault(f"a new version of {spec.name!r} took over between two tasks; try again", Status.UNAVAILABLE)
        response = api.MultiInferenceResponse()
        for (endpoint, method), answer in zip(methods.items(), answers, strict=True):
            entry = response.results.add(model_spec=_answered_by(spec, endpoint, answer))
            result = entry.classification_result if method == CLASSIFY else entry.regression_result
            _write_result(result, method, answer, len(examples))
        return response

    return Work([inference_of(endpoint, method, examples) for endpoint, method in methods.items()], encode)


def _metadata(gateway: Gateway, request: Message) -> Message:
    if set(request.metadata_field) != {_SIGNATURES}:
        raise Fault(f"metadata_field must be {[_SIGNATURES]}, but is {request.metadata_field[:5]}")
    described, signatures = _spec_of(gateway, request.model_spec).metadata()
    response = json_format.ParseDict({"model_spec": described}, api.GetModelMetadataResponse())
    response.metadata[_SIGNATURES].Pack(json_format.ParseDict(signatures, api.SignatureDefMap()))
    return response


def _status(gateway: Gateway, request: Message) -> Message:
    return json_format.ParseDict(_spec_of(gateway, request.model_spec).status(), api.GetModelStatusResponse())


def _reload_config(gateway: Gateway, request: bytes) -> NoReturn:
    raise Fault("no request can change what is served; add a version to a watched folder instead", Status.UNIMPLEMENTED)


def _spec_of(gateway: Gateway, message: Message) -> ModelSpec:
    choice = message.WhichOneof("choice")
    version = message.version.value if choice == "version" else None
    return ModelSpec(gateway, message.name, version, message.version_label if choice == "version_label" else None)


def _answered_by(spec: ModelSpec, endpoint: Endpoint, answer: Answer) -> Message:
    return {"name": spec.name, "version": {"value": answer.version}, "signature_name": endpoint.signature}


def _read_examples(message: Message, expansion: Expansion) -> Tensor:
    listed = getattr(message, message.WhichOneof("kind") or "example_list")
    return merge(listed.examples, b"".join(listed.context), expansion)


def _write_result(result: Message, method: str, answer: Answer, count: int) -> None:
    if method == REGRESS:
        for value in regressions_of(answer, count).tolist():
            result.regressions.add(value=value)
        return
    for labels, scores in zip(*(each.tolist() for each in classes_of(answer, count)), strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(labels, scores, strict=True):
            classes.add(label=label, score=score)


def _describing(kind: Message, handle: Callable[[Gateway, Message], Message]) -> Method:
    return Method(bytes, lambda gateway, data: handle(gateway, parse(kind, data, gateway.limits)))


def _running(kind: Message, handle: Callable[[Gateway, Message, Expansion], Work]) -> Method:
    """A method whose request holds its share of the budget until the call ends."""

    def handle_bytes(gateway: Gateway, data: bytes) -> Work:
        expansion = Expansion(gateway, len(data))
        try:
            work = handle(gateway, parse(kind, data, gateway.limits), expansion)
        except BaseException:
            expansion.close()
            raise
        work.release = expansion.close
        return work

    return Method(bytes, handle_bytes)


_PREDICTION, _MODEL = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService"
METHODS = {
    f"{_PREDICTION}/Predict": _running(api.PredictRequest, _predict),
    f"{_PREDICTION}/Classify": _running(api.ExamplesRequest, functools.partial(_evaluate, CLASSIFY)),
    f"{_PREDICTION}/Regress": _running(api.ExamplesRequest, functools.partial(_evaluate, REGRESS)),
    f"{_PREDICTION}/MultiInference": _running(api.MultiInferenceRequest, _multi_inference),
    f"{_PREDICTION}/GetModelMetadata": _describing(api.GetModelMetadataRequest, _metadata),
    f"{_MODEL}/GetModelStatus": _describing(api.GetModelStatusRequest, _status),
    f"{_MODEL}/HandleReloadConfigRequest": Method(bytes, _reload_config),
}
