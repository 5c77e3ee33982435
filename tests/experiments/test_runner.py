import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from renn_tf import data, zoo
from renn_tf.cli.main import app
from renn_tf.errors import RennError
from renn_tf.experiments.datasets import DATASETS
from renn_tf.experiments.grid import GRID
from renn_tf.experiments.metrics import TABLE_METRICS
from renn_tf.experiments.plan import Run
from renn_tf.experiments.results import read_result
from renn_tf.experiments.runner import Runner
from tests.data.mock_tfds import mock_dataset

RUN = "lenet-cifar10_vehicles-d2"
TINY = ("--epochs", 1, "--width", 0.1, "--limit", 128)


def run_reproduce(*arguments):
    return CliRunner().invoke(app, ["reproduce", *map(str, arguments)], catch_exceptions=False).stdout


def read_run_result(output_directory):
    return read_result(output_directory / "results" / f"{RUN}.json")


@pytest.fixture(scope="module")
def local_dataset(tmp_path_factory):
    """A small 10-class file that substitutes for CIFAR-10."""
    path, sample = tmp_path_factory.mktemp("data") / "ten.npz", data.load("sample")
    (x_train, y_train, _), (x_test, y_test, _) = sample.train.arrays(200), sample.test.arrays(128)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


@pytest.fixture(scope="module")
def completed_directory(local_dataset, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs")
    common_arguments = (RUN, "--out", output_directory, "--data", f"cifar10={local_dataset}")
    run_reproduce(*common_arguments, *TINY, "--stage", "train")
    assert read_run_result(output_directory).audit is None
    run_reproduce(*common_arguments, "--effort", "tiny", "--stage", "time", "--stage", "audit")
    return output_directory


@pytest.mark.slow
def test_reproduce_records_all_table_metrics(completed_directory):
    result = read_run_result(completed_directory)
    assert [name for name, metric in TABLE_METRICS.items() if metric.extract(result) is None] == []
    assert result.budget == (1, 128, 0.1)
    assert result.training.source == "ten.npz" and "keras" in result.audit.versions
    full_audit = json.loads((completed_directory / RUN / "audit" / "audit.json").read_text())
    attack_accuracy = full_audit["attacks"]["inference_2"]["figures"]["private_label_accuracy"]["value"]
    assert TABLE_METRICS["inference_2"].extract(result).value == pytest.approx(
        100 * (1 - attack_accuracy), abs=0.01
    )
    tables = (completed_directory / "tables.md").read_text(encoding="utf-8")
    assert f"| ours | **{100 * (1 - result.test.accuracy):.2f}%** |" in tables


@pytest.mark.slow
def test_reproduce_skips_completed_stages(completed_directory, tmp_path):
    before = read_run_result(completed_directory)
    missing_data_arguments = ("--data", f"cifar10={tmp_path / 'gone.npz'}")
    assert (
        run_reproduce(RUN, "--out", completed_directory, *missing_data_arguments, *TINY, "--effort", "tiny")
        .strip()
        .endswith("tables.md")
    )
    assert read_run_result(completed_directory) == before


@pytest.mark.slow
def test_train_skips_result_with_default_options_omitted(completed_directory, tmp_path):
    stored = json.loads((completed_directory / "results" / f"{RUN}.json").read_text())
    del stored["settings"]["options"]["critic_weight"]
    del stored["settings"]["recipe"]["temperature"]
    (tmp_path / f"{RUN}.json").write_text(json.dumps(stored))
    Runner(tmp_path, tmp_path, recipe={"epochs": 1}, width=0.1, limit=128).train(GRID.runs[RUN])
    assert json.loads((tmp_path / f"{RUN}.json").read_text()) == stored


@pytest.mark.slow
def test_reproduce_times_untrained_run_then_trains_with_recipe_options(local_dataset, tmp_path, eager):
    name = "lenet-cifar10-d3_recipe"
    common_arguments = (name, "--out", tmp_path, "--data", f"cifar10={local_dataset}", *TINY)
    path = tmp_path / "results" / f"{name}.json"
    run_reproduce(*common_arguments, "--stage", "time")
    assert json.loads(path.read_text())["time"]["seconds"] > 0
    assert "| none, width 0.1 | timed on" in (tmp_path / "tables.md").read_text(encoding="utf-8")
    with pytest.raises(RennError, match="Run the train stage first"):
        Runner(tmp_path, path.parent).audit(GRID.runs[name])
    run_reproduce(*common_arguments, "--stage", "train")
    trained = json.loads(path.read_text())
    assert "untrained" not in trained and trained["model"]["options"]["block_width"] == 10


@pytest.mark.slow
def test_train_uses_and_records_initial_preset_and_teacher(tmp_path, eager):
    start, teacher = "lenet_fashion_mnist", "lenet_fashion_mnist_bounded"
    frozen_recipe = {"epochs": 1, "learning_rate": 0.0}
    run = Run("run", "lenet", "fashion_mnist", "plain", recipe=frozen_recipe, start=start, teacher=teacher)
    runner = Runner(tmp_path, tmp_path, {"fashion_mnist": "sample"}, limit=64)
    runner.train(run)

    first_kernel = runner.load_model(run).extractor.weights[0]
    np.testing.assert_array_equal(first_kernel, zoo.load(start).extractor.weights[0])
    settings = runner.get_trained_result(run).settings
    assert settings.start.sha256 == zoo.presets()[start]["run"]["model"]["sha256"]
    assert settings.teacher.sha256 == zoo.presets()[teacher]["run"]["model"]["sha256"]
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["run"]["teacher"]
    with pytest.raises(RennError, match="was trained with teacher="):
        runner.train(replace(run, teacher=None))


def test_tuned_run_builds_with_recipe_options():
    examples = data.from_arrays(np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3)), np.arange(20) % 2)
    run = replace(GRID.runs["lenet-cifar10-d3_recipe"], options={"width": 0.125})
    assert run.build(examples).metadata["options"]["block_stride"] == 2


