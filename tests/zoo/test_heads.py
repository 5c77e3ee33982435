import numpy as np
import pytest

from renn_tf import RennError, data, methods, options, zoo
from renn_tf.zoo import heads
from tests.models.factories import IMAGE_SHAPE, build_small_model, make_random_images, mark_trained
from tests.training.toy_problem import build_toy_model


def make_constant_model(method, **build_options):
    """Return a model whose weights all have a value that no initializer produces."""
    architecture = "cnn" if methods.get(method).networks else "lenet"
    model = zoo.build(
        architecture, IMAGE_SHAPE, 5, method, width=0.05, class_names=list("abcde"), **build_options
    )
    model.set_weights([np.full_like(weight, 0.123) for weight in model.get_weights()])
    return model


def get_deployed_weights(model):
    submodels = [
        submodel for submodel in (model.extractor, model.processor, model.head, model.generator) if submodel
    ]
    return [weight for submodel in submodels for weight in submodel.get_weights()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "build_options", "class_count"),
    [
        *((method, {}, 7) for method in options.BY_METHOD),
        ("autogan", {"bits": 6}, 7),
        ("renn", {"cut": "thin"}, 7),
        ("masked", {}, 5),
    ],
)
def test_replace_head_reinitializes_only_class_weights(method, build_options, class_count):
    old_model = make_constant_model(method, **build_options)
    names = list("tuvwxyz")[:class_count]
    new_model = heads.replace_head(old_model, names)
    assert (new_model.method, new_model.class_names, new_model.needs_training) == (method, names, True)
    assert new_model.guarantee() == old_model.guarantee() and new_model.familiarity is None

    weights = get_deployed_weights(new_model)
    reinitialized = [weight for weight in weights if not (weight == np.float32(0.123)).all()]
    assert 1 <= len(reinitialized) <= 3 and all(class_count in weight.shape for weight in reinitialized)


def test_load_replaces_preset_head_only_for_new_classes():
    preset = zoo.load("lenet_fashion_mnist")
    multi_label_model = zoo.load(
        "lenet_fashion_mnist", class_names=["warm", "dark", "long"], multi_label=True
    )
    images = np.random.default_rng(0).uniform(0, 255, (2, 28, 28, 1))
    np.testing.assert_allclose(multi_label_model.extractor(images), preset.extractor(images), atol=1e-6)
    assert (
        multi_label_model.multi_label
        and multi_label_model(images).shape == (2, 3)
        and multi_label_model.needs_training
    )
    assert not zoo.load("lenet_fashion_mnist", class_names=preset.class_names).needs_training


def test_replace_head_rejects_converted_model():
    with pytest.raises(RennError, match="converted from"):
        heads.replace_head(build_toy_model(), ["a", "b", "c"])


def test_replace_head_rejects_invalid_class_names():
    for names in ("abc", ["a", "a"]):
        with pytest.raises(RennError, match="unique names"):
            heads.replace_head(build_small_model("plain"), names)


@pytest.mark.parametrize(
    ("names", "expected"),
    [("dcba", False), ("ab", False), ("0123", False), ("01", True), ("abx", True), ("wxyz", True)],
)
def test_needs_new_head_detects_new_classes(names, expected):
    model = mark_trained(build_small_model("plain", class_names=list("abcd")))
    dataset = data.from_arrays(
        make_random_images(24).astype(np.uint8), np.arange(24) % len(names), class_names=list(names)
    )
    assert heads.needs_new_head(model, dataset) == expected
