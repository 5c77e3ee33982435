import re
import threading
import zlib
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from renn_tf import audit, convert, export
from renn_tf.audit.attacks.baselines import run_direct_attack
from renn_tf.audit.attacks.gallery import run_gallery_attack
from renn_tf.audit.evaluation.evaluator import Evaluator
from renn_tf.audit.evaluation.gate import Threshold, find_gate_failures
from renn_tf.audit.evaluation.model import describe_model
from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.audit.simulation import fast_path
from renn_tf.audit.simulation.budget import BUDGETS
from renn_tf.audit.simulation.fast_path import LinearFastPath
from renn_tf.audit.simulation.simulator import simulate
from renn_tf.audit.simulation.target_loading import load_target
from renn_tf.client.local_processor import read_meta_graph
from renn_tf.client.manifest import Manifest
from renn_tf.methods.masked import secret_sharing
from renn_tf.modular import center
from tests.audit.report_text import JARGON, extract_visible_text
from tests.models.factories import mark_trained

BRIEF_BUDGET = replace(BUDGETS["tiny"], name="brief", train_count=800, test_count=150, gallery_size=1000)


@pytest.fixture(scope="module")
def model(clothes):
    """A trained network of two rounds."""
    keras.utils.set_random_seed(0)
    image = keras.Input((28, 28, 1))
    x = layers.Conv2D(8, 4, 4, activation="relu", name="stem")(layers.Rescaling(1 / 255)(image))
    x = layers.Flatten()(layers.Conv2D(16, 3, activation="relu")(x))
    source = keras.Model(image, layers.Dense(10, "softmax", name="last")(x))
    source.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    source.fit(*clothes.train.arrays()[:2], batch_size=64, verbose=0)
    return convert(source, "stem", "last", method="masked")


@pytest.fixture(scope="module")
def audit_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked")
    export.save_bundle(mark_trained(model), directory / "bundle")
    return directory


@pytest.fixture(scope="module")
def audit_result(audit_directory, clothes):
    report = audit.run(audit_directory / "bundle", clothes, audit_directory, BRIEF_BUDGET)
    return report.result, (audit_directory / "report.html").read_text()


def test_simulate_gives_each_server_all_rounds_and_control_unmasked_features(model, clothes):
    combined, first, second = simulate(load_target(model), clothes, BUDGETS["tiny"], seed=0).views
    assert first.context.intercepted.shape[1:] == (1, 7 * 7 * 8 + 5 * 5 * 16)
    unmasked = combined.context.intercepted[:, 0]
    np.testing.assert_array_equal(
        unmasked, center(second.context.intercepted - first.context.intercepted)[:, 0]
    )
    feature = model.extractor.predict_on_batch(combined.truth.images[:2].astype(np.float32))[0]
    assert np.corrcoef(feature.ravel(), unmasked[0, : feature.size])[0, 1] > 0.9999


def test_attacks_are_at_chance_on_each_server_and_succeed_on_control(audit_result):
    result, _ = audit_result
    for view in ("server_1", "server_2"):
        results = {
            name: attack_result
            for name, attack_result in result.attacks.items()
            if attack_result.view == view
        }
        for name in ("direct", "gallery", "inference_2", "intersection_10"):
            assert f"{view}/{name}" in results
        for name, attack_result in results.items():
            assert not any(is_leak(*pair) for pair in attack_result.figures.items()), name
    assert {topic.level for topic in result.verdict.topics.values()} == {"at chance"}
    assert result.summary["keyed_rmse"] < 0.6 * result.summary["mean_image_rmse"]
    assert result.keyed["membership_auc"].value == 1


def test_report_starts_with_proof_and_omits_rotation_terms(audit_result):
    result, report_html = audit_result
    text = extract_visible_text(report_html)
    assert result.verdict.decision.startswith("It is proven that one server alone learns nothing")
    section_titles = [
        "It is proven",
        "Our check of the proof",
        "Server 1's best guess",
        "What both servers reconstructed",
    ]
    assert sorted(section_titles, key=text.index) == section_titles
    assert all(condition in text for condition in result.model.guarantee["conditions"])
    assert not re.search(r"rotat|phase|counterpart|critic|candidate|\bkey\b|\bpack", text, re.IGNORECASE)
    assert not JARGON.search(text[: text.index("What the servers see")])
    for topic in result.verdict.topics.values():
        assert "no better than guessing" in topic.sentence and "%" not in topic.sentence
    assert "By:" not in report_html


