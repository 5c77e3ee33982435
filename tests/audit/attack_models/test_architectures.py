import keras
import pytest

from renn_tf.audit.attack_models import architectures


def count_convolutions(model):
    nested = sum(count_convolutions(layer) for layer in model.layers if isinstance(layer, keras.Model))
    return nested + sum(type(layer) is keras.layers.Conv2D for layer in model.layers)


@pytest.mark.parametrize("feature_shape", [(14, 14, 8), (7,)])
def test_paper_unet_has_eight_blocks_of_six_convolutions(feature_shape):
    x = keras.Input(feature_shape)
    model = keras.Model(x, architectures.build_paper_unet(x, (28, 20, 3), 4))
    assert count_convolutions(model) == 48 + 5  # plus four upsampling convolutions and the output
    assert model.output_shape == (None, 28, 20, 3)


@pytest.mark.parametrize(("image_size", "expected_count"), [(32, 55 + 2), (64, 49 + 4)])
def test_paper_resnet_depth_depends_on_image_size(image_size, expected_count):
    x = keras.Input((8, 8, 4))
    model = keras.Model(x, architectures.build_paper_resnet(x, 5, (image_size, image_size, 3)))
    # includes the projection shortcuts, but not the dense layer
    assert count_convolutions(model) == expected_count
    assert model.output_shape == (None, 5)


@pytest.mark.parametrize(
    ("feature_shape", "image_shape"),
    [((14, 14, 8), (28, 28, 1)), ((13, 11, 40), (218, 178, 3)), ((1, 1, 9), (9, 9, 1))],
)
def test_compact_networks_support_arbitrary_shapes(feature_shape, image_shape):
    x = keras.Input(feature_shape)
    assert architectures.build_compact_unet(x, image_shape, 4).shape == (None, *image_shape)
    assert architectures.build_compact_classifier(x, 3, 4).shape == (None, 3)
