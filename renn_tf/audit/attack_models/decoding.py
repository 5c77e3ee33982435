"""Decode images and labels from requests, given an attack's candidate phases."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from renn_tf.audit.attack_models.classifier import (
    fit_classifier,
    fit_linear_classifier,
    select_best_classifier,
)
from renn_tf.audit.attack_models.inverter import (
    FeatureImagePairs,
    fit_inverter,
    fit_network_inverter,
    select_best_inverter,
)
from renn_tf.audit.attack_models.pretrained_heads import fit_device_head, fit_evaluation_classifier
from renn_tf.audit.batching import ArrayFunction
from renn_tf.audit.simulation.context import AttackContext, Guess, Labels, Requests, shared
from renn_tf.audit.simulation.phase_geometry import extend_to_basis, project_onto_phase
from renn_tf.audit.simulation.pooling import pool_features


class _Candidate(NamedTuple):
    """A batch of requests, each projected onto one candidate phase.

    Attributes:
        features: The projections, `(count, n)`.
        images: The reconstructions from `features`.
        get_replies: Returns the server's replies to the requests. It is called lazily.
    """

    phases: np.ndarray
    features: np.ndarray
    images: np.ndarray
    get_replies: Callable[[], np.ndarray]


type _LabelDecoder = Callable[[_Candidate], Labels]


class AttackerReplies(NamedTuple):
    """The processor's output for the first training requests, and for the validation requests."""

    training: np.ndarray
    validation: np.ndarray


def from_phases(context: AttackContext, phases: np.ndarray, features: np.ndarray | None = None) -> Guess:
    """Reconstruct the image and predict the labels at every candidate in `phases` `(count, k, d)`.

    `features` `(count, d, n)` replaces the intercepted requests, if provided.
    """
    # Both paths of a model have the same unrotated features, but two servers' shares differ.
    training_context = context if context.target.sends_shares else context.main
    invert = fit_feature_inverter(training_context)
    decode_labels = _fit_label_decoder(training_context)
    requests = context.intercepted if features is None else features

    @functools.cache
    def get_replies() -> np.ndarray:
        return compute_intercepted_replies(context) if features is None else context.target.process(features)

    images = np.empty((*phases.shape[:2], *context.target.image_shape), np.float32)
    labels = []
    for index, phase in enumerate(phases.swapaxes(0, 1)):
        projected = project_onto_phase(requests, phase)
        images[:, index] = invert(context.shaped(projected))
        labels.append(decode_labels(_Candidate(phase, projected, images[:, index], get_replies)))
    candidates = {
        label_type: np.stack([scores[label_type] for scores in labels], axis=1)
        for label_type in context.label_sizes
    }
    return Guess(phases=phases, images=images, labels=labels[0], candidate_labels=candidates)


@shared
def fit_feature_inverter(context: AttackContext) -> ArrayFunction:
    """Return the inverter of unrotated features with the lowest validation error."""
    training = _get_unrotated_pairs(context, context.train)
    validation = _get_unrotated_pairs(context, context.validation)
    rng = context.rng("inverter")
    compact = fit_inverter(training, validation, context.effort, rng, transform=context.first_tensor)
    if context.effort.uses_paper_networks:
        return select_best_inverter([compact, fit_paper_inverter(context)], validation)
    return compact


def fit_paper_inverter(context: AttackContext) -> ArrayFunction:
    """Return the paper's U-Net for unrotated features, or the compact inverter below full effort."""
    return _fit_paper_unet(context) if context.effort.uses_paper_networks else fit_feature_inverter(context)


@shared
def compute_intercepted_replies(context: AttackContext) -> np.ndarray:
    """Return the processor's output for the intercepted requests."""
    return context.target.process(context.intercepted)


@shared
def compute_attacker_replies(context: AttackContext) -> AttackerReplies:
    """Return the processor's output for the requests that the attacker generated."""
    # The processor is most of the network's cost, so large features use half of the training requests.
    count = len(context.train.features) if context.target.has_short_code else context.effort.train_count // 2
    return AttackerReplies(
        training=context.target.process(context.train.features[:count]),
        validation=_compute_validation_replies(context),
    )


@shared
def _compute_validation_replies(context: AttackContext) -> np.ndarray:
    return context.target.process(context.validation.features)


@shared
def _fit_paper_unet(context: AttackContext) -> ArrayFunction:
    training = _get_unrotated_pairs(context, context.train)
    validation = _get_unrotated_pairs(context, context.validation)
    rng = context.rng("paper inverter")
    return fit_network_inverter(
        training, validation, context.effort, rng, transform=context.first_tensor, use_paper_network=True
    )


@shared
def _fit_label_decoder(context: AttackContext) -> _LabelDecoder:
    """Return the label decoder with the highest validation accuracy.

    The candidates are the model's decoder, and classifiers of the feature, the reconstruction or the reply.
    """
    target = context.target
    training = context.shaped(context.train.input_features)
    validation_features = context.shaped(context.validation.input_features)
    linear = fit_linear_classifier(context, training)
    network = fit_classifier(context, training, validation_features, "reader")
    decoders: list[_LabelDecoder] = [
        lambda candidate: linear(candidate.features),
        lambda candidate: network(context.shaped(candidate.features)),
        lambda candidate: fit_device_head(context.main)(pool_features(target, candidate.features)),
        lambda candidate: fit_evaluation_classifier(context.main)(candidate.images),
    ]

    def run_model_decoder(candidate: _Candidate) -> Labels:
        keys = extend_to_basis(candidate.phases[:, None]).transpose(0, 2, 1)
        return {"label": target.decode(candidate.get_replies(), keys)}

    if target.has_readable_reply:
        decoders.insert(0, run_model_decoder)
        if "private_label" in context.label_sizes:
            train_replies = compute_attacker_replies(context).training
            head = fit_linear_classifier(
                context, project_onto_phase(train_replies, context.train.phases[: len(train_replies)])
            )
            decoders.append(
                lambda candidate: head(project_onto_phase(candidate.get_replies(), candidate.phases))
            )
    validation = _Candidate(
        phases=context.validation.phases,
        features=context.validation.input_features,
        images=fit_feature_inverter(context)(validation_features),
        get_replies=lambda: _compute_validation_replies(context),
    )
    return select_best_classifier(context, decoders, validation)


def _get_unrotated_pairs(context: AttackContext, requests: Requests) -> FeatureImagePairs:
    return FeatureImagePairs(context.shaped(requests.input_features), requests.images)
