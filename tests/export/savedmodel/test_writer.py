import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow_serving.apis import prediction_log_pb2

from renn_tf import SplitModel, export
from renn_tf.client import wire
from renn_tf.client.local_processor import Servable
from renn_tf.errors import RennError
from renn_tf.export.savedmodel import write_saved_model, writer
from renn_tf.methods.masked.model import MaskedModel
from renn_tf.models.protocol import Protocol, Round
from tests.server_helpers import get_tiny_bundle, strip_receipts


def make_stub_model(function):
    features = keras.Input((2, 3))
    layer = keras.layers.Lambda(function, output_shape=(2, 3))
    round_spec = Round(
        None, keras.Model(features, layer(features)), {"features": [1, 2, 3], "processed": [1, 2, 3]}
    )
    return types.SimpleNamespace(servers=1, encoding="numbers", protocol=lambda: Protocol([round_spec], None))


def test_saved_model_runs_in_python_loader():
    tiny = get_tiny_bundle()
    loaded = tf.saved_model.load(str(tiny.manifest.saved_model))
    result = loaded.signatures["serving_default"](features=tf.constant(tiny.make_features(2)))
    np.testing.assert_allclose(
        result["features"], tiny.model.processor(tiny.make_features(2)), rtol=1e-4, atol=1e-3
    )


def test_signatures_have_dynamic_batch_axis():
    for signature in Servable(get_tiny_bundle().manifest.saved_model).signatures.values():
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert [dim.size < 0 for dim in tensor.tensor_shape.dim] in ([True], [True, False, False])


def test_warm_up_records_parse_and_replay():
    tiny = get_tiny_bundle()
    directory = tiny.manifest.saved_model
    servable, seen = Servable(directory), []
    for record in tf.data.TFRecordDataset(str(directory / "assets.extra/tf_serving_warmup_requests")):
        log = prediction_log_pb2.PredictionLog.FromString(record.numpy())
        log.DiscardUnknownFields()
        assert log.ByteSize() == len(record.numpy())
        signature = log.predict_log.request.model_spec.signature_name
        ((name, tensor),) = log.predict_log.request.inputs.items()
        assert tensor.dtype == servable.signatures[signature].inputs[name].dtype
        result = servable.run(signature, tf.make_ndarray(tensor))
        if signature == "bytes":
            seen.append(result[0][2])
            result = wire.unpack_rows(strip_receipts(result), tiny.manifest.version, (3, 4))
        else:
            seen.append(signature)
            np.testing.assert_array_equal(
                tf.make_ndarray(tensor), tiny.make_features(1)
            )  # noise, not a feature
        assert np.isfinite(result).all()
    assert seen == ["serving_default", 0, 1, 2]


def test_write_saved_model_is_atomic(tmp_path, monkeypatch):
    model = make_stub_model(keras.ops.negative)
    first = write_saved_model(model, tmp_path, "tiny", 1).directory
    with pytest.raises(RennError, match="never changes"):
        write_saved_model(model, tmp_path, "tiny", 1)

    def interrupt(*_):
        assert not (tmp_path / "tiny/2").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "_write_warm_up", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_saved_model(model, tmp_path, "tiny", 2)
    assert list((tmp_path / "tiny").iterdir()) == [first]


def test_write_saved_model_rejects_disallowed_op_and_invalid_name(tmp_path):
    with pytest.raises(RennError, match="RandomUniform"):
        write_saved_model(make_stub_model(lambda x: x + tf.random.uniform(())), tmp_path, "tiny", 1)
    with pytest.raises(RennError, match="`name` must be"):
        write_saved_model(make_stub_model(keras.ops.negative), tmp_path, "../tiny", 1)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def discard_deferred_variables():
    """Empty Keras's queue of uninitialized variables, which the next model build would allocate."""
    yield
    global_state.set_global_attribute("uninitialized_variables", [])


@pytest.mark.usefixtures("discard_deferred_variables")
@pytest.mark.parametrize("model_class", [SplitModel, MaskedModel])
def test_save_bundle_rejects_oversized_processor_without_reading_weights(model_class, tmp_path):
    size = 2**15
    with keras.StatelessScope(initialize_variables=False):  # so the 4 GiB kernel is never allocated
        extractor = keras.Sequential([keras.Input((128, 256, 1)), keras.layers.Flatten()])
        processor = keras.Sequential([keras.Input((1, size)), keras.layers.Dense(size, use_bias=False)])
        head = keras.Sequential([keras.Input((size,)), keras.layers.Softmax()])
        model = model_class(extractor, processor, head, method="plain", needs_training=False)
    with pytest.raises(RennError, match="weight_bytes=4,294,967,296"):
        export.save_bundle(model, tmp_path / "bundle", trust_server=True)
    assert not any(tmp_path.iterdir())
