from dataclasses import replace

import pytest
from PIL import Image

from benchmarks import frontier, pages
from renn_tf import costs, data
from renn_tf.experiments.results import write_result
from tests.experiments.fake_results import make_result


def test_committed_page_matches_results():
    committed = (pages.DIRECTORY / "methods.md").read_text(encoding="utf-8")
    assert committed == frontier.render_page(frontier.PLAN.read_results(frontier.RESULTS))
    assert (frontier.PLOT in committed) == (pages.DIRECTORY / frontier.PLOT).exists()


@pytest.mark.parametrize(
    ("baseline_accuracy", "recommendation"),
    [(0.93, "bought no measurable accuracy"), (0.8, "bought measurable accuracy at 3 of 3")],
)
def test_recommendation_depends_on_baseline_accuracy(baseline_accuracy, recommendation, tmp_path):
    for name, run in frontier.PLAN.runs.items():
        write_result(
            tmp_path / f"{name}.json",
            make_result(0.9 if run.audited else baseline_accuracy, audited=run.audited),
        )
    frontier.write_page(tmp_path, tmp_path)
    text = (tmp_path / "methods.md").read_text(encoding="utf-8")
    assert recommendation in text and "| LeNet: not split | 2.0 M | 6.0 M | 25% | 0 B |" in text
    with Image.open(tmp_path / frontier.PLOT) as plot:
        assert len(plot.getcolors(2**16)) > 10


def test_on_device_baseline_is_bounded_encoder_without_noise_or_server():
    sample = data.load("sample")
    baseline, bounded = (
        replace(run, options={**run.options, "width": 0.25}).build(sample)
        for run in frontier.PLAN.select(["lenet-on_device", "lenet-bounded_8"])
    )
    baseline_costs = costs.measure(baseline)
    assert baseline_costs.server_macs == 0 and baseline.noise is None and baseline.num_classes == 10
    assert baseline_costs.device_macs == pytest.approx(costs.count_macs(bounded.extractor), rel=0.01)
