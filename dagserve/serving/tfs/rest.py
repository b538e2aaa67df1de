"""TensorFlow Serving's REST API."""

import contextlib
import functools
import re
from typing import Any
from urllib.parse import unquote

from dagserve.serving.endpoint import Endpoint, Inference
from dagserve.serving.faults import Fault
from dagserve.serving.gateway import Gateway
from dagserve.serving.http.messages import Request, Response, Route
from dagserve.serving.json_body import parse_object
from dagserve.serving.tfs.examples import CLASSIFY, REGRESS, classes_of, inference_of, regressions_of
from dagserve.serving.tfs.expansion import Expansion
from dagserve.serving.tfs.json_examples import read_examples, write_classes
from dagserve.serving.tfs.json_predict import read_inputs, write_columns, write_rows
from dagserve.serving.tfs.model_spec import ModelSpec
from dagserve_ext.json_writer import to_json

_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
    r"(?P<verb>:predict|:classify|:regress|/metadata|)",
    re.IGNORECASE | re.ASCII,
)


def route(gateway: Gateway, path: str) -> Route | None:
    if path[:4].lower() != "/v1/":
        return None
    found = _PATH.fullmatch(path)
    if found is None:
        raise Fault(
            "a path is /v1/models/NAME, then /versions/NUMBER or /labels/LABEL if wanted, then :predict, :classify, "
            f":regress, /metadata or nothing; not {path!r}"
        )
    version, label = found["version"], found["label"]
    spec = ModelSpec(gateway, unquote(found["name"]), int(version) if version else None, label and unquote(label))
    method, handle = _VERBS[found["verb"].lower()]
    return Route(method, functools.partial(handle, spec))


async def _status(spec: ModelSpec, request: Request) -> Response:
    return Response.json(spec.status())


async def _metadata(spec: ModelSpec, request: Request) -> Response:
    described, signatures = spec.metadata()
    return Response.json({"model_spec": described, "metadata": {"signature_def": signatures}})


async def _predict(spec: ModelSpec, request: Request) -> Response:
    content, endpoint = _open(spec, request, "instances", "inputs")
    inference = Inference(endpoint, read_inputs(content, endpoint), timeout=request.timeout, checks_shapes=False)
    key, write = ("predictions", write_rows) if "instances" in content else ("outputs", write_columns)
    del content  # It is many times the size of the body, and the step may be slow.
    return Response.json({key: write((await inference.run()).outputs)})


async def _evaluate(method: str, spec: ModelSpec, request: Request) -> Response:
    content, endpoint = _open(spec, request)
    with contextlib.closing(Expansion(spec.gateway, len(request.body))) as expansion:
        examples = read_examples(content, expansion)
        del content
        answer = await inference_of(endpoint, method, examples, request.timeout).run()
    if method == CLASSIFY:
        return Response.json({"results": write_classes(*classes_of(answer, len(examples)))})
    return Response.json({"results": to_json("outputs", regressions_of(answer, len(examples)))})


def _open(spec: ModelSpec, request: Request, *tensor_keys: str) -> tuple[dict[str, Any], Endpoint]:
    content = parse_object(request.body, spec.gateway.limits, tensor_keys)
    signature = content.get("signature_name", "")
    if type(signature) is not str:
        raise Fault("'signature_name' must be a string")
    return content, spec.endpoint(signature)


_VERBS: dict[str, tuple[str, Any]] = {
    "": ("GET", _status),
    "/metadata": ("GET", _metadata),
    ":predict": ("POST", _predict),
    ":classify": ("POST", functools.partial(_evaluate, CLASSIFY)),
    ":regress": ("POST", functools.partial(_evaluate, REGRESS)),
}
