"""The parts of the two servers' configuration files that matter here. Both are text protobufs."""

import difflib
import re
from pathlib import Path
from typing import Any

from dagserve.backends.formats import decode_text
from dagserve.errors import ModelError, import_extra

_text_format = import_extra("google.protobuf.text_format", "serve")

from dagserve.serving.rpc.schema import Message, Schema  # noqa: E402

_STRING_OR_COMMENT = r""""(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|#.*"""
_LIST_WITHOUT_COLON = re.compile(rf"({_STRING_OR_COMMENT})|(?<=\w)(?=(?:\s|#.*+)*+\[)")
_NAME_OR_BRACE = re.compile(rf"{_STRING_OR_COMMENT}|\b(\w++)(?=(?:\s|#.*+)*+[:{{<\[])|([{{<])|([}}>])")
# Text names its fields, so these numbers mean nothing.
SCHEMA = Schema(
    "dagserve.repository",
    {
        "Anything": "",
        "Policy": "1 latest Latest in choice, 2 all Anything in choice, 3 specific Specific in choice",
        "Latest": "1 num_versions uint32",
        "Specific": "1 versions [int64]",
        "Server": "1 model_config_list Models",
        "Models": "1 config [Model]",
        "Model": """1 name string, 2 base_path string, 3 model_version_policy Policy,
            4 version_labels {string: int64}""",
        "Triton": """1 platform string, 2 backend string, 3 default_model_filename string, 4 max_batch_size int32,
            5 input [Tensor], 6 output [Tensor], 7 dynamic_batching Batching, 8 instance_group [Instances],
            9 version_policy Policy, 10 parameters {string: Parameter}, 11 model_transaction_policy Transactions,
            12 ensemble_scheduling Anything, 13 sequence_batching Anything, 14 batch_input [Anything],
            15 batch_output [Anything], 16 model_repository_agents Anything, 17 runtime string,
            18 cc_model_filenames [Anything]""",
        "Tensor": """1 name string, 2 dims [int64], 3 reshape Reshape, 4 optional bool, 5 allow_ragged_batch bool,
            6 is_shape_tensor bool, 7 is_non_linear_format_io bool""",
        "Reshape": "1 shape [int64]",
        "Batching": "1 max_queue_delay_microseconds uint64",
        "Instances": "1 kind Kind, 2 count int32, 3 gpus [int32], 4 passive bool",
        "Parameter": "1 string_value string",
        "Transactions": "1 decoupled bool",
    },
    {"Kind": {"KIND_AUTO": 0, "KIND_GPU": 1, "KIND_CPU": 2, "KIND_MODEL": 3}},
)
# By message, the servers' other fields. They change no answer, or have nothing like them here.
IGNORED = {
    "Server": "custom_model_config",
    "Model": "model_type model_platform logging_config",
    "Triton": "name optimization metric_tags model_warmup model_operations response_cache model_metrics",
    "Tensor": "data_type format label_filename",
    "Batching": """preferred_batch_size preserve_ordering priority_levels default_priority_level default_queue_policy
        priority_queue_policy""",
    "Instances": "name rate_limiter secondary_devices profile host_policy",
}


def read_text_message(path: Path, message: Message) -> Message:
    # Protobuf skips a list of unknown messages only after a colon, which Triton's files mostly leave out.
    text = _LIST_WITHOUT_COLON.sub(lambda found: found[1] or ":", decode_text(path.read_bytes()))
    try:
        _text_format.Parse(text, message, allow_unknown_field=True)
    except (_text_format.ParseError, RecursionError) as cause:
        raise ModelError(f"cannot read {path}: {cause}") from None
    _refuse_unknown_fields(path, text, message.DESCRIPTOR)
    return message


def _refuse_unknown_fields(path: Path, text: str, root: Any) -> None:
    """Protobuf skips all or none of them, and a misspelt version policy would serve the wrong version."""
    inside, about_to_open = [root], None  # Descriptors, or None for a message whose content is of no concern.
    for token in _NAME_OR_BRACE.finditer(text):
        name, opens, closes = token.groups()
        if opens:
            inside.append(about_to_open)
        elif closes:
            about_to_open = inside.pop()  # The next in a list is of the same type.
        elif name:
            kind, about_to_open = inside[-1], None
            if kind is None or kind.name == "Anything":
                continue
            known = [*kind.fields_by_name, *IGNORED.get(kind.name, "").split()]
            if name in kind.fields_by_name:
                about_to_open = kind.fields_by_name[name].message_type
            elif name not in known:
                line = text.count("\n", 0, token.start()) + 1
                advice = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
                raise ModelError(f"cannot read {path}: line {line} has the unknown field {name}{advice}")


def version_settings(path: Path, policy: Message) -> dict[str, Any]:
    if numbers := sorted(policy.specific.versions):
        return {"version": numbers[-1], "serve_versions": numbers}
    if policy.HasField("specific"):
        raise ModelError(f"a specific version policy in {path} names no version")
    return {"serve_versions": "all" if policy.HasField("all") else policy.latest.num_versions or 1}