@pytest.mark.slow
def test_runner_rejects_changed_settings_and_preserves_result(completed_directory, local_dataset):
    before, (run,) = read_run_result(completed_directory), GRID.select([RUN])
    runner_arguments = (completed_directory, completed_directory / "results", {"cifar10": str(local_dataset)})
    with pytest.raises(RennError, match=r"trained with epochs=1\. .*`overwrite=True`"):
        Runner(*runner_arguments, {"epochs": 2}, width=0.1, limit=128).train(run)
    with pytest.raises(RennError, match="audited with effort=tiny"):
        Runner(*runner_arguments).audit(run)
    with pytest.raises(RennError, match="1 of 1 runs failed"):
        run_reproduce(
            RUN,
            "--out",
            completed_directory,
            "--data",
            f"cifar10={local_dataset}",
            "--width",
            -1,
            "--overwrite",
        )
    assert (
        read_run_result(completed_directory) == before
        and (completed_directory / RUN / "model.keras").exists()
    )


@pytest.mark.slow
def test_audit_rejects_model_with_wrong_hash(completed_directory, tmp_path):
    shutil.copytree(completed_directory, tmp_path, dirs_exist_ok=True)
    with (tmp_path / RUN / "model.keras").open("ab") as file:
        file.write(b" ")
    runner = Runner(tmp_path, tmp_path / "results", overwrite=True)
    with pytest.raises(RennError, match="is not the model of"):
        runner.audit(GRID.runs[RUN])
    assert runner.run(GRID.select(["lenet-cifar10-d?"]), ["audit"]) == [f"lenet-cifar10-d{d}" for d in "235"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name the runs"),
        (("short", "--data", "cifar10.npz"), "NAME=DATA"),
        (("short", "--data", "cifar-10=a.npz"), "Did you mean 'cifar10'"),
        (("short", "--effort", "ful"), "Did you mean 'full'"),
    ],
)
def test_reproduce_rejects_invalid_arguments(arguments, message, tmp_path):
    with pytest.raises(RennError, match=message):
        run_reproduce(*arguments, "--out", tmp_path)


def test_reproduce_lists_one_name_per_line():
    assert run_reproduce("short", "--list").splitlines() == GRID.sets["short"]


def test_vehicle_dataset_uses_original_classes_as_private_labels(local_dataset):
    split = DATASETS["cifar10_vehicles"].load({"cifar10": str(local_dataset)}, None, None).train
    assert set(split.private_labels[split.labels == 1]) == {0, 1, 8, 9}
    assert set(split.private_labels[split.labels == 0]) == {2, 3, 4, 5, 6, 7}


def test_dataset_rejects_local_copy_with_wrong_class_count(local_dataset):
    with pytest.raises(RennError, match=r"cifar100 must have 100 classes.*with 10 classes"):
        DATASETS["cifar100"].load({"cifar100": str(local_dataset)}, None, None)


@pytest.mark.slow
def test_reproduce_trains_celeba_from_tfds(tmp_path, eager):
    with mock_dataset("celeb_a", tmp_path, 4, ("train", "validation", "test")):
        tiny = ("--epochs", 1, "--width", 0.02, "--stage", "train")
        run_reproduce("alexnet-celeba-plain", "--out", tmp_path / "runs", "--data-dir", tmp_path, *tiny)
    lines = (tmp_path / "runs" / "tables.md").read_text(encoding="utf-8").splitlines()
    assert "| ours | **" in lines[next(i for i, line in enumerate(lines) if "14.17%" in line) + 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "builder", "classes"),
    [
        ("lenet-cifar100-plain", "cifar100", 100),
        ("resnet56-cifar100_coarse-extra_layers", "cifar100", 20),
        ("vgg16-cub-d3", "caltech_birds2011", 200),
    ],
)
def test_tfds_dataset_matches_model_output_shape(name, builder, classes, tmp_path):
    run = GRID.runs[name]
    with mock_dataset(builder, tmp_path, 2):
        loaded = Runner(tmp_path, tmp_path, data_dir=tmp_path).load_data(run, None)
    model = replace(run, options={**run.options, "width": 0.03}).build(loaded)
    assert np.asarray(model(loaded.test.arrays()[0])).shape == (2, classes)
