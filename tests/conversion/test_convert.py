import keras
import numpy as np
import pytest
from keras import layers as keras_layers

from renn_tf import RennError, convert, layers, register_rule, rotations
from renn_tf.conversion import rules
from renn_tf.testing import assert_equivariant
from tests.models.factories import make_seeded_entropy

IMAGES = np.random.default_rng(0).uniform(0, 1, (3, 12, 12, 3)).astype("float32")


def build_sequential_model(*middle):
    first, last = (
        keras_layers.Conv2D(4, 3, activation="relu", name="first"),
        keras_layers.Flatten(name="last"),
    )
    return keras.Sequential(
        [
            keras.Input((12, 12, 3)),
            first,
            *middle,
            last,
            keras_layers.Dense(3, activation="softmax", name="out"),
        ]
    )


def build_branched_model():
    """Build a model with nested models, a shared layer, operators and several convolution types."""
    x = keras.Input((6, 6, 4))
    shared = keras_layers.Conv2D(4, 1, name="shared")
    left = keras_layers.ReLU(6.0)(
        keras_layers.BatchNormalization(name="norm")(keras_layers.SeparableConv2D(4, 3, padding="same")(x))
    )
    right = keras_layers.LeakyReLU(name="leaky")(
        shared(shared(keras_layers.DepthwiseConv2D(3, padding="same")(x)))
    )
    inner = keras.Model(x, keras_layers.Concatenate(axis=3, name="join")([left + x, right]), name="inner")
    tail = keras.Sequential(
        [keras_layers.Conv2D(4, 3, groups=2, activation="relu", name="grouped"), keras_layers.Dropout(0.1)],
        name="tail",
    )
    image = keras.Input((12, 12, 3))
    y = keras_layers.Normalization(mean=0.5, variance=0.1)(image) * 2.0
    y = keras_layers.MaxPooling2D(name="stem")(
        keras_layers.Conv2D(4, 3, padding="same", activation="tanh")(y)
    )
    y = keras_layers.GlobalMaxPooling2D(name="pool")(tail(inner(y)))
    model = keras.Model(image, keras_layers.Dense(3, activation="sigmoid", name="out")(y))
    rng = np.random.default_rng(1)
    model.set_weights([weight + rng.uniform(0, 0.1, weight.shape) for weight in model.get_weights()])
    return model


@pytest.mark.parametrize(
    "cuts", [("stem", "pool"), ("inner", "out"), ("join", "tail/grouped"), ("pool", "out")]
)
def test_plain_conversion_matches_source(cuts):
    source = build_branched_model()
    np.testing.assert_allclose(convert(source, *cuts, method="plain")(IMAGES), source(IMAGES), atol=1e-5)


def test_convert_copies_branch_weights_and_lists_changes():
    source = build_branched_model()
    model = convert(source, "stem", "pool", d=4)
    for training in (True, False):
        assert_equivariant(model.processor, training=training)
    inner = source.get_layer("inner")
    np.testing.assert_array_equal(
        model.processor.get_layer("inner_shared").kernel, inner.get_layer("shared").kernel
    )
    np.testing.assert_array_equal(
        model.processor.get_layer("inner_norm").gamma, inner.get_layer("norm").gamma
    )
    np.testing.assert_array_equal(model.head.get_layer("out").bias, source.get_layer("out").bias)
    changes = "\n".join(model.metadata["changes"])
    for line in (
        "shared: dropped its bias",
        "norm: dropped its beta",
        "grouped: relu became",
        "signed block",
    ):
        assert line in changes
    assert model.multi_label and model(IMAGES).shape == (3, 3)


