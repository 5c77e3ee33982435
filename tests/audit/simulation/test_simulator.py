import numpy as np
import pytest
from keras import ops

from renn_tf.audit.simulation.budget import BUDGETS


def to_bytes_set(images):
    return {image.tobytes() for image in images}


def test_simulate_hides_test_images_from_attackers(simulate_view, small_lenet, clothes):
    context, evaluator = simulate_view(small_lenet("plain"))
    assert to_bytes_set(context.train.images) <= to_bytes_set(clothes.train.arrays()[0])
    assert to_bytes_set(context.validation.images) <= to_bytes_set(clothes.validation.arrays()[0])
    is_test = evaluator.view.is_test
    assert to_bytes_set(evaluator.truth.images[is_test]) <= to_bytes_set(clothes.test.arrays()[0])
    assert to_bytes_set(evaluator.truth.images[~is_test]) <= to_bytes_set(clothes.validation.arrays()[0])
    assert 0 < is_test[: len(context.resent)].mean() < 1
    assert not to_bytes_set(evaluator.truth.images[is_test]) & (
        to_bytes_set(context.train.images) | to_bytes_set(context.validation.images)
    )


def test_remove_noise_recovers_exact_code(simulate_view, small_lenet):
    model = small_lenet("bounded", d=4, bits=10)
    context, evaluator = simulate_view(model)
    code = ops.convert_to_numpy(model.extractor(evaluator.truth.images.astype("float32"))) * model.noise.scale
    np.testing.assert_allclose(context.gallery[: len(code)], code, atol=1e-4)
    assert np.std(evaluator.truth.input_features - code) == pytest.approx(model.noise.scale, rel=0.1)


def test_packs_contain_d_distinct_gallery_images(simulate_view, small_lenet):
    context, evaluator = simulate_view(small_lenet("renn", d=3, counterparts="images"))
    components = evaluator.truth.unrotate(slice(None))
    distances = np.linalg.norm(components[:, :, None] - context.gallery, axis=-1)
    members = distances.argmin(axis=-1)
    assert distances.min(axis=-1).max() < 1e-3 * np.linalg.norm(context.gallery, axis=1).mean()
    assert members[:, 0].tolist() == list(range(len(members)))
    np.testing.assert_array_equal(members[:, 1:], evaluator.truth.counterpart_indices)
    assert all(len(set(pack)) == 3 for pack in members)
    assert not np.allclose(context.resent[:, 0], context.resent[:, 1])


def test_simulate_is_deterministic_for_fixed_seed(simulate_view, small_lenet):
    model = small_lenet("noisy")
    np.testing.assert_array_equal(simulate_view(model)[0].intercepted, simulate_view(model)[0].intercepted)


def test_simulate_reduces_samples_to_fit_memory(simulate_view, small_lenet):
    context, _ = simulate_view(small_lenet("plain"), memory_bytes=2 << 20)
    assert context.train.features.nbytes <= 2 << 20
    assert len(context.train.images) < BUDGETS["tiny"].train_count
