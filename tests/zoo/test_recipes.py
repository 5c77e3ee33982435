import json
from pathlib import Path

import pytest

from renn_tf import methods, zoo
from renn_tf.errors import RennError
from renn_tf.zoo import recipes

RECIPES = json.loads(Path(recipes.__file__).with_name("recipes.json").read_text())


def test_for_model_accepts_every_architecture_and_method():
    assert RECIPES["architectures"].keys() >= zoo.ARCHITECTURES.keys()
    for name, entry in RECIPES["architectures"].items():
        assert vars(recipes.for_model(name, "plain")).items() >= entry.items()
    for name, method in methods.REGISTRY.items():
        for network in method.networks or ["lenet"]:
            assert vars(recipes.for_model(network, name)).items() >= method.recipe(network).items()
    assert recipes.for_model("vgg16", "autogan").learning_rate == 0.0005


def test_for_model_applies_overrides_unless_none():
    recipe = recipes.for_model("resnet20", epochs=2, flip=False, batch_size=None)
    assert (recipe.epochs, recipe.flip) == (2, False)
    assert recipe.batch_size == RECIPES["architectures"]["resnet20"]["batch_size"]
    with pytest.raises(RennError, match="Did you mean 'epochs'"):
        recipes.for_model("lenet", epoch=2)


def test_model_options_apply_only_to_renn_at_paper_cut():
    assert all(recipes.model_options(name)["block_stride"] == 2 for name in zoo.ARCHITECTURES)
    assert recipes.model_options("resnet20", cut="thin") == {"cut": "thin"}
    assert recipes.model_options("resnet20", "bounded", bits=4) == {"bits": 4}


def test_model_options_scale_block_width_and_apply_overrides():
    assert recipes.model_options("resnet56", width=0.5)["block_width"] == 24
    options = recipes.model_options("resnet56", width=0.5, block_width=7, block_skip=False)
    assert (options["block_width"], options["block_skip"], options["block_stride"]) == (7, False, 2)
    with pytest.raises(RennError, match="`width` must be"):
        recipes.model_options("lenet", width=float("nan"))
