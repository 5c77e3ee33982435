"""Each attack on a model where it must succeed. The negative control is in test_runner.py."""

import keras
import numpy as np
import pytest

from renn_tf import data
from renn_tf.audit.attack import Guess, NotApplicable
from renn_tf.audit.attacks import generator, list_attacks
from renn_tf.audit.attacks.repeated_requests import find_common_phases
from renn_tf.audit.evaluation.metrics import METRICS
from renn_tf.audit.evaluation.statistics import is_leak
from renn_tf.audit.evaluation.summary import select_strongest
from renn_tf.audit.records import AttackResult
from renn_tf.audit.simulation.phase_geometry import compute_angles

ATTACKS = {attack.name: attack for attack in list_attacks()}
# For each attack on a `renn` bundle: a metric, and the threshold that the attack must surpass.
RENN_THRESHOLDS = {
    **dict.fromkeys(
        ["generator_range", "generator_latent", "which_of_d", "input_search"], ("first_phase_error", 0.5)
    ),
    **dict.fromkeys(["intersection_2", "intersection_5", "intersection_10"], ("first_phase_error", 0.1)),
    **dict.fromkeys(["phase_search", "ica"], ("phase_error", 0.5)),
    **dict.fromkeys(["invariants", "inversion_1", "keyed"], ("reconstruction_rmse", 0.25)),
    "processor_output": ("label_accuracy", 0.3),
    **dict.fromkeys([name for name in ATTACKS if name.startswith("inference")], ("label_accuracy", 0.3)),
    "gallery": ("gallery_hit_rate", 0.99),
}
SHORT_CODE_ATTACKS = ["likelihood", "likelihood_2", "likelihood_5", "likelihood_10", "keyed_likelihood"]


def score_attack(name, context, evaluator, *keys):
    return {
        metric: estimate.value
        for metric, estimate in evaluator.score(ATTACKS[name].run(context, *keys)).items()
    }


@pytest.fixture(scope="module")
def packed(simulate_view, small_lenet):
    return simulate_view(small_lenet("renn", d=3, counterparts="images"), width=16, scorer_steps=400)


@pytest.fixture(scope="module")
def bounded(simulate_view, small_lenet, clothes):
    """A short-code target with centered codes. Uncentered codes give too few hits to rank the attacks."""
    model = small_lenet("bounded", d=3, bits=16, code_size=8)
    code = model.extractor.get_layer("code")
    codes = keras.Model(model.extractor.input, code.output).predict_on_batch(clothes.train.arrays(256)[0])
    code.bias.assign(-codes.mean(axis=0))
    return simulate_view(model, test_count=600, gallery_size=600)


def test_all_registered_attacks_have_success_test():
    assert set(ATTACKS) == {
        *RENN_THRESHOLDS,
        *SHORT_CODE_ATTACKS,
        "direct",
        "blend",
        "inversion_2",
        "lattice",
    }  # test_lattice.py covers "lattice"


@pytest.mark.slow
@pytest.mark.parametrize("name", RENN_THRESHOLDS)
def test_attack_succeeds_on_renn_bundle(audited_bundle, name):
    metric, threshold = RENN_THRESHOLDS[name]
    estimate = audited_bundle.result.attacks[name].figures[metric]
    assert METRICS[metric].leak * (estimate.value - threshold) > 0
    assert is_leak(metric, estimate)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT_CODE_ATTACKS)
def test_attack_succeeds_on_short_code(bounded, name):
    context, evaluator = bounded
    keys = [evaluator.truth.phases] if ATTACKS[name].needs_key else []
    guess = ATTACKS[name].run(context, *keys)
    assert is_leak("membership_auc", evaluator.score(Guess(gallery=guess.gallery))["membership_auc"])


def test_direct_attack_succeeds_on_plain_split(plain_audit):
    estimates = plain_audit[0].result.attacks["direct"].figures
    assert all(
        is_leak(metric, estimates[metric]) for metric in ("reconstruction_rmse", "private_label_accuracy")
    )


@pytest.mark.slow
def test_phase_search_unmixes_pack_but_cannot_identify_input(packed):
    result = score_attack("phase_search", *packed)
    assert result["phase_error"] < 0.25
    assert (
        result["best_candidate_rmse"]
        < score_attack("keyed", *packed, packed[1].truth.phases)["reconstruction_rmse"] + 0.02
    )
    assert result["which_of_d_accuracy"] < 0.6
    assert result["best_candidate_label_accuracy"] > 0.6 > result["label_accuracy"]