def test_conversion_and_training_leave_source_unchanged(eager):
    source = build_sequential_model(
        keras_layers.Conv2D(4, 3), keras_layers.BatchNormalization(), keras_layers.ReLU()
    )
    config, weights, scores = source.to_json(), source.get_weights(), source(IMAGES)
    model = convert(source, "first", "out")
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(IMAGES, np.arange(3), verbose=0)
    assert source.to_json() == config
    assert all(map(np.array_equal, source.get_weights(), weights, strict=True))
    np.testing.assert_array_equal(source(IMAGES), scores)
    np.testing.assert_allclose(
        np.sum(model(IMAGES), 1), 1, rtol=1e-5
    )  # the fused softmax moved to the decoder


@pytest.mark.slow
@pytest.mark.parametrize("method", ["renn", "bounded", "noisy", "extra_layers"])
@pytest.mark.parametrize("encoder_until", ["first", "last"])
def test_methods_accept_feature_map_or_vector(method, encoder_until):
    model = convert(
        build_sequential_model(keras_layers.AveragePooling2D(5)), encoder_until, "out", method=method
    )
    for training in (True, False):
        np.testing.assert_allclose(np.sum(model(IMAGES, training=training), 1), 1, rtol=1e-5)


def test_convert_prepends_preprocess_to_encoder():
    source = build_sequential_model(keras_layers.Conv2D(2, 3, trainable=False, name="frozen"))
    model = convert(source, "first", "last", method="plain", preprocess=keras_layers.Rescaling(1 / 255))
    np.testing.assert_allclose(model(IMAGES * 255), source(IMAGES), atol=1e-5)


def test_convert_keeps_layers_frozen():
    source = build_sequential_model(keras_layers.Conv2D(2, 3, trainable=False, name="frozen"))
    model = convert(source, "first", "last")
    assert not model.processor.get_layer("frozen").trainable
    assert "frozen: stays frozen" in model.metadata["changes"][-1]


def test_convert_accepts_source_without_channel_axis():
    source = keras.Sequential(
        [keras.Input((12, 12)), keras_layers.Flatten(name="a"), keras_layers.Dense(3, name="b")]
    )
    model, grayscale = convert(source, "a", "b", method="plain"), IMAGES[..., 0]
    assert model.image_shape == (12, 12, 1)
    for images in (grayscale, grayscale[..., None]):
        np.testing.assert_allclose(model(images), source(grayscale), atol=1e-5)


def test_with_d_and_encode_pack_keep_normalization_without_augmentation():
    normalization = keras_layers.Normalization()
    normalization.adapt(IMAGES)
    source = keras.Sequential(
        [keras.Input((12, 12, 3)), normalization, keras_layers.RandomRotation(0.4), build_sequential_model()]
    )
    model = convert(source, "first", "last")
    expected = model.extractor(IMAGES, training=False)
    np.testing.assert_allclose(model.with_d(2).extractor(IMAGES, training=False), expected, atol=1e-5)
    components = rotations.unrotate(*model.encode_pack(IMAGES, make_seeded_entropy(1, model.entropy_size)))
    np.testing.assert_allclose(components[0], np.reshape(expected, (3, -1)), atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [
        keras_layers.LayerNormalization(axis=1, name="unsupported"),
        keras_layers.Rescaling(2.0, 1.0, name="unsupported"),
        keras_layers.Activation("tanh", name="unsupported"),
        keras_layers.Conv2D(2, 1, activation="sigmoid", name="unsupported"),
        keras_layers.Lambda(lambda x: x + 1, name="unsupported"),
        keras_layers.BatchNormalization(axis=1, name="unsupported"),
    ],
)
def test_unsupported_layer_error_suggests_valid_cuts(layer):
    with pytest.raises(
        RennError, match=r"'unsupported' .* no equivariant form.*cut after 'last' and 'out' instead"
    ):
        convert(build_sequential_model(layer), "first", "last")
    assert convert(build_sequential_model(layer), "unsupported", "last").d == 3


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        (("stem", "norm"), r"'inner/norm': a skip connection.*'stem' \(before it\); 'inner/join'"),
        (("steem", "pool"), "no layer named 'steem'. Similar names: stem"),
        (("pool", "stem"), "must come after"),
        (("stem", "stem"), "must come after"),
        (("stem", "shared"), "called more than once"),
    ],
)
def test_convert_rejects_invalid_cuts(cuts, message):
    with pytest.raises(RennError, match=message):
        convert(build_branched_model(), *cuts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d": 1}, "from 2 to 16"),
        ({"method": "ren"}, "Did you mean 'renn'"),
        ({"bits": 8}, "no option 'bits'"),
        ({"counterparts": "bank"}, "generated, images"),
        ({"method": "bounded", "bits": 0}, "positive number"),
        ({"method": "bounded", "bits": 100, "code_size": 2}, "Increase `code_size`"),
        ({"method": "noisy", "gamma": float("nan")}, "positive number"),
    ],
)
def test_convert_rejects_invalid_options(options, message):
    with pytest.raises(RennError, match=message):
        convert(build_sequential_model(), "first", "last", **options)


