"""`guarantee()` follows the graph that produces the extractor's output."""

import keras
import pytest

from renn_tf import SplitModel, layers


class PixelBypass(keras.Model):
    def call(self, image):
        return super().call(image) + image[:, 0, :, 0]


def build_model(build_output, extractor_class=keras.Model):
    image = keras.Input((4, 4, 1))
    pixels = keras.layers.Flatten()(image)
    code = layers.NormLimit(15.0)(keras.layers.Dense(4)(pixels))
    extractor = extractor_class(image, build_output(code, pixels))
    processor = keras.Sequential([keras.Input((1, extractor.output_shape[1])), layers.Dense(4)])
    head = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    return SplitModel(extractor, processor, head, method="bounded", noise=layers.AddNoise(1.0))


@pytest.mark.parametrize(
    "build_output",
    [
        lambda code, pixels: keras.ops.concatenate([code, pixels], axis=-1),
        lambda code, pixels: code * 100,
        lambda code, pixels: keras.Sequential([layers.NormLimit(1.0), keras.layers.Dense(4)])(code),
    ],
    ids=["concatenated pixels", "scaled code", "nested layer"],
)
def test_guarantee_is_none_after_further_operation(build_output):
    model = build_model(build_output)
    assert model.guarantee() is None
    assert model.protection() == "No limit on the leak is proven."


def test_guarantee_is_none_for_overridden_call():
    assert build_model(lambda code, pixels: code, PixelBypass).guarantee() is None


def test_guarantee_uses_final_norm_limit_of_nested_model():
    model = build_model(lambda code, pixels: keras.Sequential([layers.NormLimit(3.0)])(code))
    assert model.guarantee()["bits"] == pytest.approx(4)