def test_fast_path_matches_real_servers_exactly(model, audit_directory, clothes):
    images = clothes.test.arrays(5)[0]
    for source in (model, audit_directory / "bundle"):
        protocol_runner = load_target(source).protocol_runner
        fast, full = (
            protocol_runner.run(images, np.random.default_rng(0), use_real_servers)
            for use_real_servers in (False, True)
        )
        assert all(round_spec.fast_process._is_equivalent for round_spec in protocol_runner.rounds)
        np.testing.assert_array_equal(fast.scores, full.scores)
        np.testing.assert_array_equal(fast.requests[-1], full.requests[-1])


def test_fast_path_falls_back_for_nonlinear_servers():
    shares = np.random.default_rng(0).integers(-100, 100, (3, 2, 5)).astype(np.float32)
    np.testing.assert_array_equal(LinearFastPath(np.abs)(shares), np.abs(shares))


def test_gate_passes_correctly_masked_model(audit_result):
    conditions = ["bits>0", "membership_auc>0.65", "label_accuracy>0.25", "best_candidate_rmse<0.25"]
    assert find_gate_failures(audit_result[0], list(map(Threshold.parse, conditions))) == []


@pytest.mark.parametrize("flaw", ["in every request", "in both rounds"])
def test_reused_mask_is_detected_and_exploited(model, clothes, monkeypatch, flaw):
    share = secret_sharing.split_into_shares
    constant_entropy = np.random.default_rng(0).random((1, 400), np.float32)
    entropy_by_thread = {}

    def share_with_reused_mask(values, entropy):
        previous_entropy = entropy_by_thread.setdefault(threading.get_ident(), [])
        previous_entropy.append(np.resize(keras.ops.convert_to_numpy(entropy).T, (400, len(entropy))).T)
        masks = (
            np.tile(constant_entropy, (len(entropy), 1))
            if flaw == "in every request"
            else previous_entropy[-1 if values.shape[1] == 392 else -2]
        )
        return share(values, keras.ops.convert_to_tensor(masks))

    monkeypatch.setattr(secret_sharing, "split_into_shares", share_with_reused_mask)
    target = load_target(model)
    simulation = simulate(target, clothes, BUDGETS["tiny"], seed=0)
    assert simulation.masks["server_2"].numbers_with_reused_mask == 792
    assert describe_model(target, simulation, {}).limit_broken
    view = simulation.views[2]
    assert Evaluator(view).score(run_gallery_attack(view.context))["gallery_hit_rate"].value == 1
    assert is_leak(
        "reconstruction_rmse", Evaluator(view).score(run_direct_attack(view.context))["reconstruction_rmse"]
    )


@pytest.mark.slow
def test_image_derived_mask_is_detected(model, clothes, monkeypatch):
    share = secret_sharing.split_into_shares

    def share_with_image_seeded_mask(values, entropy):
        seeds = [zlib.crc32(row.tobytes()) for row in keras.ops.convert_to_numpy(values)]
        masks = [np.random.default_rng(seed).random(entropy.shape[1], np.float32) for seed in seeds]
        return share(values, keras.ops.convert_to_tensor(np.stack(masks)))

    monkeypatch.setattr(secret_sharing, "split_into_shares", share_with_image_seeded_mask)
    simulation = simulate(load_target(model), clothes, BUDGETS["tiny"], seed=0)
    assert simulation.masks["server_1"].requests_with_reused_mask >= 2 * BUDGETS["tiny"].repeated_count // 4


def test_convolve_in_float_rewrites_all_convolutions(audit_directory):
    graph = read_meta_graph(Manifest.load(audit_directory / "bundle").saved_model).graph_def
    for function in graph.library.function:
        fast_path._convolve_in_float(function)
    types = {node.attr["T"].type for node in list_graph_nodes(graph) if node.op == "Conv2D"}
    assert types == {tf.float32.as_datatype_enum}


def list_graph_nodes(graph):
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
