"""A plain HTTP client, and requests in the Open Inference Protocol."""

import contextlib
import http.client
import json

import numpy as np

from dagserve_ext.wire_tensors import datatype_of


def fetch(server, path, body=None, headers=(), method=None):
    """The status, and the reply's JSON if it is that, or else its bytes. A body that is not bytes is sent as JSON."""
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, dict(headers))
        reply = connection.getresponse()
        content = reply.read()
        is_json = content and reply.getheader("content-type") == "application/json"
        return reply.status, json.loads(content) if is_json else content


def entry(name, value):
    array = np.asarray(value)
    datatype = "BYTES" if array.dtype.kind == "U" else datatype_of(name, array.dtype)
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}


def infer_body(parameters=None, **inputs):
    return {"inputs": [entry(name, value) for name, value in inputs.items()], "parameters": parameters}


def infer(server, model, parameters=None, **inputs):
    """The outputs by name as nested lists, or the status and the error."""
    status, reply = fetch(server, f"/v2/models/{model}/infer", infer_body(parameters, **inputs))
    if status != 200:
        return status, reply["error"]
    return {each["name"]: np.array(each["data"], object).reshape(each["shape"]).tolist() for each in reply["outputs"]}


def pending(step):
    """How many calls the step has admitted and not finished."""
    return step._door.entrance.pending
