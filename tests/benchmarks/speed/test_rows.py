"""Each row that needs no download runs once, at a tiny size. No timing is asserted."""

import json
import sys

import pytest
import tensorflow as tf

from benchmarks import pages
from benchmarks.speed import cold_start, growth, rows, tables
from benchmarks.speed.fixtures import BenchmarkConfig
from benchmarks.speed.timing import Schedule
from renn_tf.errors import RennError

SINGLE_CALL = Schedule(rounds=1, sample_seconds=0)
TINY = BenchmarkConfig(
    width=0.125,
    batch_size=16,
    d_values=(3,),
    deep_architecture="lenet",
    key_architecture="lenet",
    key_d_values=(2,),
    growth_d_values=(2,),
    growth_batch_sizes=(16,),
    slow=SINGLE_CALL,
    quick=SINGLE_CALL,
)
NAMES = [name for name in rows.ROWS if name not in (*rows.EXTRAS, "masked")]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("speed")
    rows.run_rows(NAMES[1:], TINY, output_directory, output_directory)
    # Optimizing four training graphs takes seconds, and each runs only three steps.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        rows.run_rows(NAMES[:1], TINY, output_directory, output_directory)
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    return output_directory


@pytest.fixture(scope="module")
def results(output_directory):
    return json.loads((output_directory / "speed.json").read_text())


def get_macs(row):
    return {name: measurement.get("macs") for name, measurement in row["figures"].items()}


@pytest.mark.slow
def test_run_rows_merges_results_into_single_file_and_page(output_directory, results):
    assert set(results) == set(NAMES)
    assert all(
        len(measurement["seconds"]) == 1
        for row in results.values()
        for measurement in row["figures"].values()
    )
    page = (output_directory / "speed.md").read_text(encoding="utf-8")
    assert "## One image, and two" in page and "## Against homomorphic encryption" not in page
    comparisons = tables.list_comparisons(results)
    assert len(comparisons) == 9
    assert all(
        f"| {comparison.workload} |" in page and comparison.result in page for comparison in comparisons
    )
    assert "| Prediction | pixels, 1,024 to 10,240 | 10× |" in page


@pytest.mark.slow
def test_training_macs_increase_with_each_variant(results):
    counts = get_macs(results["train-lenet"])
    assert counts["plain"] < counts["extra_layers"] < counts["d3_critic_off"] < counts["d3"]


@pytest.mark.slow
def test_pack_amortizes_server_macs(results):
    counts = get_macs(results["one-image"])
    assert counts["extra_layers"] == counts["extra_layers_batch3"] < counts["d3_packed"] < counts["d3"]


@pytest.mark.slow
def test_key_graph_rotates_full_feature(results):
    counts, feature_size = get_macs(results["key"]), 16 * 16 * 4
    assert 2 * 2 * feature_size <= counts["d2_key"] < counts["d2_rest"]


@pytest.mark.slow
def test_growth_memory_and_macs_scale_with_pixels(results):
    (_, first), (_, last) = results["growth"]["axes"]["pixels"]
    for workload in ("training", "prediction"):
        small, large = (results["growth"]["figures"][f"{workload}_{point}"] for point in (first, last))
        assert large["bytes"][0] > 3 * small["bytes"][0] and large["macs"] > 3 * small["macs"]


def test_growth_axes_vary_single_parameter():
    axes = growth.make_axes(BenchmarkConfig())
    assert list(axes["d"].values()) == [(d, 16, 32, 32) for d in (2, 4, 8, 16)]
    assert list(axes["batch size"].values()) == [(2, 16, 32, 32), (2, 128, 32, 32)]
    assert axes["pixels"] == {1024: (2, 16, 32, 32), 10240: (2, 16, 80, 128)}


def test_measure_command_excludes_parent_memory():
    small = cold_start.measure_command(sys.executable, "-S", "-c", "pass")[1]
    large = cold_start.measure_command(sys.executable, "-S", "-c", "held = b'x' * 60_000_000")[1]
    assert small < 50e6 < large < 120e6


def test_measure_command_raises_on_failure():
    with pytest.raises(RennError, match="failed: broken"):
        cold_start.measure_command(sys.executable, "-S", "-c", "raise SystemExit('broken')")


def test_run_rows_rejects_unknown_row_before_measuring(tmp_path):
    with pytest.raises(RennError, match="Did you mean 'growth'"):
        rows.run_rows(["key", "growht"], TINY, tmp_path, tmp_path)
    assert not list(tmp_path.iterdir())


def test_committed_page_matches_results():
    committed = (pages.DIRECTORY / "speed.md").read_text(encoding="utf-8")
    assert committed == rows.render_page(rows.read_rows(pages.RESULTS / "speed.json"))
