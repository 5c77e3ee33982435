import zlib
from dataclasses import asdict

import numpy as np
import pytest

from renn_tf import costs, data, zoo
from renn_tf.testing import assert_equivariant
from renn_tf.zoo.loading import PRESET_DIRECTORY


def test_presets_compress_to_at_most_31_mb():
    """This keeps the wheel under 35 MB."""
    assert sum(len(zlib.compress(path.read_bytes())) for path in PRESET_DIRECTORY.iterdir()) <= 31e6


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.presets())
def test_preset_matches_card(name):
    model, card = zoo.load(name), zoo.presets()[name]
    assert (model.method, model.d, model.protection()) == (card["method"], card["d"], card["protection"])
    assert (list(model.image_shape), asdict(costs.measure(model))) == (card["input_shape"], card["costs"])
    if model.method == "masked":
        assert card["accuracy"] == pytest.approx(card["twin_accuracy"], abs=0.002)
    else:
        assert model.critic is not None
        assert_equivariant(model.processor, trials=1)
    if "fashion_mnist" in name:
        images, labels, _ = data.load("sample").test.arrays(400)
        assert (np.argmax(model(images), 1) == labels).mean() == pytest.approx(card["accuracy"], abs=0.05)
