import json
from pathlib import Path

import pytest

from renn_tf.errors import RennError
from renn_tf.experiments.grid import GRID, PAPER_VALUES
from renn_tf.experiments.metrics import TABLE_METRICS, TableMetric
from renn_tf.experiments.results import read_result, write_result
from renn_tf.experiments.tables import format_baseline_table, format_leakage_table, format_paper_tables
from tests.experiments.fake_results import make_result


def parse_cells(line):
    return [cell.strip() for cell in line.split("|")[3:-1]]


def test_paper_tables_show_each_reported_value_and_grid_has_its_run(monkeypatch):
    monkeypatch.setattr(TableMetric, "format_value", lambda *_: "1")
    text = "\n".join(format_paper_tables(dict.fromkeys(GRID.runs, make_result())).values())
    paper_cells = [
        cell for line in text.splitlines() if "| paper |" in line for cell in parse_cells(line) if cell != "–"
    ]
    reported_values = [
        (f"{network}-{variant}", TABLE_METRICS[metric].format_string.format(value))
        for metric, table in PAPER_VALUES.items()
        for network, row in table.items()
        for variant, value in row.items()
    ]
    assert sorted(paper_cells) == sorted(cell for _, cell in reported_values)
    assert {name for name, _ in reported_values} - set(GRID.sets["paper"]) == {"resnet56-cifar10-homomorphic"}


def test_paper_tables_put_measured_row_below_paper_row_and_omit_unmeasured_networks():
    _, _, paper, measured, *rest = format_paper_tables({"lenet-cifar10-d3": make_result(0.875)})[
        "2"
    ].splitlines()
    assert parse_cells(paper) == [
        "19.78%",
        "21.52%",
        "24.15%",
        "27.53%",
        "34.43%",
        "17.95%",
        "11.45%",
        "11.39%",
    ]
    assert parse_cells(measured) == [""] * 6 + ["**12.50%**", ""]
    assert not rest


def test_baseline_table_requires_equal_budget():
    results = {
        "resnet32-cifar10-plain": make_result(0.8, width=0.5),
        "resnet32-cifar10-d3_recipe": make_result(0.79, width=0.5),
        "resnet32-cifar10-d3": make_result(0.7, width=0.5),
        "resnet44-cifar10-plain": make_result(0.8, epochs=2),
        "resnet44-cifar10-d3_recipe": make_result(0.9),
        "resnet56-cifar10-plain": make_result(0.8),
    }
    assert format_baseline_table(results).splitlines()[2:] == [
        "| ResNet-32, CIFAR-10 | paper's | 0.5 | 5 × 45,000 | 80.00% | 70.00% | -10.00 ± 1.2 | 25% |",
        "| ResNet-32, CIFAR-10 | recipe | 0.5 | 5 × 45,000 | 80.00% | 79.00% | -1.00 ± 1.1 | 25% |",
    ]


def test_leakage_table_adds_row_for_worse_path():
    weaker = {"best_candidate_rmse": 0.102, "gallery_hit_rate": 0.49}
    generated = make_result(summary=weaker)
    packed = make_result(summary=weaker | {"reconstruction_rmse": 0.11, "label_accuracy": 0.75})
    rows = format_leakage_table({"generated": generated, "d = 3": packed}).splitlines()[2:]
    assert [row.split("|")[1].strip() for row in rows] == ["generated", "d = 3", "d = 3, packed or alone"]
    assert parse_cells(rows[1]) == ["0.200", "0.100", "", "", "50.00%", "30.0%", "", "0.100"]
    assert parse_cells(rows[2]) == ["0.110", "0.100", "", "", "50.00%", "75.0%", "", ""]


def test_plan_selects_runs_by_set_name_and_pattern():
    selected = GRID.select(["short-resnet20", "resnet20-cifar10-d?", "vgg16-cub-bounded"])
    assert [run.name.rpartition("-")[2] for run in selected] == [
        "plain",
        "extra_layers",
        "d2",
        "d3",
        "d5",
        "bounded",
    ]
    with pytest.raises(RennError, match=r"No run matches 'lenet'.*short"):
        GRID.select(["lenet"])


def test_short_set_uses_single_recipe():
    assert len({str(run.recipe) for run in GRID.select(["short"])}) == 1


@pytest.mark.parametrize("content", [b'{"format_ver', b"[]", b'{"format_version": 2}', b"\xff"])
def test_read_results_names_corrupt_file(content, tmp_path):
    (tmp_path / "lenet-cifar10-d2.json").write_bytes(content)
    with pytest.raises(RennError, match=r"lenet-cifar10-d2\.json"):
        GRID.read_results(tmp_path)


def collect_leaves(value, path=()):
    if isinstance(value, dict):
        return {leaf for key, child in value.items() for leaf in collect_leaves(child, (*path, key))}
    return {(path, tuple(value) if isinstance(value, list) else value)}


def test_stored_result_round_trips_without_loss(tmp_path):
    paths = list((Path(__file__).parents[2] / "benchmarks/results/paper").glob("*.json"))
    assert paths
    for path in paths:
        write_result(tmp_path / "copy.json", read_result(path))
        copy = json.loads((tmp_path / "copy.json").read_bytes())
        assert collect_leaves(json.loads(path.read_bytes())) <= collect_leaves(copy), path.name
