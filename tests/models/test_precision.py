from renn_tf.models import copy_as_float32
from tests.models.factories import build_small_model


def test_copy_as_float32_preserves_metadata():
    model = build_small_model("plain")
    model.metadata["source"] = {"dtype": "float16", "columns": [{"dtype": "float64"}]}
    assert copy_as_float32(model).metadata == model.metadata
