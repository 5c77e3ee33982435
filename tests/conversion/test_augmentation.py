"""Keras's augmentation layers convert to their inference behavior."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers as keras_layers

from renn_tf import RennError, convert, export, zoo
from renn_tf._utils.internals import list_sublayers
from renn_tf.client import Client
from renn_tf.conversion.augmentation import is_augmentation

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 12, 3)).astype("float32")
# A value for each argument that some layer requires.
REQUIRED_ARGUMENTS = {"factor": 0.3, "height_factor": 0.3, "width_factor": 0.3, "height": 4, "width": 4}
ARGUMENT_OVERRIDES = {"RandomPosterization": {"factor": 4}, "MaxNumBoundingBoxes": {"max_number": 2}}


def iterate_image_layers():
    """Yield an instance of each Keras image layer, so that a new Keras release's layers are tested too."""
    for name, layer_class in inspect.getmembers(keras_layers, inspect.isclass):
        if ".image_preprocessing." in layer_class.__module__:
            parameters = inspect.signature(layer_class.__init__).parameters
            required_names = [
                key for key, parameter in parameters.items() if parameter.default is parameter.empty
            ]
            yield layer_class(
                **ARGUMENT_OVERRIDES.get(name)
                or {key: REQUIRED_ARGUMENTS[key] for key in required_names if key in REQUIRED_ARGUMENTS}
            )


def build_network(*stem, middle=(), pool=keras_layers.GlobalAveragePooling2D):
    """Build a functional model, which unlike a Sequential model records each call's arguments."""
    image = x = keras.Input(PIXELS.shape[1:])
    first = keras_layers.Conv2D(4, 3, activation="tanh", name="first")
    head = [keras_layers.Conv2D(4, 1), pool(name="last"), keras_layers.Dense(3, activation="softmax")]
    for layer in (*stem, keras_layers.Rescaling(1 / 255), first, *middle, *head):
        x = layer(x)
    return keras.Model(image, x)


def filter_augmentation(layers):
    return [layer for layer in layers if is_augmentation(layer)]


def test_is_augmentation_matches_identity_at_inference():
    image_layers = list(iterate_image_layers())
    assert len(filter_augmentation(image_layers)) >= 25
    for layer in image_layers:
        result = layer(PIXELS * 0.5, training=False).numpy()
        is_identity = result.shape == PIXELS.shape and np.array_equal(result, PIXELS * 0.5)
        if not isinstance(layer, keras_layers.RandomCrop | keras_layers.MaxNumBoundingBoxes):
            assert is_augmentation(layer) == is_identity, layer


def test_convert_replaces_nested_augmentation_and_matches_predict():
    # Keras itself cannot put an Equalization into a model.
    image_layers = [
        layer
        for layer in filter_augmentation(iterate_image_layers())
        if not isinstance(layer, keras_layers.Equalization)
    ]
    pipeline = keras_layers.Pipeline(
        [keras_layers.RandomFlip(), keras_layers.Pipeline([keras_layers.RandomInvert()])]
    )
    source = build_network(*image_layers[::2], keras.Sequential([*image_layers[1::2], pipeline]))
    model = convert(source, "first", "last", method="plain")
    assert not filter_augmentation(list_sublayers(model))
    expected = source(PIXELS, training=False)
    for training in (False, True):
        np.testing.assert_allclose(model(PIXELS, training=training), expected, atol=1e-5)
    assert sum("no longer augments" in line for line in model.metadata["changes"]) == len(image_layers) + 2


@pytest.mark.parametrize("method", ["on_device", "masked", "noisy", "extra_layers", "renn", "bounded"])
def test_methods_accept_augmentation_before_and_between_cuts(method):
    stem = keras_layers.Pipeline([keras_layers.RandomCrop(6, 6), keras_layers.RandomFlip()])
    source = build_network(
        stem, middle=[keras_layers.RandomTranslation(0.2, 0.2), keras_layers.GaussianNoise(1.0)]
    )
    cuts = () if method == "on_device" else ("first", "last")
    model = convert(source, *cuts, method=method)
    assert not filter_augmentation(list_sublayers(model))
    np.testing.assert_allclose(np.sum(model(PIXELS), axis=1), 1, rtol=1e-5)


def test_convert_keeps_layers_active_at_inference():
    source = build_network(
        keras_layers.AutoContrast(), keras_layers.CenterCrop(6, 6), keras_layers.RandomFlip()
    )
    model = convert(source, "first", "last", method="plain")
    np.testing.assert_allclose(model(PIXELS * 0.5), source(PIXELS * 0.5, training=False), atol=1e-5)


@pytest.mark.slow
def test_required_random_crop_becomes_exportable_center_crop(tmp_path):
    source = build_network(keras_layers.RandomCrop(4, 4, name="crop"), pool=keras_layers.Flatten)
    model = convert(source, "first", "last", method="masked")
    assert "crop: became a center crop" in model.metadata["changes"][0]

    center_crop = keras.ops.image.resize(PIXELS[:, :, 2:10], (4, 4))
    expected = keras.Model(source.get_layer("crop").output, source.output)(center_crop)
    model.save(tmp_path / "model.keras")
    export.save_bundle(zoo.load(tmp_path / "model.keras"), tmp_path / "bundle")
    np.testing.assert_allclose(Client(tmp_path / "bundle").predict(PIXELS), expected, atol=2e-3)


def test_convert_replaces_augmentation_in_preprocess():
    source = build_network()
    preprocess = keras_layers.Pipeline([keras_layers.RandomFlip(), keras_layers.Rescaling(0.5)])
    model = convert(source, "first", "last", method="plain", preprocess=preprocess)
    assert not filter_augmentation(list_sublayers(model))
    np.testing.assert_allclose(model(PIXELS), source(PIXELS * 0.5), atol=1e-5)


def test_convert_rejects_preprocess_that_resizes():
    with pytest.raises(RennError, match="`preprocess` must preserve the image shape"):
        convert(build_network(), "first", "last", method="plain", preprocess=keras_layers.Resizing(4, 4))


def test_convert_names_layer_with_wrong_declared_shape():
    class WrongShapeLayer(keras.Layer):
        def call(self, x):
            return x

        def compute_output_shape(self, shape):
            return (None, 4, 4, 3)

    with pytest.raises(
        RennError, match=r"'invalid' .* declares an output of \(4, 4, 3\), but returns \(8, 12, 3\)"
    ):
        convert(build_network(WrongShapeLayer(name="invalid")), "first", "last", method="plain")
