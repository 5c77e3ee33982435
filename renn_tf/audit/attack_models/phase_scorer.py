"""Networks that score the projection of a request onto a phase.

A phase is a unit vector of d weights, and the projection is the weighted sum of the d components.
"""

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers, ops

from renn_tf._utils.types import Tensor
from renn_tf.audit.attack_models.architectures import Conv2D, Dense
from renn_tf.audit.attack_models.downsampling import crop_center
from renn_tf.audit.attack_models.training import AttackNetwork, Batch, LossFunction, train_network
from renn_tf.audit.batching import get_weights_with_lock, predict_in_batches
from renn_tf.audit.simulation.context import AttackContext, shared
from renn_tf.audit.simulation.phase_geometry import normalize, sample_phases

# The output indices of `fit_distance_scorer`.
ANY_COMPONENT_OUTPUT = 0
INPUT_COMPONENT_OUTPUT = 1
PHASE_BATCH_SIZE = 32

# Maps phases (count, k, d) of fixed requests to a scorer's outputs (count, k, output_count).
type ScoreFunction = Callable[[np.ndarray], np.ndarray]


class PhaseScorer:
    """A network that maps the projection of a request onto a phase to `output_count` scores.

    The first layer is linear, so it runs once per component, and the projection is applied to its output.
    Scoring a phase then costs a fraction of a forward pass. That layer reduces a feature map to about
    `grid_size` x `grid_size`.
    """

    def __init__(self, context: AttackContext, output_count: int, grid_size: int) -> None:
        sample = crop_center(context.train.features[:64], context.target.feature_shape)
        d = context.target.d
        shape = sample.shape[2:]
        width = context.effort.width
        self._context = context
        features = keras.Input((d, *shape))
        x = layers.Rescaling(1 / (float(sample.std()) + 1e-12))(features)
        if len(shape) == 3:
            channels = width
            stride = math.ceil(max(shape[:2]) / grid_size)
            x = ops.reshape(x, (-1, *shape))
            x = Conv2D(channels, kernel_size=stride + 1, strides=stride, padding="same", use_bias=False)(x)
            x = ops.reshape(x, (-1, d, x.shape[1] * x.shape[2] * channels))
        else:
            channels = 4 * width
            x = Dense(channels, use_bias=False)(x)
        self._embedding_model = keras.Model(features, x)

        # Each phase gets a separate row, since plain matrix products are the fastest layers on a CPU.
        size = x.shape[2]
        embeddings = keras.Input((d, size))
        phases = keras.Input((None, d))
        x = _MixComponents()([phases, embeddings])
        x = Dense(channels, activation="relu")(ops.reshape(x, (-1, channels)))
        x = Dense(width, activation="relu")(ops.reshape(x, (-1, size)))
        x = Dense(output_count)(x)
        self._head = keras.Model([embeddings, phases], _GroupByPhase()([phases, x]))

        scores = self._head([self._embedding_model(features), phases])
        self._network = AttackNetwork([features, phases], scores)

    def fit(
        self,
        sample_examples: Callable[[int], tuple[np.ndarray, np.ndarray]],
        loss: LossFunction,
        steps: int,
        rng: np.random.Generator,
        initial_scorer: PhaseScorer | None = None,
    ) -> PhaseScorer:
        """Train on unrotated requests. `sample_examples(count)` gives phases `(count, k, d)` and targets."""
        training = self._context.train
        validation = self._context.validation.unrotate(slice(256))
        features = crop_center(training.features, self._context.target.feature_shape)
        validation_phases, validation_targets = sample_examples(len(validation))

        def get_batch(rows: np.ndarray) -> Batch:
            phases, targets = sample_examples(len(rows))
            rotated = features[rows].reshape(len(rows), self._context.target.d, -1)
            components = training.keys[rows].transpose(0, 2, 1) @ rotated
            return [components.reshape(-1, *features.shape[1:]), phases], targets

        def compute_validation_error() -> float:
            return float(ops.mean(loss(validation_targets, self.bind(validation)(validation_phases))))

        train_network(
            self._network,
            loss,
            get_batch=get_batch,
            validate=compute_validation_error,
            row_count=len(training.images),
            steps=steps,
            rng=rng,
            initial_weights=get_weights_with_lock(initial_scorer._network) if initial_scorer else None,
        )
        return self

    def fit_ranking(
        self, sample_candidates: Callable[[int], np.ndarray], steps: int, rng: np.random.Generator
    ) -> PhaseScorer:
        """Train one output to rank the first of the phases from `sample_candidates(count)` highest."""

        def compute_loss(true_indices: Tensor, scores: Tensor) -> Tensor:
            return ops.sparse_categorical_crossentropy(true_indices, scores[..., 0], from_logits=True)

        return self.fit(
            lambda count: (sample_candidates(count), np.zeros(count, np.int32)), compute_loss, steps, rng
        )

    def bind(self, features: np.ndarray, phase_batch_size: int = PHASE_BATCH_SIZE) -> ScoreFunction:
        """Return a function that maps phases `(count, k, d)` of `features` to `(count, k, output_count)`."""
        embeddings = predict_in_batches(
            self._embedding_model, crop_center(features, self._context.target.feature_shape)
        )

        def score_phases(phases: np.ndarray) -> np.ndarray:
            phase_count = phases.shape[1]
            group_size = min(phase_count, phase_batch_size)
            # The last group wraps around, so that the network sees only one input shape.
            groups = np.arange(math.ceil(phase_count / group_size) * group_size).reshape(-1, group_size)
            scores = [
                predict_in_batches(self._head, embeddings, phases[:, group % phase_count]) for group in groups
            ]
            return np.concatenate(scores, axis=1)[:, :phase_count]

        return score_phases


