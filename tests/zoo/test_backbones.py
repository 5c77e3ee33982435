import keras
import numpy as np
import pytest
from keras import layers

from renn_tf import RennError, data, scoring
from renn_tf.zoo import backbones
from renn_tf.zoo.transfer import Transfer
from tests.training.toy_problem import make_toy_arrays, make_toy_data
from tests.zoo import timm_resnet

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 36, 36, 3)).astype("float32")


@pytest.mark.parametrize("bottleneck", [False, True])
def test_load_timm_resnet_matches_reference(bottleneck, tmp_path, monkeypatch):
    timm_resnet.write_to_cache(tmp_path, monkeypatch, weights := timm_resnet.make_tensors(bottleneck))
    np.testing.assert_allclose(
        backbones.load(timm_resnet.NAME, 36)(PIXELS),
        timm_resnet.compute_reference_scores(weights, PIXELS),
        atol=1e-5,
    )


def test_load_rejects_unsupported_or_missing_hub_model(tmp_path, monkeypatch):
    timm_resnet.write_to_cache(tmp_path, monkeypatch, timm_resnet.make_tensors(), "resnetblur18")
    for name, message in (
        (timm_resnet.NAME, "not one of timm's plain ResNets"),
        ("hf://tests/absent", "Cannot get"),
    ):
        with pytest.raises(RennError, match=message):
            backbones.load(name)
    timm_resnet.write_to_cache(
        tmp_path, monkeypatch, timm_resnet.make_tensors() | {"layer1.0.se.fc1.weight": np.ones(1)}
    )
    with pytest.raises(RennError, match=r"layer1\.0\.se\.fc1"):
        backbones.load(timm_resnet.NAME)


def test_load_application_includes_preprocessing(tmp_path):
    """VGG takes mean-subtracted BGR. tests/ci covers every family."""
    keras.utils.set_random_seed(0)
    reference = keras.applications.VGG16(include_top=False, weights=None, input_shape=(36, 36, 3))
    keras.utils.set_random_seed(0)
    loaded = backbones.load("vgg16", 36, top=False, weights=None)
    expected = reference(keras.applications.vgg16.preprocess_input(PIXELS.copy()))
    np.testing.assert_allclose(loaded(PIXELS), expected, atol=1e-4 * np.abs(expected).max())


def test_load_rejects_unknown_application():
    with pytest.raises(RennError, match="Unknown network 'ResNet5'"):
        backbones.load("ResNet5")


@pytest.mark.parametrize(
    "make_head",
    [
        lambda: [],
        lambda: [layers.GlobalAveragePooling2D(), layers.Dropout(0.1), layers.Dense(9, activation="softmax")],
        lambda: [
            layers.GlobalAveragePooling2D(keepdims=True),
            layers.Conv2D(9, 1),
            layers.Flatten(),
            layers.Softmax(),
        ],
    ],
    ids=["backbone", "dense_head", "convolutional_head"],
)
def test_transfer_fits_new_head_and_freezes_prefix(make_head, eager):
    convs = [layers.Conv2D(filters, 3, padding="same", name=f"conv{filters}") for filters in (4, 16)]
    inner = keras.Sequential([*convs, layers.BatchNormalization(name="norm"), *make_head()], name="inner")
    source = keras.Sequential([keras.Input((None, None, 1)), inner])
    source.trainable = False
    transfer = Transfer(source, make_toy_data(), "plain")
    model, (images, labels) = transfer.build(), make_toy_arrays()
    assert scoring.accuracy(model(images), labels) == 1 and model.head.weights[0].shape == (16, 2)
    assert not model.extractor.trainable_weights and len(model.processor.trainable_weights) == 4
    assert model.processor.get_layer("inner_norm").momentum == 0.9 and transfer.teacher is None
    assert not source.trainable_weights and inner.get_layer("norm").momentum == 0.99

    multi_hot_labels = np.stack([labels, 1 - labels], axis=1).repeat(2, axis=1)
    teacher = Transfer(source, data.from_arrays(images, multi_hot_labels), "bounded").teacher
    assert scoring.accuracy(teacher(images), multi_hot_labels) == 1
