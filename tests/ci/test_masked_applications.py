"""Models of `keras.applications` convert with `masked` and export, and the bundle reproduces their logits."""

import keras
import numpy as np
import pytest

from renn_tf import convert, export
from renn_tf.client import Client

# Only each network's last blocks: a full stage would repeat them, at a second of export time per round.
CUTS = {
    "ResNet50": "conv4_block6_out",
    "VGG16": "block4_pool",
    "DenseNet121": "conv5_block14_concat",
    "MobileNetV3Small": "expanded_conv_8_project_bn",
    "EfficientNetB0": "block6c_add",
    "ConvNeXtTiny": "convnext_tiny_downsampling_block_2",
}


@pytest.mark.parametrize("name", CUTS)
def test_masked_bundle_matches_source_logits(name, tmp_path):
    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, name)
    source = build(weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None)
    brightness = np.tile(np.linspace(0.2, 1, 4), 8)[:, None, None, None]
    images = np.random.default_rng(0).integers(0, 256, (32, 64, 64, 3)) * brightness
    # At their initial values, layer scales would hide the offloaded branches, and batch norms would let the
    # signal vanish.
    for layer in source.layers:
        if type(layer).__name__ == "LayerScale":
            layer.gamma.assign(np.ones(layer.gamma.shape))
        elif isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum, layer.epsilon = 0.0, 1e-3
    source(images, training=True)
    images = images[:4]

    model = convert(source, CUTS[name], source.layers[-1].name, method="masked")
    server_layers = [
        served_layer.layer for round_layers in model.schedule.server_ops for served_layer in round_layers
    ]
    assert model.rounds > 2
    assert not any(word in layer.name for layer in server_layers for word in ("_se_", "squeeze", "depthwise"))
    export.save_bundle(model, tmp_path)
    expected, scores = source(images).numpy(), Client(tmp_path).predict(images)
    assert np.linalg.norm(scores - expected) < 0.05 * np.linalg.norm(expected - expected.mean(axis=0))
