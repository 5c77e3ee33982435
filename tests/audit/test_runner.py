import json
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image

from renn_tf import RennError, audit, data
from renn_tf.audit import scheduler
from renn_tf.audit.attack import Attack, Guess
from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.audit.evaluation.summary import SUMMARY_KEYS

PAPER_ATTACKS = {"inversion_1", "inversion_2", "inference_1", "inference_2", "inference_3"} | {
    f"inference_4_k{k}" for k in (1, 3, 5)
}


def test_run_reports_plain_split_as_exposed(plain_audit):
    summary = plain_audit[0].summary
    assert summary["reconstruction_rmse"] < 0.5 * summary["mean_image_rmse"]
    assert summary["gallery_hit_rate"] == 1
    assert summary["label_accuracy"] > 0.75
    assert summary["private_label_accuracy"] > 0.6
    assert summary["phase_error"] is None
    assert summary["membership_auc"] == summary["membership_hit_rate"] == summary["gallery_10_hit_rate"] == 1
    assert {plain_audit[0].verdict[topic]["level"] for topic in ("picture", "person", "label")} == {"exposed"}


def test_run_reports_no_server_gain_for_untrained_server(plain_audit):
    report = plain_audit[0]
    assert report.summary["device_only_accuracy"] > 0.8 > report.summary["accuracy"]
    assert "The server adds nothing" in report.verdict["server"]
    assert any("If it is untrained" in problem for problem in report.document["problems"])


def test_run_finds_no_leak_in_pure_noise(noise_audit):
    attacks = noise_audit[0].result.attacks
    assert set(attacks) >= PAPER_ATTACKS | {"phase_search", "ica", "likelihood_10", "intersection_2", "keyed"}
    for name, result in attacks.items():
        for metric, estimate in result.figures.items():
            assert not is_leak(metric, estimate), (name, metric, estimate)
    assert noise_audit[0].verdict["picture"]["level"] == "undecided"


def test_report_warns_when_attackers_learn_nothing(noise_audit, plain_audit):
    assert "Do not read that as protection" in str(noise_audit[0])
    assert "Do not read that as protection" not in str(plain_audit[0])
    assert "tiny effort" in str(plain_audit[0])


def test_run_saves_all_metrics_with_intervals(plain_audit):
    report, out = plain_audit
    saved = json.loads((out / "audit.json").read_text())
    assert saved["summary"] == report.summary
    assert set(saved["summary"]) == set(SUMMARY_KEYS)
    assert set(saved["attacks"]) >= PAPER_ATTACKS
    assert "no phase" in saved["skipped"]["phase_search"]["reason"]
    for result in saved["attacks"].values():
        for estimate in result["figures"].values():
            assert estimate["low"] - 1e-9 <= estimate["value"] <= estimate["high"] + 1e-9
            assert estimate["count"] == saved["samples"]["test"]
    assert Image.open(out / "reconstructions.png").width > 600


def test_report_bound_scales_with_request_count(noise_audit):
    document = noise_audit[0].document
    assert [row["requests"] for row in document["repeats"]] == [1, 2, 5, 10]
    assert [row["bits"] for row in document["repeats"]] == pytest.approx([0.01, 0.02, 0.05, 0.1])
    assert "at most 0.01 bits" in str(noise_audit[0])


@pytest.mark.parametrize(
    "attack_function",
    [
        lambda context: Guess(gallery=np.full((len(context.intercepted), len(context.gallery)), np.nan)),
        lambda context: Guess(labels={"label": np.full((len(context.intercepted), 10), np.inf)}),
        lambda context: Guess(),
        lambda context: np.linalg.inv(np.zeros((2, 2))),
    ],
)
def test_run_saves_no_report_after_failed_attack(
    attack_function, small_lenet, clothes, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        scheduler,
        "list_attacks",
        lambda: [Attack(name="broken", title="", description="", run=attack_function)],
    )
    with pytest.raises(RennError, match=r"'broken' failed.*understate"):
        audit.run(small_lenet("plain"), clothes, tmp_path, effort="tiny")
    assert not list(tmp_path.iterdir())


def test_run_rejects_non_finite_model(small_lenet, clothes):
    model = small_lenet("noisy")
    model.noise.stddev = np.inf
    with pytest.raises(RennError, match="returns NaN or infinity"):
        audit.run(model, clothes, effort="tiny")
    model.extractor.set_weights([np.full_like(weight, np.nan) for weight in model.extractor.get_weights()])
    with pytest.raises(RennError, match="NaN or infinite weights"):
        audit.run(model, clothes, effort="tiny")


def test_run_rejects_invalid_arguments(small_lenet, clothes, grouped_clothes):
    model = small_lenet("plain")
    with pytest.raises(RennError, match="Did you mean 'quick'"):
        audit.run(model, clothes, effort="quik")
    with pytest.raises(RennError, match="seed"):
        audit.run(model, clothes, seed=-1)
    with pytest.raises(RennError, match=r"keras\.Input"):
        audit.run(keras.Sequential(), clothes)
    with pytest.raises(RennError, match="only to a standalone encoder"):
        audit.run(model, clothes, pixel_range=(0, 1))
    with pytest.raises(RennError, match=r"data\.load"):
        audit.run(model, "sample")
    with pytest.raises(RennError, match="2 classes and the model has 10"):
        audit.run(model, grouped_clothes)
    with pytest.raises(RennError, match=r"image_shape=\(28, 28, 1\)"):
        audit.run(model, data.load("sample", image_shape=(14, 14)))
    with pytest.raises(RennError, match="at least 4 images in the test split"):
        audit.run(model, replace(clothes, test=clothes.test.sample(2)))
