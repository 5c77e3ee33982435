"""Export rejects a model that is untrained, has no privacy bound, or predicts no better than a constant."""

import keras
import numpy as np
import pytest
from keras import layers

from renn_tf import RennError, convert, data, export
from renn_tf.export import preconditions
from renn_tf.export.report import Accuracy
from renn_tf.zoo.backbones import applications
from renn_tf.zoo.transfer import Transfer
from tests.export.bundles import make_noise_data
from tests.export.networks import build_convolutional_network, make_tinted_data
from tests.models.factories import build_small_model, mark_trained
from tests.training.toy_problem import build_toy_model, make_toy_arrays


@pytest.mark.parametrize("method", ["renn", "plain", "noisy", "extra_layers"])
def test_save_bundle_rejects_model_without_bound_and_lists_alternatives(method, tmp_path):
    with pytest.raises(
        RennError, match=r"(?s)reconstruct each image.*on_device.*masked.*bounded.*trust_server"
    ):
        export.save_bundle(mark_trained(build_small_model(method)), tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


def test_check_exportable_accepts_at_most_64_bits(tmp_path):
    with pytest.raises(RennError, match="65 bits per request, and a bound above 64 protects nothing"):
        export.save_bundle(
            mark_trained(build_small_model("bounded", bits=65, code_size=32)), tmp_path / "bundle"
        )
    assert not any(tmp_path.iterdir())
    preconditions.check_exportable(
        mark_trained(build_small_model("bounded", bits=64, code_size=32)), trust_server=False
    )


@pytest.mark.parametrize("method", ["renn", "bounded"])
def test_export_rejects_untrained_conversion_despite_trust_server(method, tmp_path):
    model = convert(build_convolutional_network(), "first", "last", method=method)
    with pytest.raises(RennError, match=r"had no training.*renn train"):
        export.save_bundle(model, tmp_path / "bundle", trust_server=True)
    with pytest.raises(RennError, match="had no training"):
        export.compress(model, make_noise_data().train.dataset(8), sparsity=0.5)
    assert not any(tmp_path.iterdir())


def build_brightness_network():
    """Return a network that classifies images as dark or bright, given pixels in 0..1."""
    source = keras.Sequential(
        [keras.Input((6, 6, 1)), layers.GlobalAveragePooling2D(), layers.Dense(2, activation="softmax")]
    )
    source.set_weights([np.float32([[-4, 4]]), np.float32([2, -2])])
    return source


def test_save_bundle_rejects_wrong_pixel_range(tmp_path):
    dataset = data.from_arrays(*make_toy_arrays(20), *make_toy_arrays(40))
    with pytest.raises(RennError, match=r"50\.0% of 40 test images.*pixel range.*order"):
        export.save_bundle(
            convert(build_brightness_network(), method="on_device"), tmp_path / "bundle", data=dataset
        )
    assert not list(tmp_path.iterdir())
    rescaled = convert(build_brightness_network(), method="on_device", preprocess=layers.Rescaling(1 / 255))
    assert export.save_bundle(rescaled, tmp_path / "bundle", data=dataset).accuracy.bundle == 1


def make_accuracy(keras, bundle, images=100, majority=0.5):
    return Accuracy(images=images, majority=majority, keras=keras, bundle=bundle, agreement=0.5)


def test_check_accuracy_rejects_collapsed_quantized_files():
    with pytest.raises(RennError, match=r"int8 files get 50\.0%.*`quantize="):
        preconditions.check_accuracy(build_toy_model(), make_accuracy(0.9, 0.5), "int8")


def test_check_accuracy_rejects_collapsed_files_of_zoo_model():
    with pytest.raises(RennError, match=r"int8 files get 50\.0%"):
        preconditions.check_accuracy(build_small_model("masked"), make_accuracy(0.9, 0.5), "int8")


def test_check_accuracy_accepts_zoo_model_and_uninformative_data():
    preconditions.check_accuracy(build_small_model("on_device"), make_accuracy(0.5, 0.5), None)
    preconditions.check_accuracy(build_toy_model(), make_accuracy(0.5, 0.5, images=20), None)
    preconditions.check_accuracy(build_toy_model(), make_accuracy(0.98, 0.98, majority=1), None)


def test_network_loaded_without_weights_needs_training(monkeypatch):
    def build_tiny_network(**_):
        stack = [layers.Conv2D(8, 3), layers.GlobalAveragePooling2D(), layers.Dense(4, activation="softmax")]
        return keras.Sequential([keras.Input(make_tinted_data().image_shape), *stack])

    build_tiny_network.__module__ = applications.CONSTRUCTORS["MobileNet"].__module__
    monkeypatch.setitem(applications.CONSTRUCTORS, "MobileNet", build_tiny_network)
    assert not convert(
        applications.load("MobileNet", None, True, "imagenet"), method="on_device"
    ).needs_training
    source = applications.load("MobileNet", None, True, None)
    assert convert(source, method="on_device").needs_training
    assert Transfer(source, make_tinted_data(), "on_device").build().needs_training
    source.set_weights([weight + 1 for weight in source.get_weights()])
    assert not convert(source, method="on_device").needs_training
