import keras
import numpy as np
import pytest
from keras import layers

from renn_tf import RennError, convert, costs, export, facts, zoo
from renn_tf.client import Client
from tests.models.factories import IMAGE_SHAPE, build_small_model, make_random_images


def build_sequential_model(*middle):
    return keras.Sequential(
        [
            keras.Input(IMAGE_SHAPE),
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, activation="relu"),
            *middle,
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, activation="softmax"),
        ]
    )


class IncompleteConfigLayer(keras.Layer):
    """Its config omits `factor`, so a clone computes a different function."""

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name}


@keras.saving.register_keras_serializable(package="tests")
class SubclassedModel(keras.Model):
    def __init__(self, classes, **kwargs):
        super().__init__(**kwargs)
        self.conv = layers.Conv2D(4, 3)
        self.dense = layers.Dense(classes, activation="softmax")

    def build(self, input_shape):
        self.conv.build(input_shape)
        self.dense.build((None, 4))

    def call(self, images):
        return self.dense(keras.ops.mean(self.conv(images / 255), axis=(1, 2)))

    def get_config(self):
        return {"name": self.name, "classes": self.dense.units}


class UnserializableModel(SubclassedModel):
    def get_config(self):
        raise NotImplementedError


class DoublingModel(keras.Model):
    def call(self, images, training=None, mask=None):
        return super().call(images * 2, training=training)


def build_by_calling(model):
    model(make_random_images(1))
    return model


def build_model_with_custom_call():
    inner = build_sequential_model()
    return DoublingModel(inner.inputs[0], inner.outputs[0])


def run_protocol(model, images):
    protocol = model.protocol()
    assert protocol.rounds == []
    return protocol.decode(keras.ops.convert_to_tensor(images))


def test_on_device_model_declares_nothing_sent():
    model = convert(build_sequential_model(), method="on_device")
    assert (model.rounds, model.servers, model.entropy_size, model.needs_training) == (0, 0, 0, False)
    assert model.guarantee() == facts.make_on_device_guarantee() and "Nothing is sent" in model.protection()
    assert costs.measure(model).request_bytes == 0
    assert model.feature_shape == (4,)  # the input of the output layer


@pytest.mark.parametrize(
    "build_source",
    [build_sequential_model, lambda: build_by_calling(SubclassedModel(3))],
    ids=["sequential", "subclassed"],
)
def test_converted_copy_matches_source_after_reload(build_source, tmp_path):
    source = build_source()
    model = convert(source, method="on_device", image_fit=facts.ImageFit(0.875, "bicubic"))
    assert not [line for line in model.metadata["changes"] if "shared" in line]
    assert not {id(weight) for weight in model.weights} & {id(weight) for weight in source.weights}
    model.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    assert loaded.image_fit == facts.ImageFit(0.875, "bicubic")
    np.testing.assert_allclose(
        run_protocol(loaded, make_random_images(3)), source(make_random_images(3)), atol=1e-6
    )


@pytest.mark.parametrize(
    "build_source",
    [
        lambda: build_sequential_model(IncompleteConfigLayer(9.0)),
        lambda: build_by_calling(UnserializableModel(3)),
    ],
)
def test_uncopyable_model_converts_exactly_and_cannot_be_saved(build_source, tmp_path):
    source = build_source()
    model = convert(source, method="on_device")
    np.testing.assert_allclose(
        run_protocol(model, make_random_images(3)), source(make_random_images(3)), atol=1e-6
    )
    assert "shared with the source" in model.metadata["changes"][-1]
    (tmp_path / "model.keras").write_bytes(b"existing")
    with pytest.raises(RennError, match="cannot be saved"):
        model.save(tmp_path / "model.keras")
    assert (tmp_path / "model.keras").read_bytes() == b"existing"


@pytest.mark.slow
def test_uncopyable_subclassed_model_exports(tmp_path):
    source = build_by_calling(UnserializableModel(3))
    export.save_bundle(convert(source, method="on_device"), tmp_path / "bundle")
    np.testing.assert_allclose(
        Client(tmp_path / "bundle").predict(make_random_images(3)), source(make_random_images(3)), atol=1e-5
    )


def test_convert_keeps_custom_call_of_functional_model():
    source = build_model_with_custom_call()
    model = convert(source, method="on_device")
    np.testing.assert_allclose(
        run_protocol(model, make_random_images(3)), source(make_random_images(3)), atol=1e-6
    )


def test_convert_accepts_network_without_valid_cut():
    source = keras.Sequential([keras.Input(IMAGE_SHAPE), layers.GlobalAveragePooling2D()])
    model = convert(source, method="on_device", output_kind="values")
    np.testing.assert_allclose(
        run_protocol(model, make_random_images(2)), source(make_random_images(2)), rtol=1e-6
    )


def test_zoo_architecture_builds_on_device():
    model = build_small_model("on_device")
    assert model.needs_training and run_protocol(model, make_random_images(2)).shape == (2, 4)


def test_on_device_rejects_inapplicable_arguments():
    with pytest.raises(RennError, match="has no cuts"):
        convert(build_sequential_model(layers.ReLU(name="relu")), "relu", method="on_device")
    with pytest.raises(RennError, match="no option 'd'"):
        convert(build_sequential_model(), method="on_device", d=3)
    with pytest.raises(RennError, match="no choice of `cut`"):
        build_small_model("on_device", cut="thin")


def test_convert_rejects_unbuilt_model():
    with pytest.raises(RennError, match="has no weights yet"):
        convert(SubclassedModel(3), method="on_device")
