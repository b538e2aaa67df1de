"""A JSON body, within its limits."""

from typing import Any

from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import Limits
from dagserve.serving.tensors import Buffer
from dagserve_ext.json_reader import read_json

_BYTES_PER_CONTAINER = 16  # A list can be written in two bytes, and takes forty times that once parsed.


def parse_object(text: Buffer, limits: Limits, tensor_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Values under `tensor_keys` are fit only for `from_json`."""
    if len(text) > limits.max_json_bytes:
        raise Fault(
            f"the JSON is over max_json_bytes, which is {limits.max_json_bytes}; send the tensors as binary",
            Status.TOO_LARGE,
        )
    most_containers = min(limits.max_json_bytes // _BYTES_PER_CONTAINER, len(text))
    try:
        content = read_json(text, tensor_keys, most_containers)
    except OverflowError:
        raise Fault(
            f"the JSON has over {most_containers} lists and objects, which is one for every {_BYTES_PER_CONTAINER} "
            f"bytes of max_json_bytes; send the tensors flat, or as binary",
            Status.TOO_LARGE,
        ) from None
    except ValueError as cause:
        raise Fault(f"the body is not JSON in UTF-8: {cause}") from None
    if type(content) is not dict:
        raise Fault("the body must be a JSON object")
    return content
