"""TF Serving's messages for a prediction. `serving.proto` defines them, and says how to generate the code."""

import numpy as np

from renn_tf.client.protos.serving_pb2 import (
    DT_FLOAT,
    DT_STRING,
    ModelSpec,
    PredictionLog,
    PredictRequest,
    PredictResponse,
    Tensor,
)

__all__ = [
    "DT_FLOAT",
    "DT_STRING",
    "SERVICE",
    "PredictRequest",
    "PredictResponse",
    "PredictionLog",
    "Tensor",
    "fill_tensor",
    "make_model_spec",
    "make_predict_request",
]

SERVICE = "tensorflow.serving.PredictionService"


def fill_tensor(tensor: Tensor, values: list[bytes] | np.ndarray) -> None:
    """Write a list of byte strings, or a float32 array, into an empty tensor."""
    if isinstance(values, list):
        tensor.dtype = DT_STRING
        tensor.tensor_shape.dim.add(size=len(values))
        tensor.string_val.extend(values)
    else:
        tensor.dtype = DT_FLOAT
        for size in values.shape:
            tensor.tensor_shape.dim.add(size=size)
        tensor.float_val.extend(values.ravel().tolist())  # as TF Serving replies by default


def make_model_spec(name: str, version: int, signature: str) -> ModelSpec:
    """Return the `ModelSpec` for one signature of one version."""
    return ModelSpec(name=name, version=ModelSpec.Version(value=version), signature_name=signature)


def make_predict_request(
    name: str, version: int, signature: str, input_name: str, values: list[bytes] | np.ndarray
) -> PredictRequest:
    """Return a request with one input, pinned to a version."""
    request = PredictRequest(model_spec=make_model_spec(name, version, signature))
    fill_tensor(request.inputs[input_name], values)
    return request
