"""Simulate a one-server target (`encoding="numbers"`): single-image requests, and packs of d images."""

from dataclasses import replace

import numpy as np

from renn_tf.audit.records import Role
from renn_tf.audit.simulation.budget import MAX_REPEATS
from renn_tf.audit.simulation.context import AttackContext, Requests, View
from renn_tf.audit.simulation.phase_geometry import project_onto_phase
from renn_tf.audit.simulation.pooling import extract_device_features, extract_labeled_features
from renn_tf.audit.simulation.samples import AuditSamples, LabeledImages
from renn_tf.audit.simulation.target import Target


def simulate_views(target: Target, samples: AuditSamples, rng: np.random.Generator) -> list[View]:
    """Return the view of the default path and, if the target can pack, a smaller one of the alternate."""
    budget = samples.budget
    train = samples.train
    validation = samples.validation
    if _has_random_requests(target):
        train = train.repeat_to(budget.train_count)
        validation = validation.repeat_to(budget.validation_count)
    # The attacker encodes the gallery itself, so it shares no rounding errors with intercepted requests.
    gallery = extract_device_features(
        target, np.concatenate([samples.target_samples.images, samples.distractors]), rng
    )
    training = simulate_requests(target, train, rng)
    truth = simulate_requests(target, samples.target_samples, rng, gallery)
    context = AttackContext(
        target=target,
        effort=budget,
        seed=samples.seed,
        label_sizes=samples.label_sizes,
        train=training,
        resent=_simulate_repeats(target, samples, truth, gallery, rng),
        labelled=extract_labeled_features(target, samples, training.clean_features, rng),
        validation=simulate_requests(target, validation, rng),
        intercepted=truth.features,
        gallery=gallery,
    )
    views = [_create_view(context, truth, samples, "server")]
    if target.can_pack:
        views.append(_simulate_alternate_path(context, samples, train, rng))
    return views


def simulate_requests(
    target: Target,
    sample: LabeledImages,
    rng: np.random.Generator,
    counterpart_pool: np.ndarray | None = None,
) -> Requests:
    """Encode each image. Packs are filled from `counterpart_pool`, which starts with `sample`'s features."""
    entropy = target.sample_entropy(len(sample.images), rng)
    features, keys = target.encode(sample.images, entropy)
    input_features = project_onto_phase(features, keys[:, :, 0]) if target.d > 1 else features[:, 0]
    requests = Requests(
        images=sample.images,
        labels=sample.labels,
        features=features,
        keys=keys,
        input_features=input_features,
        clean_features=target.remove_noise(input_features, sample.images, entropy),
    )
    if target.counterparts == "images":
        _fill_packs(requests, counterpart_pool, rng)
    return requests


def _fill_packs(requests: Requests, counterpart_pool: np.ndarray | None, rng: np.random.Generator) -> None:
    """Replace each request's counterparts with the features of d - 1 other images."""
    count, d, _ = requests.features.shape
    if counterpart_pool is None:  # a repeated sample starts with its unique images
        unique_images = {image.tobytes() for image in requests.images}
        counterpart_pool = requests.input_features[: len(unique_images)]
    if len(counterpart_pool) < d:
        counterpart_pool = requests.input_features
    # Cyclic offsets of at least 1, so that no image is its own counterpart.
    offsets = [1 + rng.choice(len(counterpart_pool) - 1, d - 1, replace=False) for _ in range(count)]
    requests.counterpart_indices = (np.arange(count)[:, None] + offsets) % len(counterpart_pool)
    for row, indices in enumerate(requests.counterpart_indices):
        components = np.concatenate([requests.input_features[row : row + 1], counterpart_pool[indices]])
        requests.features[row] = requests.keys[row] @ components


def _has_random_requests(target: Target) -> bool:
    return target.is_noisy or target.d > 1


def _simulate_repeats(
    target: Target, samples: AuditSamples, truth: Requests, gallery: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    repeated_sample = samples.target_samples.head(samples.budget.repeated_count)
    first_requests = truth.features[: len(repeated_sample.images)]
    repeats = np.repeat(first_requests[:, None], MAX_REPEATS, axis=1)
    if _has_random_requests(target):
        for repeat_index in range(1, MAX_REPEATS):
            repeats[:, repeat_index] = simulate_requests(target, repeated_sample, rng, gallery).features
    return repeats


def _simulate_alternate_path(
    main_context: AttackContext, samples: AuditSamples, train: LabeledImages, rng: np.random.Generator
) -> View:
    """Return the packed view of a model that is built for single images, or the reverse."""
    budget = main_context.effort
    target = replace(
        main_context.target,
        counterparts="generated" if main_context.target.counterparts == "images" else "images",
    )
    truth = simulate_requests(
        target, samples.target_samples.head(2 * budget.test_count // 3), rng, main_context.gallery
    )
    context = replace(
        main_context,
        target=target,
        train=simulate_requests(target, train.head(budget.train_count // 3), rng),
        validation=simulate_requests(
            target, samples.validation.head(max(budget.validation_count // 3, target.d)), rng
        ),
        intercepted=truth.features,
        resent=main_context.resent[:0],
        parent=main_context,
    )
    return _create_view(context, truth, samples, "other path")


def _create_view(context: AttackContext, truth: Requests, samples: AuditSamples, role: Role) -> View:
    is_test = samples.is_test[: len(truth.images)]
    if context.target.counterparts == "images":
        return View("packed", "In a pack", context, truth, is_test, role)
    title = "Sent alone" if context.target.can_pack else "The server"
    return View("single", title, context, truth, is_test, role)
