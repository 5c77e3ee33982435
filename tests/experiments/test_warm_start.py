from dataclasses import replace

import numpy as np
import pytest

from renn_tf import data, zoo
from renn_tf.experiments import warm_start
from renn_tf.experiments.plan import Run
from tests.training.toy_problem import compute_max_difference


@pytest.fixture(scope="module")
def sample():
    dataset = data.load("sample")
    return replace(dataset, train=dataset.train.sample(100), validation=dataset.validation.sample(20))


def make_resnet_run(depth, method):
    return Run("run", f"resnet{depth}", "fashion_mnist", method, {"width": 0.25})


def test_baseline_starts_from_preset_and_converts_to_masked_with_equal_outputs(sample):
    preset = zoo.load("lenet_fashion_mnist")
    baseline = warm_start.build_from_pretrained(
        Run("twin", "lenet", "fashion_mnist", "plain"), sample, preset
    )
    np.testing.assert_array_equal(baseline.extractor.weights[0], preset.extractor.weights[0])

    baseline.update_provenance(data=sample.origin())
    masked = warm_start.convert_baseline(Run("masked", "lenet", "fashion_mnist", "masked"), sample, baseline)
    images = sample.test.arrays(4)[0]
    assert masked.guarantee()["bits"] == 0
    np.testing.assert_allclose(masked(images), baseline(images), atol=1e-5)


def test_deeper_plain_resnet_matches_shallow_outputs(sample):
    shallow = make_resnet_run(20, "plain").build(sample)
    deeper = warm_start.build_from_pretrained(make_resnet_run(32, "plain"), sample, shallow)
    images = sample.test.arrays(4)[0]
    assert deeper.count_params() > 1.5 * shallow.count_params()
    np.testing.assert_allclose(deeper(images), shallow(images), atol=1e-6)


def test_deeper_renn_retains_features_generator_and_critic(sample):
    shallow = make_resnet_run(20, "renn").build(sample)
    deeper = warm_start.build_from_pretrained(make_resnet_run(32, "renn"), sample, shallow)
    images = np.float32(sample.test.arrays(4)[0])
    np.testing.assert_allclose(deeper.extractor(images), shallow.extractor(images), atol=1e-5)
    for submodel in ("generator", "vae_encoder", "critic"):
        assert (
            compute_max_difference(
                getattr(deeper, submodel).get_weights(), getattr(shallow, submodel).get_weights()
            )
            == 0
        )
    zeroed_names = [
        layer.name for layer in deeper.processor.layers if hasattr(layer, "gamma") and not np.any(layer.gamma)
    ]
    assert zeroed_names == ["stage2_block4_b_norm", "stage2_block5_b_norm"]
