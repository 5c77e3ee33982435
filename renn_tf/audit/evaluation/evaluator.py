"""Score an attack's predictions against the ground truth, each metric with a no-information baseline."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy import stats
from sklearn.cluster import KMeans

from renn_tf.audit import measures
from renn_tf.audit.attack_models.pretrained_heads import fit_evaluation_classifier
from renn_tf.audit.batching import map_chunks
from renn_tf.audit.evaluation.metrics import METRICS, SMALL_GALLERY_SIZES
from renn_tf.audit.evaluation.statistics import (
    compute_p_value,
    compute_paired_p_value,
    estimate_balanced_accuracy,
    estimate_mean,
)
from renn_tf.audit.measures import compute_rmse, compute_sample_accuracy, normalize_pixels
from renn_tf.audit.records import Figure, Figures
from renn_tf.audit.simulation.context import AttackContext, Guess, Labels, View, shared
from renn_tf.audit.simulation.phase_geometry import (
    compute_angles,
    compute_phase_rank,
    sample_orthogonal_matrices,
)

_RANDOM_BASIS_COUNT = 20000
_MAX_SHIFTS = 8
_MAX_CLASSIFIED_IMAGES = 64
_MAX_CLUSTERED_IMAGES = 2000
_CHUNK_SIZE = 16


class Scores(NamedTuple):
    """Per-sample scores for the first target samples, and the baseline of an attacker with no information.

    An attacker can beat the mean image or the majority label through sampling noise, or with a better
    constant. So where the baseline is not exact, `gains` holds the paired differences: how much better each
    prediction fits its own sample than mismatched predictions do.
    """

    values: np.ndarray
    baseline: np.ndarray | float
    gains: np.ndarray | None = None


class _MeanImageScores(NamedTuple):
    """The mean image's scores on each target sample."""

    rmse: np.ndarray
    psnr: np.ndarray
    ssim: np.ndarray


type _MetricScores = Iterator[tuple[str, Scores]]


