"""Every family of `keras.applications` converts at the automatically selected cuts."""

import sys

import keras
import numpy as np
import pytest

from renn_tf import convert, costs
from renn_tf.conversion.graph import Graph
from renn_tf.planning.plan import list_cuts
from renn_tf.testing import assert_equivariant
from renn_tf.zoo import backbones
from renn_tf.zoo.backbones.applications import CONSTRUCTORS

# The smallest model of each module, at its minimum input size.
FAMILIES = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "MobileNet"], 32),
    **dict.fromkeys(["MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2"], 32),
    **{"VGG16": 32, "VGG19": 32, "Xception": 71, "InceptionV3": 75, "InceptionResNetV2": 75},
}


def test_families_cover_all_application_modules():
    assert {CONSTRUCTORS[name].__module__ for name in FAMILIES} == {
        constructor.__module__ for constructor in CONSTRUCTORS.values()
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_convert_supports_application_family(name):
    backbone = backbones.load(name, FAMILIES[name], top=False, weights=None)
    pixels = np.random.default_rng(0).integers(0, 256, (2, *backbone.input_shape[1:])).astype("float32")
    expected = sys.modules[CONSTRUCTORS[name].__module__].preprocess_input(pixels.copy())
    # These models' first kernels are reordered from BGR to RGB.
    channel_order = slice(None, None, -1 if name in ("ResNet50", "VGG16", "VGG19") else 1)
    np.testing.assert_allclose(
        backbone.get_layer("preprocess")(pixels), expected[..., channel_order], atol=1e-4
    )

    source = keras.Model(
        backbone.input,
        keras.layers.Dense(5, "softmax")(keras.layers.GlobalAveragePooling2D()(backbone.output)),
    )
    for method in ("renn", "bounded"):
        rows, _ = list_cuts(Graph(source), method, {})
        (selected,) = (row for row in rows if row.chosen)
        assert selected.costs.device_parameters <= selected.costs.parameters / 3 and not selected.blocked_by
    # Both methods convert the layers between the cuts identically, so the families alternate.
    model = convert(source, d=2, method=("renn", "bounded")[list(FAMILIES).index(name) % 2])
    # A near-tie in a max-pool can flip under rounding.
    assert_equivariant(model.processor, (2, *model.processor.input_shape[1:]), trials=1, tolerance=2e-2)
    assert costs.measure(model).device_share < 0.9
    np.testing.assert_allclose(np.sum(model(pixels), axis=1), 1, rtol=1e-5)
