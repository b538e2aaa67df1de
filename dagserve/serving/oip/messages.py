"""The protocol's gRPC messages, and the parts of Triton's extensions that are served."""

import numpy as np

from dagserve.serving.rpc.schema import Schema

SERVICE = "inference.GRPCInferenceService"
RAW_INPUTS, RAW_OUTPUTS = 7, 6

TYPED_FIELDS = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", np.object_),
}
"""For each datatype that has one, its field of `InferTensorContents` and the type of that field."""

_MODEL = "1 name string, 2 version string"
_PARAMETERS = "parameters {string: InferParameter}"
_CALL = f"1 model_name string, 2 model_version string, 3 id string, 4 {_PARAMETERS}"
_SPEC = "1 name string, 2 datatype string, 3 shape [int64]"
_CONFIG_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"

messages = Schema(
    "inference",
    {
        "ServerLiveRequest": "",
        "ServerLiveResponse": "1 live bool",
        "ServerReadyRequest": "",
        "ServerReadyResponse": "1 ready bool",
        "ServerMetadataRequest": "",
        "ServerMetadataResponse": "1 name string, 2 version string, 3 extensions [string]",
        "ModelReadyRequest": _MODEL,
        "ModelReadyResponse": "1 ready bool",
        "ModelMetadataRequest": _MODEL,
        "ModelMetadataResponse": """
            1 name string, 2 versions [string], 3 platform string, 4 inputs [TensorSpec], 5 outputs [TensorSpec]""",
        "TensorSpec": _SPEC,
        "InferParameter": """
            1 bool_param bool in value, 2 int64_param int64 in value, 3 string_param string in value,
            4 double_param double in value, 5 uint64_param uint64 in value""",
        "InferTensorContents": """
            1 bool_contents [bool], 2 int_contents [int32], 3 int64_contents [int64], 4 uint_contents [uint32],
            5 uint64_contents [uint64], 6 fp32_contents [float], 7 fp64_contents [double], 8 bytes_contents [bytes]""",
        "InferTensor": f"{_SPEC}, 4 {_PARAMETERS}, 5 contents InferTensorContents",
        "WantedOutput": f"1 name string, 2 {_PARAMETERS}",
        "ModelInferRequest": f"""
            {_CALL}, 5 inputs [InferTensor], 6 outputs [WantedOutput], {RAW_INPUTS} raw_input_contents [bytes]""",
        "ModelInferResponse": f"{_CALL}, 5 outputs [InferTensor], {RAW_OUTPUTS} raw_output_contents [bytes]",
        "Identified": "3 id string",  # Of a request, only what a failure's reply needs.
        "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
        "ModelConfigRequest": _MODEL,
        "ModelConfigResponse": "1 config ModelConfig",
        "ModelConfig": """
            1 name string, 2 platform string, 4 max_batch_size int32, 5 input [Input], 6 output [Output],
            17 backend string""",
        "ModelConfig.Input": "1 name string, 2 data_type DataType, 4 dims [int64], 8 optional bool",
        "ModelConfig.Output": "1 name string, 2 data_type DataType, 3 dims [int64]",
        "RepositoryIndexRequest": "1 repository_name string, 2 ready bool",
        "RepositoryIndexResponse": "1 models [Entry]",
        "RepositoryIndexResponse.Entry": f"{_MODEL}, 3 state string",
    },
    {"DataType": {f"TYPE_{name}": number for number, name in enumerate(_CONFIG_TYPES.split())}},
)