class _MixComponents(layers.Layer):
    """Project components `(batch, d, n)` onto phases `(batch, k, d)`, add bias, ReLU: `(batch * k, n)`."""

    def build(self, input_shapes: Sequence[tuple[int, ...]]) -> None:
        _, components_shape = input_shapes
        self.shift = self.add_weight(shape=components_shape[2:], initializer="zeros", name="shift")

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        phases, components = inputs
        mixed = ops.reshape(ops.matmul(phases, components), (-1, components.shape[2]))
        return ops.relu(mixed + self.shift)


class _GroupByPhase(layers.Layer):
    """Reshape rows `(batch * k, n)` to `(batch, k, n)`, following the phases `(batch, k, d)`."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        phases, rows = inputs
        return ops.reshape(rows, (*ops.shape(phases)[:2], rows.shape[1]))

    def compute_output_shape(self, input_shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        phases_shape, rows_shape = input_shapes
        return (*phases_shape[:2], rows_shape[1])


@shared
def fit_distance_scorer(context: AttackContext) -> PhaseScorer:
    """Train a scorer to predict a phase's distance to the nearest component and to the input component."""
    d = context.target.d
    rng = context.rng("distance scorer")
    components = np.eye(d, dtype=np.float32)

    def sample_examples(count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return eight phases near a component and four uniform phases, with their two distances."""
        noise_scale = rng.uniform(0, 0.7, (count, 8, 1))
        centers = components[rng.integers(d, size=(count, 8))]
        near_phases = normalize(centers + noise_scale * sample_phases(rng, count, 8, d))
        uniform_phases = sample_phases(rng, count, 4, d)
        phases = np.concatenate([near_phases, uniform_phases], axis=1)
        distances = np.linalg.norm(phases[:, :, None] - components, axis=-1)
        return phases, np.stack([distances.min(axis=-1), distances[..., 0]], axis=-1)

    def compute_loss(distances: Tensor, outputs: Tensor) -> Tensor:
        # Among real counterparts the distance to the input is unlearnable. The logarithm keeps its error from
        # dominating the loss.
        errors = ops.mean(ops.square(distances - outputs), axis=(0, 1))
        return ops.sum(ops.log(errors + 1e-4), keepdims=True)

    scorer = PhaseScorer(context, output_count=2, grid_size=7)
    steps = context.effort.scorer_steps
    if context.parent is None:
        return scorer.fit(sample_examples, compute_loss, steps, rng)
    # On the alternate path, start from the default path's scorer, which needs little fine-tuning.
    return scorer.fit(
        sample_examples, compute_loss, steps // 3, rng, initial_scorer=fit_distance_scorer(context.parent)
    )


def orient(context: AttackContext, features: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Flip the sign of each of `phases` `(count, k, d)` where that makes its projection more feature-like."""
    both_signs = np.concatenate([phases, -phases], axis=1)
    score_phases = fit_distance_scorer(context).bind(features)
    distances = score_phases(both_signs).sum(axis=-1)
    positive_distances, negative_distances = np.split(distances, 2, axis=1)
    return np.where((positive_distances <= negative_distances)[..., None], phases, -phases)


def input_first(context: AttackContext, features: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Orient `phases` `(count, k, d)`, and sort them by predicted distance to the input, nearest first."""
    phases = orient(context, features, phases)
    score_phases = fit_distance_scorer(context).bind(features)
    return ordered(phases, score_phases(phases)[..., INPUT_COMPONENT_OUTPUT])


def ordered(phases: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Sort `phases` `(count, k, d)` by `costs` `(count, k)`, lowest first."""
    if not np.isfinite(costs).all():
        raise FloatingPointError("some phase scores are NaN or infinite")
    return np.take_along_axis(phases, costs.argsort(axis=1)[..., None], axis=1)