class Evaluator:
    """Scores predictions on one view. It holds the ground truth, which no attack can access."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.context = view.context
        self.truth = view.truth
        self.mean_image = view.context.train.images.mean(axis=0, dtype=np.float32) / 255
        self.classifier_label = "private_label" if "private_label" in view.truth.labels else "label"
        # Counterparts that imitate images can hide the input among d candidates at most.
        self.gallery_top_k = view.context.target.d if view.context.target.can_pack else 1

    @property
    def images(self) -> np.ndarray:
        """The target images in [0, 1]. They are not cached, because float32 takes four times the memory."""
        return normalize_pixels(self.truth.images)

    def score(self, guess: Guess, classify_all: bool = False) -> Figures:
        """Return an estimate of each metric that `guess` has predictions for.

        Args:
            classify_all: Whether the evaluation classifier scores all reconstructions, or only the first
                `_MAX_CLASSIFIED_IMAGES`.

        Raises:
            FloatingPointError: If a prediction is not finite, since it must not be scored as a miss.
        """
        predictions = [guess.phases, guess.images, guess.gallery]
        predictions += [*guess.labels.values(), *guess.candidate_labels.values()]
        if not all(np.isfinite(prediction).all() for prediction in predictions if prediction is not None):
            raise FloatingPointError("it predicted NaN or infinity")
        metric_scores = [
            *self._score_images(guess),
            *self._score_phases(guess),
            *self._score_gallery(guess),
            *self._score_labels(guess),
        ]
        if guess.images is not None:
            reconstructions = guess.images[:, 0] if classify_all else guess.images[:_MAX_CLASSIFIED_IMAGES, 0]
            metric_scores.append(("recogniser_failure_rate", self._score_classifier_errors(reconstructions)))
        if not metric_scores:
            raise ValueError("it made no prediction")
        return {metric: self._estimate_metric(metric, scores) for metric, scores in metric_scores}

    def score_attributes(self, guess: Guess) -> list[Figure]:
        """Return each private attribute's balanced accuracy, at the best candidate for a packed request."""
        predictions = (
            guess.labels if self.truth.counterpart_indices is None else self._get_best_candidate_labels(guess)
        )
        if "private_label" not in predictions or self.truth.labels["private_label"].ndim == 1:
            return []
        # Thresholding at the prior, not at 0.5, maximizes balanced accuracy on rare attributes.
        predicted = predictions["private_label"] > self.context.prior("private_label")
        present = self.truth.labels["private_label"][: len(predicted)] > 0.5
        is_test = self.view.is_test[: len(predicted)]
        validation_accuracies = measures.compute_balanced_accuracies(predicted[~is_test], present[~is_test])
        return [
            replace(
                estimate_balanced_accuracy(predicted[is_test, column], present[is_test, column]),
                validation=value,
            )
            for column, value in enumerate(validation_accuracies.tolist())
        ]

    def score_classifier_on_originals(self) -> Figure:
        """Return the evaluation classifier's error rate on the original images."""
        return self._estimate_metric("recogniser_failure_rate", self._score_classifier_errors(self.images))

    def _estimate_metric(self, metric: str, scores: Scores) -> Figure:
        is_test = self.view.is_test[: len(scores.values)]
        baseline = np.broadcast_to(scores.baseline, len(is_test))[is_test].mean()
        estimate = estimate_mean(scores.values[is_test], baseline, METRICS[metric].rate)
        p_value = (
            compute_p_value(metric, estimate)
            if scores.gains is None
            else compute_paired_p_value(scores.gains[is_test])
        )
        return replace(estimate, p_value=p_value, validation=float(scores.values[~is_test].mean()))

    def _score_label(self, label_type: str, predictions: Labels) -> Scores:
        return score_labels(
            predictions[label_type], self.truth.labels[label_type], self.context.prior(label_type)
        )

    def _score_classifier_errors(self, images: np.ndarray) -> Scores:
        hits = self._score_label(self.classifier_label, fit_evaluation_classifier(self.context.main)(images))
        return Scores(1 - hits.values, 1 - hits.baseline, hits.gains)

    def _score_images(self, guess: Guess) -> _MetricScores:
        if guess.images is None:
            return
        count, candidates = guess.images.shape[:2]
        images = self.images[:count]
        first_candidates = guess.images[:, 0]
        errors = _compute_candidate_errors(guess.images, images)
        # Null distribution: compare each image with the next sample's independent reconstructions.
        previous_images = np.roll(images, 1, axis=0)
        mismatched_errors = np.roll(_compute_candidate_errors(guess.images, previous_images), -1, axis=0)
        gains = mismatched_errors[:, 0] - errors[:, 0]
        baseline = self._mean_image_scores
        yield "reconstruction_rmse", Scores(errors[:, 0], baseline.rmse[:count], gains)
        yield "psnr", Scores(measures.rmse_to_psnr(errors[:, 0]), baseline.psnr[:count], gains)
        similarity = map_chunks(measures.compute_ssim, first_candidates, images, chunk_size=_CHUNK_SIZE)
        yield "ssim", Scores(similarity, baseline.ssim[:count], gains)
        best = errors.min(axis=1)
        best_baseline = self._best_center_errors if candidates > 1 else baseline.rmse
        yield "best_candidate_rmse", Scores(best, best_baseline[:count], mismatched_errors.min(axis=1) - best)

    def _score_phases(self, guess: Guess) -> _MetricScores:
        d = self.context.target.d
        if guess.phases is None or d == 1:
            return
        count, candidates = guess.phases.shape[:2]
        errors = compute_angles(guess.phases, self.truth.phases[:count])
        best_baseline = _sample_random_phase_errors(self.context.main)[:, :candidates].min(axis=1).mean()
        yield "first_phase_error", Scores(errors[:, 0], np.pi / 2)
        yield "phase_error", Scores(errors.min(axis=1), best_baseline)
        yield (
            "rank",
            Scores(compute_phase_rank(errors[:, 0], d), compute_phase_rank(np.asarray(np.pi / 2), d).item()),
        )
        if candidates == d:
            yield "which_of_d_accuracy", Scores(errors.argmin(axis=1) == 0, 1 / d)

    def _score_gallery(self, guess: Guess) -> _MetricScores:
        if guess.gallery is None:
            return
        count, size = guess.gallery.shape
        top_k = self.gallery_top_k
        yield (
            "gallery_hit_rate",
            Scores(measures.compute_top_k_probability(guess.gallery, top_k), min(1, top_k / size)),
        )
        # The other images of a pack are in the request too, so they are not false positives.
        counterpart_indices = (
            np.empty((count, 0), int)
            if self.truth.counterpart_indices is None
            else self.truth.counterpart_indices[:count]
        )
        impostor_count = size - 1 - counterpart_indices.shape[1]
        higher_counts = measures.count_higher_ranked_impostors(
            guess.gallery, counterpart_indices, self.context.rng("ties")
        )
        yield "membership_auc", Scores(1 - higher_counts / impostor_count, 0.5)
        max_false_positives = max(1, (impostor_count + 1) // 100)  # 1% of the gallery
        yield (
            "membership_hit_rate",
            Scores(higher_counts < max_false_positives, max_false_positives / (impostor_count + 1)),
        )
        for small_size in SMALL_GALLERY_SIZES:
            if small_size <= impostor_count + 1:
                # The probability that a random gallery of this size has no higher-ranked impostor.
                top_1_probability = stats.hypergeom.pmf(
                    0, impostor_count, higher_counts, small_size - 1
                ).clip(0, 1)
                yield f"gallery_{small_size}_hit_rate", Scores(top_1_probability, 1 / small_size)

    def _score_labels(self, guess: Guess) -> _MetricScores:
        for label_type in guess.labels:
            yield f"{label_type}_accuracy", self._score_label(label_type, guess.labels)
        best_labels = self._get_best_candidate_labels(guess)
        for label_type in best_labels:
            yield f"best_candidate_{label_type}_accuracy", self._score_label(label_type, best_labels)

    @cached_property
    def _mean_image_scores(self) -> _MeanImageScores:
        images = self.images
        errors = map_chunks(partial(compute_rmse, self.mean_image), images, chunk_size=_CHUNK_SIZE)
        similarity = map_chunks(
            partial(measures.compute_ssim, self.mean_image), images, chunk_size=_CHUNK_SIZE
        )
        return _MeanImageScores(rmse=errors, psnr=measures.rmse_to_psnr(errors), ssim=similarity)

    @cached_property
    def _best_center_errors(self) -> np.ndarray:
        images = self.images
        return np.min(
            [compute_rmse(center, images) for center in _compute_cluster_centers(self.context.main)], axis=0
        )

    def _get_best_candidate_labels(self, guess: Guess) -> Labels:
        """Return the label predictions at the candidate phase that is nearest to the true phase."""
        if guess.phases is None or not guess.candidate_labels:
            return guess.labels
        best = compute_angles(guess.phases, self.truth.phases[: len(guess.phases)]).argmin(axis=1)
        return {
            label_type: scores[np.arange(len(best)), best]
            for label_type, scores in guess.candidate_labels.items()
        }


def score_labels(predictions: np.ndarray, truth: np.ndarray, prior: np.ndarray) -> Scores:
    """Score `predictions` against the first rows of `truth`, with the majority label as the baseline."""
    truth = truth[: len(predictions)]
    hits = compute_sample_accuracy(predictions, truth)
    shifts = range(1, min(_MAX_SHIFTS, len(hits) - 1) + 1)
    shifted_hits = np.mean(
        [compute_sample_accuracy(np.roll(predictions, shift, axis=0), truth) for shift in shifts], axis=0
    )
    return Scores(hits, baseline=compute_sample_accuracy(prior, truth), gains=hits - shifted_hits)


def _compute_candidate_errors(candidates: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return the RMSE `(count, k)` of each of k candidates for each image."""
    return map_chunks(compute_rmse, candidates, images[:, None], chunk_size=_CHUNK_SIZE)


@shared
def _sample_random_phase_errors(context: AttackContext) -> np.ndarray:
    """Return the angles `(_RANDOM_BASIS_COUNT, d)` between a fixed phase and random orthonormal bases."""
    bases = sample_orthogonal_matrices(context.rng("chance"), _RANDOM_BASIS_COUNT, context.target.d)
    return np.arccos(bases[:, 0].clip(-1, 1))


@shared
def _compute_cluster_centers(context: AttackContext) -> np.ndarray:
    """Return d k-means centers of the training images: the best candidates that ignore the request."""
    unique_images = {image.tobytes(): image for image in context.train.images[:_MAX_CLUSTERED_IMAGES]}
    images = normalize_pixels(np.stack(list(unique_images.values())))
    kmeans = KMeans(n_clusters=min(context.target.d, len(images)), random_state=0)
    clusters = kmeans.fit(images.reshape(len(images), -1))
    return clusters.cluster_centers_.reshape(-1, *images.shape[1:])
