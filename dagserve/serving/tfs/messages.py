"""The fields of TensorFlow Serving's messages that are read or written here.

A message that is only passed on is declared as `bytes`, which is the same on the wire.
"""

from dagserve.backends.tensorflow.dtypes import BY_NUMBER, UNKNOWN
from dagserve.serving.rpc.schema import Schema

# The numbers of fields that are handled without protobuf: Predict's tensors, and the entries of any map.
INPUTS, OUTPUTS = 2, 1
MAP_KEY, MAP_VALUE = 1, 2

core = Schema(
    "tensorflow",
    {
        "TensorShapeProto": "2 dim [Dim], 3 unknown_rank bool",
        "TensorShapeProto.Dim": "1 size int64, 2 name string",
        "TensorProto": """1 dtype DataType, 2 tensor_shape TensorShapeProto, 4 tensor_content bytes,
            5 float_val [float], 6 double_val [double], 7 int_val [int32], 8 string_val [bytes],
            9 scomplex_val [float], 10 int64_val [int64], 11 bool_val [bool], 12 dcomplex_val [double],
            13 half_val [int32], 16 uint32_val [uint32], 17 uint64_val [uint64]""",
        "TensorInfo": "1 name string, 2 dtype DataType, 3 tensor_shape TensorShapeProto",
        "SignatureDef": """1 inputs {string: TensorInfo}, 2 outputs {string: TensorInfo}, 3 method_name string,
            4 defaults {string: TensorProto}""",
    },
    {"DataType": {UNKNOWN: 0} | {each.name: each.number for each in BY_NUMBER.values()}},
)
TENSOR_FIELDS = {field.name: field.number for field in core.TensorProto.DESCRIPTOR.fields}
api = Schema(
    "tensorflow.serving",
    {
        "ModelSpec": """1 name string, 2 version google.protobuf.Int64Value in choice,
            4 version_label string in choice, 3 signature_name string""",
        "PredictRequest": "1 model_spec ModelSpec, 2 inputs {string: TensorProto}, 3 output_filter [string]",
        "PredictResponse": "2 model_spec ModelSpec",
        "Input": "1 example_list ExampleList in kind, 2 example_list_with_context ExampleList in kind",
        "ExampleList": "1 examples [bytes], 2 context [bytes]",  # A message may come in pieces, which merge.
        "ExamplesRequest": "1 model_spec ModelSpec, 2 input Input",  # For Classify and Regress alike.
        "Class": "1 label string, 2 score float",
        "Classifications": "1 classes [Class]",
        "ClassificationResult": "1 classifications [Classifications]",
        "ClassificationResponse": "1 result ClassificationResult, 2 model_spec ModelSpec",
        "Regression": "1 value float",
        "RegressionResult": "1 regressions [Regression]",
        "RegressionResponse": "1 result RegressionResult, 2 model_spec ModelSpec",
        "InferenceTask": "1 model_spec ModelSpec, 2 method_name string",
        "InferenceResult": """1 model_spec ModelSpec, 2 classification_result ClassificationResult in result,
            3 regression_result RegressionResult in result""",
        "MultiInferenceRequest": "1 tasks [InferenceTask], 2 input Input",
        "MultiInferenceResponse": "1 results [InferenceResult]",
        "SignatureDefMap": "1 signature_def {string: SignatureDef}",
        "GetModelMetadataRequest": "1 model_spec ModelSpec, 2 metadata_field [string]",
        "GetModelMetadataResponse": "1 model_spec ModelSpec, 2 metadata {string: google.protobuf.Any}",
        "GetModelStatusRequest": "1 model_spec ModelSpec",
        "StatusProto": "1 error_code Code, 2 error_message string",
        "ModelVersionStatus": "1 version int64, 2 state State, 3 status StatusProto",
        "GetModelStatusResponse": "1 model_version_status [ModelVersionStatus]",
    },
    {
        "StatusProto.Code": {"OK": 0},
        "ModelVersionStatus.State": {"UNKNOWN": 0, "AVAILABLE": 30, "UNLOADING": 40, "END": 50},
    },
    uses=[core],
)
