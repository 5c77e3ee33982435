"""A converted model matches its source's `predict`, or the error names the layer that differs."""

import keras
import numpy as np
import pytest
from keras import layers as keras_layers

from renn_tf import RennError, convert, zoo

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3)).astype("float32")
GAIN = 0.01


def build_network(*stem, shape=(8, 8, 3), end=None):
    middle = [
        keras_layers.Conv2D(4, 3, activation="tanh", name="first"),
        keras_layers.GlobalAveragePooling2D(name="last"),
    ]
    return keras.Sequential(
        [keras.Input(shape), *stem, *middle, end or keras_layers.Dense(3, activation="softmax")]
    )


def convert_plain(source, **options):
    return convert(source, "first", "last", method="plain", **options)


class CompositeLayer(keras.Layer):
    """Has sublayers, and no **kwargs."""

    def __init__(self, filters):
        super().__init__()
        self.normalization, self.conv = keras_layers.Normalization(), keras_layers.Conv2D(filters, 1)

    def build(self, shape):
        self.normalization.build(shape), self.conv.build(shape)

    def call(self, x):
        return self.conv(self.normalization(x))


class ShiftLayer(keras.Layer):
    def __init__(self, shift=0.0, **kwargs):
        super().__init__(**kwargs)
        self.shift = shift

    def call(self, x):
        return (x - self.shift) / 100


class IncompleteConfigLayer(ShiftLayer):
    def get_config(self):
        return {"name": self.name}


def test_convert_keeps_nested_normalization_statistics(tmp_path):
    pipeline = keras_layers.Pipeline([keras_layers.RandomFlip(), keras_layers.Normalization()])
    pipeline.layers[1].adapt(PIXELS)
    source = build_network(pipeline)
    convert_plain(source).save(tmp_path / "model.keras")
    np.testing.assert_allclose(
        zoo.load(tmp_path / "model.keras")(PIXELS), source(PIXELS, training=False), atol=1e-5
    )


def test_convert_keeps_custom_layer_statistics_and_frozen_sublayer():
    composite = CompositeLayer(3)
    source = build_network(composite)
    composite.normalization.adapt(PIXELS)
    composite.conv.trainable = False
    model = convert_plain(source)
    np.testing.assert_allclose(model(PIXELS), source(PIXELS), atol=1e-5)
    assert len(model.trainable_weights) == len(source.trainable_weights) == 4


def test_convert_keeps_lambda_globals():
    source = build_network(keras_layers.Lambda(lambda x: keras.ops.tanh(x * GAIN)))
    np.testing.assert_allclose(convert_plain(source)(PIXELS), source(PIXELS), atol=1e-5)


def test_convert_accepts_layer_stochastic_at_inference():
    x = keras.Input((8, 8, 3))
    assert (
        convert_plain(
            keras.Model(x, build_network()(keras_layers.Dropout(0.5)(x, training=True)))
        ).num_classes
        == 3
    )


@pytest.mark.parametrize("method", ["plain", "renn"])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            lambda: IncompleteConfigLayer(120.0, name="invalid"),
            r"copy of layer 'invalid' \(IncompleteConfigLayer\) has a relative error",
        ),
        (
            lambda: ShiftLayer(np.ones(3, "float32"), name="invalid"),
            r"'invalid' \(ShiftLayer\) cannot be copied.*get_config",
        ),
        (
            lambda: keras_layers.MaxPooling2D(data_format="channels_first", name="invalid"),
            "'invalid' .* is channels_first",
        ),
    ],
)
def test_convert_names_layer_that_cannot_be_copied(layer, message, method):
    with pytest.raises(RennError, match=message):
        convert(
            build_network(layer(), shape=(8, 8, 8 if "channels" in message else 3)),
            "first",
            "last",
            method=method,
        )


class HubStyleClassifier(keras.Model):
    """As in keras-hub: any image size, and a preprocessor that `predict` applies outside the graph."""

    def __init__(self, preprocessor):
        x = keras.Input((None, None, 3))
        super().__init__(x, build_network(shape=(None, None, 3))(x))
        self.preprocessor = preprocessor

    def predict(self, x, *args, **kwargs):
        return super().predict(self.preprocessor(x), *args, **kwargs)


def test_convert_moves_external_preprocessor_into_encoder():
    source = HubStyleClassifier(
        keras_layers.Pipeline(
            [keras_layers.Resizing(8, 8), keras_layers.Rescaling([0.01, 0.02, 0.03], -1.0)], "pre"
        )
    )
    model = convert_plain(source)
    np.testing.assert_allclose(model(PIXELS), source.predict(PIXELS, verbose=0), atol=1e-5)
    assert model.image_shape == (8, 8, 3) and model.metadata["changes"][0].startswith("pre: became")
    with pytest.raises(RennError, match=r"'pre' resizes images to \(8, 8\)"):
        convert_plain(source, image_size=12)
    with pytest.raises(RennError, match="'root' does more than can be copied"):
        convert_plain(
            HubStyleClassifier(keras_layers.Lambda(lambda x: x**0.5 / 8, name="root")), image_size=8
        )


