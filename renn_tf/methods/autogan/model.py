"""The split model that runs AutoGAN-DRP's adversarial training in `fit`."""

from typing import Any

import keras
from keras import ops

from renn_tf._utils import internals
from renn_tf._utils.types import Config, Tensor
from renn_tf.errors import RennError
from renn_tf.methods.autogan.codebook import Codebook
from renn_tf.methods.autogan.gradient_steps import JaxUpdater, LossFn, TensorFlowUpdater
from renn_tf.methods.autogan.losses import Game, compute_discriminator_loss, compute_reconstruction_loss
from renn_tf.models import replicas
from renn_tf.models.split_model import SplitModel

type Updater = TensorFlowUpdater | JaxUpdater
type Seed = keras.random.SeedGenerator | int
type Logs = dict[str, Tensor]


@keras.saving.register_keras_serializable(package="renn_tf")
class AutoGanModel(SplitModel):
    """A `SplitModel` whose `extractor` is the paper's generator, and whose `processor` is its classifier.

    Each batch of `fit` is one global step of Algorithm 1. The reported loss is the classifier's. It also logs
    "distance" (L_R) and "discriminator_loss" (L_D). All three are computed before the batch's updates.
    The reconstructor and the discriminator are saved with the model, and never exported.

    Args:
        reconstructor: A model from a code to an image in [0, 1].
        discriminator: A model from an image to the logit that it is a sample of the Gaussian target.
        game: The fields of `Game`.
        **kwargs: As for `SplitModel`.
    """

    is_for_access_control = True

    def __init__(
        self,
        *args: Any,
        reconstructor: keras.Model,
        discriminator: keras.Model,
        game: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.game = Game(**game)
        self.reconstructor = reconstructor
        self.discriminator = discriminator
        # The target's mean is accumulated during `fit`, which avoids an extra pass over the data.
        self.pixel_sum = self._add_accumulator("pixel_sum", self.image_shape)
        self.images_seen = self._add_accumulator("images_seen", ())
        self.distance_mean = keras.metrics.Mean(name="distance")
        self.discriminator_mean = keras.metrics.Mean(name="discriminator_loss")

    def _add_accumulator(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        """Add a non-trainable weight whose updates are summed over the replicas."""
        return self.add_weight(
            shape, "zeros", dtype="float32", trainable=False, autocast=False, aggregation="sum", name=name
        )

    @property
    def mean_image(self) -> Tensor:
        """The mean of the images that `fit` has seen, in [0, 1]."""
        return ops.divide_no_nan(self.pixel_sum, self.images_seen)

    def train_step(self, *args: Any) -> Any:
        if self.optimizer.gradient_accumulation_steps:
            raise RennError(
                "autogan alternates between its subnetworks, so gradients cannot be accumulated. Increase "
                "the batch size instead."
            )
        if keras.backend.backend() == "tensorflow":
            (data,) = args
            with internals.enable_onednn_kernels(self):
                return self._run_global_step(TensorFlowUpdater(self), replicas.fill_empty_batch(data))
        state, data = args
        updater = JaxUpdater(self, state)
        with updater.scope:
            return self._run_global_step(updater, data), updater.get_state()

    def _run_global_step(self, updater: Updater, data: Tensor) -> Logs:
        """Update the metrics, then train the reconstructor, discriminator, classifier and generator."""
        images, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        images = self._validate_images(images)
        pixels = images / 255
        row_count = ops.shape(images)[0]
        self.pixel_sum.assign_add(ops.sum(pixels, axis=0))
        self.images_seen.assign_add(ops.cast(row_count, "float32"))
        targets = self._sample_targets(pixels, self._training_seeds)

        def compute_classifier_loss(scores: Tensor) -> Tensor:
            return self.compute_loss(images, labels, scores, sample_weight, training=True)

        # Gradients are summed over the replicas, so Keras divides its compiled losses in the same way.
        def scale_for_replicas(loss: Tensor) -> Tensor:
            return loss / updater.replica_count

        def compute_generator_loss() -> Tensor:
            codes = self._add_channel_noise(self.extractor(images, training=True), self._training_seeds)
            privacy_loss = self.game.compute_privacy_loss(
                *self._compute_adversary_losses(pixels, codes, targets)
            )
            return self.game.alpha * compute_classifier_loss(self._classify(codes)) + scale_for_replicas(
                privacy_loss
            )

        def train_subnetwork(subnetwork: keras.Model, loss_fn: LossFn, step_count: int) -> None:
            if step_count and subnetwork.trainable_variables:
                updater.minimize(loss_fn, subnetwork.trainable_variables, step_count)

        codes = self._add_channel_noise(self.extractor(images, training=True), self._training_seeds)
        scores = self._classify(codes)
        for layer in self.extractor.layers:
            if isinstance(layer, Codebook):
                layer.update_moving_average(codes, scores)
        loss_metric = next(metric for metric in self.metrics if metric.name == "loss")
        loss_metric.update_state(
            compute_classifier_loss(scores) * updater.replica_count, sample_weight=row_count
        )
        self._update_adversary_metrics(pixels, codes, targets)

        reconstructor_steps, discriminator_steps, classifier_steps, generator_steps = self.game.local_steps
        train_subnetwork(
            self.reconstructor,
            lambda: scale_for_replicas(compute_reconstruction_loss(pixels, self.reconstructor(codes))),
            reconstructor_steps,
        )
        reconstructions = self.reconstructor(codes)
        train_subnetwork(
            self.discriminator,
            lambda: scale_for_replicas(self._compute_discriminator_loss(targets, reconstructions)),
            discriminator_steps,
        )
        train_subnetwork(
            self.processor, lambda: compute_classifier_loss(self._classify(codes)), classifier_steps
        )
        train_subnetwork(self.extractor, compute_generator_loss, generator_steps)
        self.optimizer.iterations.assign_add(1)
        return self.compute_metrics(images, labels, scores, sample_weight)

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        # On JAX, this is the only hook of `test_step` that can both read weights and update metrics.
        if not training:
            images = self._validate_images(x)
            codes = self._add_channel_noise(self.extractor(images), seed=1)
            self._update_adversary_metrics(images / 255, codes, self._sample_targets(images, seed=0))
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def evaluate(self, *args: Any, return_dict: bool = False, **kwargs: Any) -> Any:
        """As in Keras. Only `return_dict` includes the adversary losses, so a list unpacks as usual."""
        results = super().evaluate(*args, return_dict=True, **kwargs)
        if return_dict:
            return results
        excluded_names = ("loss", self.distance_mean.name, self.discriminator_mean.name)
        compiled_metrics = [results[name] for name in self.get_metrics_result() if name not in excluded_names]
        return [results["loss"], *compiled_metrics] if compiled_metrics else results["loss"]

    def _add_channel_noise(self, codes: Tensor, seed: Seed) -> Tensor:
        """Return the codes as the server receives them."""
        if self.noise is None:
            return codes
        return self.noise([codes, keras.random.normal(ops.shape(codes), dtype="float32", seed=seed)])

    def _classify(self, codes: Tensor) -> Tensor:
        return self.head(self.processor(ops.expand_dims(codes, 1))[:, 0])

    def _sample_targets(self, images: Tensor, seed: Seed) -> Tensor:
        """Sample the Gaussian target, which is the discriminator's real class, in the shape of `images`."""
        noise = keras.random.normal(ops.shape(images), dtype="float32", seed=seed)
        return self.mean_image + noise * self.game.target_variance**0.5

    def _compute_discriminator_loss(self, targets: Tensor, reconstructions: Tensor) -> Tensor:
        return compute_discriminator_loss(self.discriminator(targets), self.discriminator(reconstructions))

    def _compute_adversary_losses(
        self, pixels: Tensor, codes: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        reconstructions = self.reconstructor(codes)
        return compute_reconstruction_loss(pixels, reconstructions), self._compute_discriminator_loss(
            targets, reconstructions
        )

    def _update_adversary_metrics(self, pixels: Tensor, codes: Tensor, targets: Tensor) -> None:
        reconstruction_loss, discriminator_loss = self._compute_adversary_losses(pixels, codes, targets)
        row_count = ops.shape(pixels)[0]
        self.distance_mean.update_state(reconstruction_loss, sample_weight=row_count)
        self.discriminator_mean.update_state(discriminator_loss, sample_weight=row_count)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "reconstructor": keras.saving.serialize_keras_object(self.reconstructor),
            "discriminator": keras.saving.serialize_keras_object(self.discriminator),
            "game": self.game.as_dict(),
        }
