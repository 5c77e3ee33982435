import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from renn_tf import data, export, familiarity
from renn_tf.cli.options import data as data_options
from renn_tf.errors import RennError
from renn_tf.export.evaluation import BundlePredictor
from tests.cli.helpers import run_cli
from tests.familiarity.synthetic_data import make_ood_images, make_pattern_images
from tests.models.factories import build_small_model, mark_trained
from tests.server_helpers import (
    edit_manifest,
    get_tiny_bundle,
    make_images,
    parse_request_rows,
    run_scripted_server,
)
from tests.training.toy_problem import build_toy_model, make_toy_arrays


def run_evaluate(*arguments):
    return run_cli("evaluate", *arguments)


def test_evaluate_reports_same_accuracy_for_model_and_bundle(tmp_path):
    model = build_toy_model(class_names=["no", "yes"])
    model.save(tmp_path / "model.keras")
    export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True)
    images = make_toy_arrays(40)[0]
    predictions = np.argmax(model(images), axis=1)
    predictions[:10] = 1 - predictions[:10]
    # The file numbers the classes in reverse order.
    labels = {"y_train": np.arange(40) % 2, "y_test": 1 - predictions, "class_names": ["yes", "no"]}
    np.savez(tmp_path / "toy.npz", x_train=images, x_test=images, **labels)
    data_arguments = ["--data", tmp_path / "toy.npz"]
    for name in ("model.keras", "bundle"):
        result = json.loads(run_evaluate(tmp_path / name, *data_arguments, "--json"))
        assert (result["accuracy"], result["images"], result["split"]) == (0.75, 40, "test")
    assert "on 70 images" in run_evaluate(
        tmp_path / "bundle", *data_arguments, "--split", "all", "--limit", 70
    )
    with pytest.raises(RennError, match="10 classes and the model has 2"):
        run_evaluate(tmp_path / "bundle", "--data", "sample")
    with pytest.raises(RennError, match="--server needs a bundle"):
        run_evaluate(tmp_path / "model.keras", *data_arguments, "--server", "http://127.0.0.1:1")
    with pytest.raises(RennError, match="require --server"):
        run_evaluate(tmp_path / "model.keras", *data_arguments, "--ca-file", "ca.pem")
    with pytest.raises(RennError, match="--keep requires --unknown"):
        run_evaluate(tmp_path / "model.keras", *data_arguments, "--keep", 0.9)


def test_load_data_for_model_defaults_to_training_split(tmp_path):
    images, _ = make_toy_arrays()
    np.savez(path := tmp_path / "people.npz", x=images, y=np.arange(80) % 8)
    training_data = data.load(path, groups=4, split_seed=7)
    model = SimpleNamespace(
        image_shape=(6, 6, 1),
        num_classes=4,
        class_names=training_data.class_names,
        multi_label=False,
        data_origin=training_data.origin(),
    )
    reloaded = data_options.load_data_for_model(model, str(path), None, None, None, None)
    np.testing.assert_equal(reloaded.test.arrays(), training_data.test.arrays())
    with pytest.raises(RennError, match=r"`split_seed` must be 7.* would contain training images"):
        data_options.load_data_for_model(model, str(path), None, 0, None, None)
    np.savez(path, x=images, y=np.arange(80) % 7)
    with pytest.raises(RennError, match="assigned to other identities"):
        data_options.load_data_for_model(model, str(path), None, None, None, None)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [None, 4])
def test_evaluate_reports_same_ood_metrics_for_model_and_bundle(groups, tmp_path):
    images, labels = make_pattern_images(0, 8 if groups else 4, 80)
    np.savez(tmp_path / "known.npz", x=images, y=labels)
    (tmp_path / "ood" / "deep").mkdir(parents=True)
    dataset = data.load(tmp_path / "known.npz", groups=groups)
    model = mark_trained(build_small_model("on_device", class_names=dataset.class_names))
    model.update_provenance(data=dataset.origin())
    model.save(tmp_path / "without.keras")
    model.familiarity = familiarity.fit(model, dataset)
    model.save(tmp_path / "model.keras")
    # Eight images are out-of-distribution, and two in-distribution images are mislabeled as such.
    train = dataset.train.images(slice(None))
    typical = train[np.argsort(familiarity.scores_of(model, train))[-2:]]
    for index, image in enumerate([*make_ood_images(8), *typical]):
        Image.fromarray(image[..., 0]).save(tmp_path / "ood" / "deep" / f"{index}.png")
    export.save_bundle(model, tmp_path / "bundle")

    flags = ["--data", tmp_path / "known.npz", "--unknown", tmp_path / "ood"]
    accepted_fraction = np.mean(
        familiarity.scores_of(model, dataset.test.images(slice(None))) >= model.familiarity.limit
    )
    for name in ("model.keras", "bundle"):
        result = json.loads(run_evaluate(tmp_path / name, *flags, "--json"))
        assert (result["known_kept"], result["unknown_refused"], result["unknown_images"]) == (
            accepted_fraction,
            0.8,
            10,
        )
        assert result["area_under_curve"] == pytest.approx(0.8, abs=0.02)
    stricter = json.loads(run_evaluate(tmp_path / "bundle", *flags, "--keep", 0.5, "--json"))
    assert stricter["limit"] == pytest.approx(model.familiarity.keeping(0.5).limit, rel=1e-4)
    assert stricter["known_kept"] < accepted_fraction
    assert "80.00% of 10 out-of-distribution images are rejected" in run_evaluate(tmp_path / "bundle", *flags)
    with pytest.raises(RennError, match="has no familiarity score"):
        run_evaluate(tmp_path / "without.keras", *flags)


def test_bundle_predictor_sends_remainder_singly_to_local_processor():
    calls = []

    def classify(images, pack=None):
        calls.append((len(images), pack))
        return [SimpleNamespace(scores=image.ravel()) for image in images]

    manifest = SimpleNamespace(counterparts="images", d=3, familiarity=None)
    bundle = BundlePredictor(SimpleNamespace(manifest=manifest, classify=classify))
    images = np.uint8([5, 1, 5, 2, 3, 4]).reshape(6, 1, 1, 1)
    assert bundle.predict(images).ravel().tolist() == [5, 1, 5, 2, 3, 4]
    assert calls == [(3, None), (2, False)]


@pytest.mark.slow
def test_evaluate_sends_only_full_packs_to_server(tmp_path, caplog):
    bundle = get_tiny_bundle().copy(tmp_path)
    edit_manifest(bundle, counterparts="images")
    images = make_images(8)
    images[1] = images[0]
    labels = np.arange(8) % 4
    np.savez(tmp_path / "toy.npz", x_train=make_images(8, 1), y_train=labels, x_test=images, y_test=labels)
    with run_scripted_server() as server:
        flags = ["--data", tmp_path / "toy.npz", "--server", server.url, "--json"]
        assert json.loads(run_evaluate(bundle, *flags))["images"] == 6
        with pytest.raises(RennError, match="there are only 1"):
            run_evaluate(bundle, *flags, "--limit", 1)
    assert [len(parse_request_rows(request["body"])) for request in server.requests] == [2]
    assert "Skipped 2 of 8 images" in caplog.text