def test_convert_rejects_call_that_differs_from_graph():
    class InvertingModel(keras.Sequential):
        def call(self, x, training=None):
            return super().call(1 - x)

    with pytest.raises(RennError, match="its custom `call` or `predict` does more"):
        convert_plain(InvertingModel([keras.Input((8, 8, 3)), *build_network().layers]))


def test_image_size_sets_or_overrides_input_size():
    source = build_network(shape=(None, None, 3))
    with pytest.raises(RennError, match=r"any size.*image_size"):
        convert_plain(source)
    np.testing.assert_allclose(convert_plain(source, image_size=8)(PIXELS), source(PIXELS), atol=1e-5)
    assert convert_plain(build_network(), image_size=(10, 12)).image_shape == (10, 12, 3)
    fixed_size_model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras_layers.Flatten(name="first"), keras_layers.Dense(3, name="last")]
    )
    with pytest.raises(RennError, match=r"'last' \(Dense\) fails on images of \(10, 10, 3\)"):
        convert_plain(fixed_size_model, image_size=10)


def test_channels_first_default_error_names_keras_json(request):
    source = build_network()
    request.addfinalizer(lambda: keras.config.set_image_data_format("channels_last"))
    keras.config.set_image_data_format("channels_first")
    for build_model in (lambda: convert_plain(source), lambda: zoo.build("lenet", (8, 8, 1), 2)):
        with pytest.raises(RennError, match=r"keras\.json"):
            build_model()


LOGITS_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


@pytest.mark.parametrize(
    ("units", "activation", "loss", "options", "expected_spec"),
    [
        (3, "softmax", None, {}, ("probabilities", False, 3)),
        (3, "sigmoid", None, {}, ("probabilities", True, 3)),
        (3, None, None, {}, ("logits", False, 3)),
        (3, None, LOGITS_LOSS, {}, ("logits", True, 3)),
        (3, None, "mae", {}, ("values", False, 3)),
        (1, None, None, {}, ("values", False, 1)),
        (1, None, LOGITS_LOSS, {}, ("logits", False, 2)),
        (1, None, None, {"class_names": ["cat", "dog"]}, ("logits", False, 2)),
        (1, "sigmoid", None, {}, ("probabilities", False, 2)),
        (1, "sigmoid", None, {"multi_label": True}, ("probabilities", True, 1)),
        (1, "sigmoid", "mse", {}, ("values", False, 1)),
        (1, "sigmoid", "mse", {"class_names": ["cat", "dog"]}, ("probabilities", False, 2)),
        (1, "sigmoid", None, {"output_kind": "values"}, ("values", False, 1)),
    ],
)
@pytest.mark.parametrize("cast_last", [False, True])
def test_convert_infers_output_kind(units, activation, loss, options, expected_spec, cast_last):
    source = build_network(keras_layers.Rescaling(0.01), end=keras_layers.Dense(units, activation=activation))
    if cast_last:  # as Keras's mixed precision guide recommends
        source = keras.Model(
            source.inputs[0], keras_layers.Activation("linear", dtype="float32")(source.outputs[0])
        )
    if loss:
        source.compile(loss=loss)
    model, expected_scores = convert_plain(source, **options), source(PIXELS).numpy()
    assert (model.output_kind, model.multi_label, model.num_classes) == expected_spec
    if model.num_classes > units:
        expected_scores = np.hstack(
            [1 - expected_scores if activation else 0 * expected_scores, expected_scores]
        )
    np.testing.assert_allclose(model(PIXELS), expected_scores, atol=1e-5)


def test_convert_resolves_input_name_collision():
    def build_source(*names):
        stack = [keras_layers.Conv2D(2, 1, name=name) for name in names]
        return keras.Sequential(
            [keras.Input(PIXELS.shape[1:]), *stack, keras_layers.Flatten(), keras_layers.Dense(2)]
        )

    source = build_source("pixels", "features", "returned")
    model = convert(source, "pixels", "features", method="plain")
    np.testing.assert_allclose(model(PIXELS), source(PIXELS), rtol=1e-4)
    with pytest.raises(RennError, match=r"'code' has the name.*Rename"):
        convert(build_source("code", "body"), "code", "body", method="bounded")


def test_convert_rejects_logits_declared_as_probabilities():
    source = build_network(end=keras_layers.Dense(3, bias_initializer=keras.initializers.Constant(9.0)))
    with pytest.raises(RennError, match=r"gives scores from .* Use 'logits' or 'values'"):
        convert_plain(source, output_kind="probabilities")


@pytest.mark.parametrize(
    "arguments", [{"multi_label": True}, {"output_kind": "logits"}, {"output_kind": "values"}]
)
def test_convert_rejects_softmax_declared_as_other_kind(arguments):
    with pytest.raises(RennError, match="ends in a softmax"):
        convert_plain(build_network(), **arguments)
