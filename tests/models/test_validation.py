"""Construction and validation of a split model that is built by hand from `renn_tf.layers`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from renn_tf import RennError, RotatedModel, SplitModel, costs, layers, zoo

GUIDE = (Path(__file__).parents[2] / "docs" / "own-network.md").read_text("utf-8")


def build_submodels(*middle_layers, d=3, output_layer=None):
    extractor = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(6)])
    processor = keras.Sequential([keras.Input((d, 6)), layers.Dense(6), *middle_layers, layers.Dense(5)])
    head = keras.Sequential([keras.Input((5,)), output_layer or keras.layers.Dense(2, activation="softmax")])
    return extractor, processor, head


def build_squeeze_excite():
    features = keras.Input((3, 6))
    gate = keras.layers.Dense(6, activation="sigmoid")(layers.Norms()(features))
    return keras.Model(features, layers.Gate()([features, gate]))


@pytest.mark.slow
def test_own_network_guide_runs(tmp_path, monkeypatch):
    build, train, deploy = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(build + train, {})
    script = deploy.replace('effort="quick"', 'effort="tiny"')
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert float(re.search(r"files: ([\d.]+)%", process.stdout)[1]) > 65
    model_record = json.loads((tmp_path / "audit" / "audit.json").read_text())["model"]
    assert (model_record["method"], model_record["d"]) == ("renn", 3)


@pytest.mark.parametrize(
    ("build_layer", "layer_pattern"),
    [
        (
            lambda: keras.layers.Dense(6, name="biased"),
            r"'biased' \(Dense\)",
        ),  # though its bias starts at zero
        (lambda: keras.layers.BatchNormalization(name="shifting"), r"'shifting' \(BatchNormalization\)"),
        (lambda: keras.layers.Softmax(name="soft"), r"'soft' \(Softmax\)"),
        (
            lambda: keras.Sequential([keras.Input((3, 6)), keras.layers.ReLU(name="inner")], name="block"),
            r"'inner' \(ReLU\) in 'block'",
        ),
    ],
    ids=["bias", "batch norm", "activation", "nested"],
)
@pytest.mark.parametrize("model_class", [RotatedModel, SplitModel])
def test_model_names_non_equivariant_layer(model_class, build_layer, layer_pattern):
    with pytest.raises(RennError, match=f"not equivariant.* layer {layer_pattern} does not commute"):
        model_class(*build_submodels(build_squeeze_excite(), build_layer()), method="renn")


def test_model_accepts_equivariant_builtin_layers_and_preserves_weights():
    submodels = build_submodels(
        build_squeeze_excite(),
        keras.layers.Dense(6, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
    )
    initial_weights = submodels[1].get_weights()
    model = RotatedModel(*submodels)
    np.testing.assert_equal(model.processor.get_weights(), initial_weights)
    assert model.needs_training and model.counterparts == "generated" and "obfuscation" in model.protection()


def test_split_model_accepts_any_layer_without_rotation():
    assert SplitModel(*build_submodels(keras.layers.Dense(6), d=1), method="plain").d == 1


def test_sequential_submodels_survive_save_and_load(tmp_path):
    model = RotatedModel(*build_submodels(build_squeeze_excite(), layers.BatchNormalization()))
    model.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert loaded.needs_training and costs.measure(loaded) == costs.measure(model)


def test_with_d_supports_sequential_submodels():
    assert RotatedModel(*build_submodels(layers.ReLU())).with_d(5)(np.ones((1, 4, 4, 1))).shape == (1, 2)


def test_rotated_model_rejects_incompatible_submodels():
    extractor, processor, head = build_submodels()
    unflattened_processor = keras.Sequential([keras.Input((3, 2, 3)), layers.Flatten(), layers.Dense(5)])
    narrow_processor = keras.Sequential([keras.Input((3, 6)), layers.Dense(4)])
    cases = {
        r"keras.Input\(\(d, 6\)\)": (extractor, unflattened_processor, head),
        r"must return \(3, 5\)": (extractor, narrow_processor, head),
        "`extractor` must be a functional model": (
            keras.Sequential([keras.layers.Flatten()]),
            processor,
            head,
        ),
        "must return class probabilities": build_submodels(output_layer=keras.layers.Dense(2)),
        "from 2 to 16": build_submodels(d=1),
    }
    for message, submodels in cases.items():
        with pytest.raises(RennError, match=message):
            RotatedModel(*submodels)


def test_rotated_model_validates_output_kind():
    assert (
        RotatedModel(*build_submodels(output_layer=keras.layers.Dense(2)), output_kind="logits").output_kind
        == "logits"
    )
    with pytest.raises(RennError, match="Did you mean 'logits'"):
        RotatedModel(*build_submodels(), output_kind="logit")


@pytest.mark.parametrize("method", ["on_device", "masked", "bounded", "anything"])
def test_method_name_alone_claims_no_protection(method):
    model = SplitModel(*build_submodels(d=1), method=method)
    assert model.guarantee() is None and model.protection() == "No limit on the leak is proven."


def build_model_with_feature_layers(*feature_layers):
    extractor = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(32), *feature_layers]
    )
    processor = keras.Sequential([keras.Input((3, 32)), layers.Dense(5)])
    return RotatedModel(extractor, processor, build_submodels()[2])


def test_rotated_model_rejects_non_negative_feature():
    with pytest.raises(RennError, match="values of both signs"):
        build_model_with_feature_layers(keras.layers.ReLU())


def test_rotated_model_accepts_untrained_norm_after_relu():
    norm = keras.layers.BatchNormalization(center=False)
    build_model_with_feature_layers(keras.layers.ReLU(), norm)
    assert not norm.moving_mean.numpy().any()