@pytest.mark.slow
def test_blend_attack_beats_mean_image_on_pack(packed):
    estimate = packed[1].score(ATTACKS["blend"].run(packed[0]))["reconstruction_rmse"]
    assert is_leak("reconstruction_rmse", estimate)


@pytest.mark.slow
def test_inversion_2_succeeds_with_enough_training(simulate_view, small_lenet):
    context, evaluator = simulate_view(small_lenet("renn", d=2), width=16, inverter_steps=200)
    assert is_leak(
        "reconstruction_rmse", evaluator.score(ATTACKS["inversion_2"].run(context))["reconstruction_rmse"]
    )


@pytest.mark.slow
def test_ica_unmixes_pack(packed):
    assert score_attack("ica", *packed)["phase_error"] < 0.35


def test_gallery_attack_ranks_input_in_top_d(packed):
    assert score_attack("gallery", *packed)["gallery_hit_rate"] == 1


@pytest.mark.slow
def test_intersection_recovers_phase_from_two_requests(packed):
    assert score_attack("intersection_2", *packed)["first_phase_error"] < 0.1


def test_generator_attack_skips_packed_requests(packed):
    with pytest.raises(NotApplicable):
        ATTACKS["generator_range"].run(packed[0])


def test_generate_counterparts_matches_generator(simulate_view, small_lenet):
    model = small_lenet("renn", d=3)
    latents = np.random.default_rng(0).standard_normal((5, model.generator.input_shape[1]), dtype=np.float32)
    expected = model.generator.predict_on_batch(latents).reshape(5, -1)
    actual = generator._generate_counterparts(simulate_view(model)[0], latents)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_likelihood_attack_beats_gallery_attack_and_improves_with_repeats(bounded):
    context, evaluator = bounded

    def compute_hit_rate(name, *keys):
        guess = ATTACKS[name].run(context, *keys)
        return evaluator.score(Guess(gallery=guess.gallery))["gallery_hit_rate"].value

    single_request_rate = compute_hit_rate("likelihood")
    assert (
        compute_hit_rate("gallery")
        < single_request_rate
        < compute_hit_rate("keyed_likelihood", evaluator.truth.phases)
    )
    assert single_request_rate < compute_hit_rate("likelihood_2") < compute_hit_rate("likelihood_10")


def test_find_common_phases_returns_consistent_sign():
    rng = np.random.default_rng(0)
    components = rng.standard_normal((20, 5, 4, 200))
    components[:, :, 0] = rng.standard_normal((20, 1, 200)) + 0.3 * components[:, :, 0]
    keys = np.linalg.qr(rng.standard_normal((20, 5, 4, 4)))[0]
    phases = find_common_phases(keys @ components)
    errors = np.stack([compute_angles(phases[:, [r]], keys[:, r, :, 0])[:, 0] for r in range(5)], axis=1)
    assert ((errors < 0.3).all(axis=1) | (errors > np.pi - 0.3).all(axis=1)).all()


@pytest.mark.slow
def test_strongest_estimates_expose_rare_leaking_attribute(simulate_view, small_lenet, clothes):
    def load_with_attributes(split, count):
        images, labels, _ = split.arrays(count)
        random_attributes = np.random.default_rng(count).random((count, 9)) < 0.5
        return (
            images,
            np.stack([labels < 5, labels % 2], 1) * 1.0,
            np.column_stack([random_attributes, labels == 1]) * 1.0,
        )

    (x, y, private), (x_test, y_test, private_test) = (
        load_with_attributes(clothes.train, 600),
        load_with_attributes(clothes.test, 300),
    )
    dataset = data.from_arrays(x, y, x_test, y_test, private_train=private, private_test=private_test)
    context, evaluator = simulate_view(
        small_lenet("noisy", classes=2, multi_label=True), dataset, test_count=300, gallery_size=400
    )
    for name in ("direct", "inference_4_k3"):
        guess = ATTACKS[name].run(context)
        result = AttackResult(
            title="",
            view="",
            description="",
            group="stronger",
            requests=1,
            figures=evaluator.score(guess),
            attributes=dict(zip("0123456789", evaluator.score_attributes(guess), strict=True)),
        )
        best = select_strongest({name: result})
        worst = best["worst_private_attribute_accuracy"]
        assert best["private_label_accuracy"].value < 0.6
        assert worst.attribute == "9" and worst.low > 0.75
        leaking_attributes = [
            key
            for key, estimate in result.attributes.items()
            if is_leak("worst_private_attribute_accuracy", estimate)
        ]
        assert leaking_attributes == ["9"]
