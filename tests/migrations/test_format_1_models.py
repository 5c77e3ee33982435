"""Models in format 1 load with all their weights, and reproduce the outputs that were saved with them.

The models are tiny, and were trained for a few steps on random pixels. Never regenerate them.
"""

from pathlib import Path

import numpy as np
import pytest

from renn_tf import zoo
from tests.migrations.entropy import pad_entropy

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_1"
EXPECTED = dict(np.load(FIXTURE_DIRECTORY / "answers.npz"))


@pytest.mark.parametrize("method", ["renn", "autogan"])
def test_format_1_model_reproduces_weights_and_outputs(method):
    model = zoo.load(FIXTURE_DIRECTORY / f"{method}.keras")
    assert (model.method, model.class_names) == (method, ["one", "two", "three"])
    weight_sums = [np.abs(weight).sum() for weight in model.get_weights()]  # including the adversaries
    np.testing.assert_allclose(sorted(weight_sums), sorted(EXPECTED[f"{method}_weight_sums"]), rtol=1e-5)
    entropy = pad_entropy(EXPECTED[f"{method}_entropy"], model.entropy_size)
    features, key = model.encoder([EXPECTED["images"], entropy])
    np.testing.assert_allclose(features, EXPECTED[f"{method}_features"], atol=1e-4)
    scores = model.decoder([model.processor(features), key])
    np.testing.assert_allclose(scores, EXPECTED[f"{method}_scores"], atol=1e-4)