class CustomDense(keras_layers.Dense):
    pass


def test_registered_rule_is_applied_and_validated(monkeypatch):
    monkeypatch.setattr(rules, "USER_RULES", {})
    source = build_sequential_model(CustomDense(5, bias_initializer="ones", name="mix"))
    with pytest.raises(RennError, match="register_rule"):
        convert(source, "first", "last")
    register_rule(CustomDense)(lambda layer: layers.Dense(layer.units, name="mix"))
    kernel = convert(source, "first", "last").processor.get_layer("mix").kernel
    np.testing.assert_array_equal(kernel, source.get_layer("mix").kernel)
    register_rule(CustomDense, lambda layer: keras_layers.Dense(layer.units))
    with pytest.raises(RennError, match=r"rule for CustomDense fails on layer 'mix'\. Not equivariant"):
        convert(source, "first", "last")


@pytest.mark.slow
def test_keras_application_converts_at_selected_cuts():
    """MobileNetV3 has squeeze-and-excitation, hard swish and arithmetic ops. tests/ci has every family."""
    source = keras.applications.MobileNetV3Small(weights=None, input_shape=(32, 32, 3), classes=5, alpha=0.5)
    model = convert(source, d=2)
    assert_equivariant(model.processor, training=True, trials=1, tolerance=1e-3)
    for name in ("conv_1", "expanded_conv_10_squeeze_excite_conv"):
        np.testing.assert_array_equal(model.processor.get_layer(name).kernel, source.get_layer(name).kernel)
    np.testing.assert_allclose(np.sum(model(np.ones((1, 32, 32, 3)))), 1, rtol=1e-5)


def test_unfrozen_batch_norm_updates_statistics_despite_inference_call():
    base = build_sequential_model(keras_layers.Conv2D(4, 3), keras_layers.BatchNormalization(name="norm"))
    base.trainable, image = False, keras.Input((12, 12, 3))
    processor = convert(keras.Model(image, base(image, training=False)), "first", "last").processor
    for layer in processor.layers:
        layer.trainable = True
    assert len(processor.trainable_weights) == 2
    statistics = processor.get_layer(f"{base.name}_norm").moving_square
    before = statistics.numpy()
    processor(np.ones((2, *processor.input_shape[1:])), training=True)
    assert np.abs(statistics.numpy() - before).min() > 0


def test_convert_keeps_activity_regularizer_of_batch_norm():
    source = build_sequential_model(
        keras_layers.BatchNormalization(activity_regularizer=keras.regularizers.L2(0.5), name="norm")
    )
    assert convert(source, "first", "last").processor.get_layer("norm").activity_regularizer.l2 == 0.5


def test_convert_lists_dropped_training_arguments():
    norm = keras_layers.BatchNormalization(renorm=True, name="norm")
    source = build_sequential_model(norm, keras_layers.ReLU(activity_regularizer="l2", name="relu"))
    changes = convert(source, "first", "last").metadata["changes"]
    assert "norm: trains without renorm, which has no equivariant form" in changes
    assert "relu: dropped its activity_regularizer" in changes
