"""Classifiers that reuse the target's weights, which have had more training than an audit can afford."""

import hashlib
import threading

import numpy as np

from renn_tf.audit.attack_models.classifier import (
    Classifier,
    fit_classifier,
    fit_linear_classifier,
    select_best_classifier,
)
from renn_tf.audit.batching import ArrayFunction, map_chunks
from renn_tf.audit.measures import normalize_pixels
from renn_tf.audit.simulation.budget import compute_inference_batch_size
from renn_tf.audit.simulation.context import AttackContext, shared
from renn_tf.audit.simulation.pooling import extract_pooled_features, pool_features


@shared
def fit_device_head(context: AttackContext) -> Classifier:
    """Fit a small classifier on pooled device features, using the largest labeled sample."""
    features, labels = context.labelled
    validation = pool_features(context.target, context.validation.clean_features)
    mean = features.mean(axis=0)
    stddev = features.std(axis=0)
    stddev += 1e-2 * stddev.mean() + 1e-12

    def fit_linear_head(column_count: int) -> Classifier:
        def standardize(values: np.ndarray) -> np.ndarray:
            return (values[:, :column_count] - mean[:column_count]) / stddev[:column_count]

        head = fit_linear_classifier(context, standardize(features), labels)
        return lambda values: head(standardize(values))

    heads = [fit_classifier(context, features, validation, "device head", labels=labels)]
    shape = context.target.first_tensor_shape
    if len(shape) == 3 and 2 * shape[2] < features.shape[1]:
        # On natural images, the channel means and standard deviations alone can beat adding the grid.
        heads.append(fit_linear_head(2 * shape[2]))
    heads.append(fit_linear_head(features.shape[1]))
    return select_best_classifier(context, heads, validation)


@shared
def fit_evaluation_classifier(context: AttackContext) -> Classifier:
    """Return a classifier of real images in [0, 1]: the paper's net(I).

    It selects the best of the full model, a head on its encoder and, for any other label, a new network.
    """
    target = context.target
    validation = normalize_pixels(context.validation.images)

    classifiers = [_create_encoder_classifier(context)]
    if target.source != "encoder":
        classifiers.insert(0, _create_full_model_classifier(context))
    if (
        context.effort.uses_paper_networks
        or target.source == "encoder"
        or "private_label" in context.label_sizes
    ):
        training = normalize_pixels(context.train.images)
        classifiers.append(
            fit_classifier(
                context,
                training,
                validation,
                "recogniser",
                use_paper_network=context.effort.uses_paper_networks,
            )
        )
    return select_best_classifier(context, classifiers, validation)


def _create_encoder_classifier(context: AttackContext) -> Classifier:
    target = context.target

    def extract_features(images: np.ndarray) -> np.ndarray:
        return extract_pooled_features(target, 255 * images, context.rng("recogniser"))

    # A single share reveals nothing, so its attacks return the same reconstruction repeatedly.
    encode = _cache_rows(extract_features) if target.sends_shares else extract_features
    return lambda images: fit_device_head(context)(encode(images))


def _create_full_model_classifier(context: AttackContext) -> Classifier:
    target = context.target

    def predict_scores(images: np.ndarray) -> np.ndarray:
        rng = context.rng("recogniser")
        chunk_size = compute_inference_batch_size(target, max_size=256)
        return map_chunks(lambda chunk: target.classify(255 * chunk, rng), images, chunk_size=chunk_size)

    # With secret shares, predictions are slow and deterministic, and attacks repeat images.
    classify = _cache_rows(predict_scores) if target.sends_shares else predict_scores
    return lambda images: {"label": classify(images)}


def _cache_rows(function: ArrayFunction) -> ArrayFunction:
    """Memoize a row-wise `function`, so that it runs once per unique row."""
    cache: dict[bytes, np.ndarray] = {}
    lock = threading.Lock()

    def apply_with_cache(rows: np.ndarray) -> np.ndarray:
        digests = [hashlib.sha256(row.tobytes()).digest() for row in rows]
        with lock:
            missing = {digest: index for index, digest in enumerate(digests) if digest not in cache}
            if missing:
                missing_rows = rows[list(missing.values())]
                cache.update(zip(missing, function(missing_rows), strict=True))
        return np.stack([cache[digest] for digest in digests])

    return apply_with_cache
