import json
import zipfile

import keras
import numpy as np
import pytest

from renn_tf import RennError, SplitModel, costs, rotations, zoo
from tests.models.factories import IMAGE_SHAPE, build_small_model, make_random_images, make_seeded_entropy


@pytest.mark.parametrize("method", ["renn", "bounded", "noisy"])
def test_encoder_returns_nan_for_constant_entropy(method):
    model = build_small_model(method)
    valid_entropy = make_seeded_entropy(1, model.entropy_size)
    valid_entropy[0, :2] = 0, 1
    assert np.isfinite(model.encoder([make_random_images(1), valid_entropy])[0]).all()
    ranges = [(0, model.entropy_size), *(pair for pair in model.entropy_layout.values() if pair[1] > pair[0])]
    for start, stop in ranges:
        entropy = valid_entropy.copy()
        entropy[:, start:stop] = 0.5
        assert np.isnan(model.encoder([make_random_images(1), entropy])[0]).all()


def test_key_counterparts_and_noise_use_disjoint_entropy():
    model, image = build_small_model("bounded", d=4), make_random_images(1)
    entropy = make_seeded_entropy(1, model.entropy_size)

    def encode_by_purpose(entropy):
        features, key = model.encoder([image, entropy])
        stacked = np.asarray(rotations.unrotate(features, key))
        return {"key": np.asarray(key), "noise": stacked[:, 0], "counterparts": stacked[:, 1:]}

    original = encode_by_purpose(entropy)
    for name, (start, stop) in model.entropy_layout.items():
        changed = entropy.copy()
        changed[:, start:stop] = make_seeded_entropy(1, stop - start, seed=2)
        assert [
            purpose
            for purpose, value in encode_by_purpose(changed).items()
            if np.abs(value - original[purpose]).max() > 1e-4
        ] == ([] if name == "padding" else [name])


@pytest.mark.parametrize(("bits", "size"), [(4, 4), (10, 4), (12.5, 8)])
def test_guarantee_is_computed_from_layer_constants(bits, size):
    model = build_small_model("bounded", bits=bits, code_size=size)
    power = 2 ** (2 * bits / size) - 1
    guarantee = model.guarantee()
    assert (guarantee["bits"], guarantee["power"]) == pytest.approx((bits, power))
    assert (guarantee["proof"], guarantee["code_size"]) == ("noisy_channel", size)
    assert f"at most {bits} bits" in model.protection()
    np.testing.assert_allclose(
        np.square(model.extractor(make_random_images(3))).sum(1), size * power, rtol=1e-5
    )
    model.noise.stddev = 0.5
    assert model.guarantee()["bits"] == pytest.approx(size / 2 * np.log2(1 + 4 * power))


def test_unbounded_methods_have_no_guarantee():
    statements = {
        "renn": "obfuscation",
        "plain": "No protection",
        "noisy": "no bound on the leakage is proven",
    }
    for method, statement in statements.items():
        model = build_small_model(method)
        assert model.guarantee() is None and statement in model.protection()


@pytest.mark.parametrize("gamma", [0.2, 0.5, 1.0])
def test_noisy_adds_gamma_times_standard_noise(gamma):
    model, images = build_small_model("noisy", gamma=gamma), make_random_images(50)
    features, _ = model.encoder([images, make_seeded_entropy(50, model.entropy_size)])
    assert np.std(features[:, 0] - np.reshape(model.extractor(images), (50, -1))) == pytest.approx(
        gamma, rel=0.06
    )


def test_call_validates_image_shape():
    model = build_small_model("plain")
    np.testing.assert_array_equal(model(make_random_images(2)[..., 0]), model(make_random_images(2)))
    with pytest.raises(RennError, match=r"batches of \(12, 12, 1\) images"):
        model(np.zeros((2, 12, 12, 3)))


def test_save_preserves_class_names_and_metadata(tmp_path):
    model = zoo.build("lenet", IMAGE_SHAPE, 2, "plain", width=0.1, class_names=["ü", "<b>"])
    model.metadata["note"] = {"list": [1, None]}
    model.save(tmp_path / "old.keras")
    loaded = zoo.load(tmp_path / "old.keras")
    assert (loaded.class_names, loaded.metadata) == (["ü", "<b>"], model.metadata)


def test_class_names_rejects_wrong_count():
    model = zoo.build("lenet", IMAGE_SHAPE, 2, "plain", width=0.1)
    with pytest.raises(RennError, match=r"2 classes\. Received: 1 names"):
        model.class_names = ["one"]


def test_load_rejects_newer_format(tmp_path):
    build_small_model("plain").save(tmp_path / "old.keras")
    with zipfile.ZipFile(tmp_path / "old.keras") as old, zipfile.ZipFile(tmp_path / "new.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["format_version"] += 1
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(RennError, match="Upgrade renn-tf"):
        zoo.load(tmp_path / "new.keras")


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_encoder_and_decoder_accept_array_with_tensor(policy, precision):
    precision(policy)
    model, images = build_small_model(), make_random_images(2)
    entropy = make_seeded_entropy(2, model.entropy_size)
    features, key = model.encoder([keras.ops.convert_to_tensor(images), entropy])
    np.testing.assert_allclose(key, rotations.key_from_entropy(entropy[:, :10], 3), atol=1e-6)
    processed = model.processor(features)
    np.testing.assert_array_equal(model.decoder([processed, np.array(key)]), model.decoder([processed, key]))


def test_numpy_options_are_stored_as_json():
    model = build_small_model(d=np.int64(2), critic_weight=np.float32(0.5))
    assert json.loads(json.dumps(model.metadata))["options"]["d"] == 2
    assert model.with_d(4).metadata["options"]["d"] == 4 and model.metadata["options"]["d"] == 2


def test_provenance_is_independent_of_metadata(tmp_path):
    model = build_small_model("plain")
    expected = model.provenance.to_config()
    assert model.metadata == expected
    assert type(model.metadata) is dict
    model.metadata["changes"].append("edited")
    model.metadata = {"whole": "yes", "data": {"groups": 2}, "architecture": None}
    model.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    assert loaded.provenance.to_config() == expected
    assert loaded.data_origin == {}
    assert loaded.metadata == expected | model.metadata
    assert costs.measure(loaded) == costs.measure(build_small_model("plain"))


def test_update_provenance_clears_field_and_its_copy():
    model = build_small_model("plain")
    model.update_provenance(data={"name": "private", "split_seed": 1})
    model.update_provenance(data=None)
    config = model.get_config()
    assert "data" not in config["provenance"] | config["metadata"] | model.metadata


@pytest.mark.parametrize("method", ["masked", "on_device"])
def test_model_without_encoder_is_split_model_instance(method):
    model = build_small_model(method)
    assert isinstance(model, SplitModel)
    assert not hasattr(model, "encoder")
