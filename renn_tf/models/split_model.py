"""The split model: an encoder and a decoder for the device, and a processor for the server."""

import math

import keras
from keras import ops

from renn_tf import facts, layers
from renn_tf._utils.types import Tensor
from renn_tf.models import builders
from renn_tf.models.base import BaseSplitModel
from renn_tf.models.protocol import Protocol, Round


@keras.saving.register_keras_serializable(package="renn_tf")
class SplitModel(BaseSplitModel):
    """Maps images to scores with `encoder`, `processor` and `decoder`. `zoo.build` and `convert` return one.

    Calling it, `predict` and `evaluate` run the deployed computation, with fresh keys, counterparts and
    noise. `BaseSplitModel` documents the members that all models have.

    Args:
        extractor: Maps an image to the clean feature, before any noise or rotation.
        processor: Maps `(batch, d, n)` to `(batch, d, m)`, where n is the size of the extractor's output.
        head: Maps one processed component, with the rotation undone, to scores.
        method: The name of the method that protects the features.
        noise: A layer `[feature, standard normals] -> feature`, applied in both training and inference.
        generator: Maps standard normals to one counterpart. Without it, counterparts are standard normal.
        class_names: One name for each score. Defaults to the indices.
        multi_label: Whether each score is an independent probability.
        output_kind: What the scores are: "probabilities", their "logits", or a regression's "values".
        image_fit: How an image of another size is resized to the input. By default it is stretched.
        needs_training: False for submodels that are already trained.
        check_parts: Whether to reject incompatible submodels, and a non-equivariant processor if d > 1.
        metadata: Any JSON object, saved with the model.
        provenance: How the model was built and trained. The library sets it.
        familiarity: The out-of-distribution detector; see `renn_tf.familiarity.fit`.

    Example:
        >>> model = zoo.load("lenet_fashion_mnist")
        >>> features, key = model.encoder([np.zeros((1, 28, 28, 1)), draw_entropy(1, model.entropy_size)])
        >>> tuple(model.decoder([model.processor(features), key]).shape)
        (1, 10)
    """

    def _connect_submodels(
        self,
        extractor: keras.Model,
        processor: keras.Model,
        head: keras.Model,
        noise: keras.Layer | None,
        generator: keras.Model | None,
    ) -> None:
        """Build the encoder and the decoder around the submodels."""
        self.d = int(processor.input_shape[1])
        self.encoder = builders.build_encoder(extractor, self.d, noise, generator)
        self.processor = processor
        self.decoder = builders.build_decoder(head, self.d)
        # Submodels are referenced by name, so that each weight has one owner and one path in a saved file.
        self._extractor_name = extractor.name
        self._head_name = head.name
        self._noise_name = None if noise is None else noise.name
        self._generator_name = None if generator is None else generator.name

    @property
    def extractor(self) -> keras.Model:
        """The submodel of the encoder that computes the clean feature from an image."""
        return self.encoder.get_layer(self._extractor_name)

    @property
    def noise(self) -> keras.Layer | None:
        """The encoder's noise layer, if it has one."""
        return None if self._noise_name is None else self.encoder.get_layer(self._noise_name)

    @property
    def generator(self) -> keras.Model | None:
        """The submodel of the encoder that generates counterparts, if it has one."""
        return None if self._generator_name is None else self.encoder.get_layer(self._generator_name)

    @property
    def head(self) -> keras.Model:
        """The submodel of the decoder that follows the inverse rotation."""
        return self.decoder.get_layer(self._head_name)

    @property
    def entropy_size(self) -> int:
        """The number of uniform values that the encoder takes for each request."""
        _, entropy_shape = self.encoder.input_shape
        return int(entropy_shape[1])

    @property
    def entropy_layout(self) -> dict[str, tuple[int, int]]:
        """The `(start, stop)` of the entropy for the "key", "counterparts", "noise" and "padding"."""
        return builders.compute_entropy_layout(self.extractor, self.d, self.noise, self.generator)

    def guarantee(self) -> facts.Guarantee | None:
        """Return the proven bound on what a server learns, or None if nothing is proven.

        Here it is the capacity of a Gaussian channel: a `NormLimit` must produce the extractor's output, and
        `noise` must be an `AddNoise`. A bound can be too high to protect anything: see
        `renn_tf.facts.protects`.
        """
        output_layer = builders.find_output_operation(self.extractor)
        noise = self.noise
        if (
            type(output_layer) is not layers.NormLimit
            or type(noise) is not layers.AddNoise
            or not noise.stddev
        ):
            return None
        code_size = math.prod(self.feature_shape)
        power = output_layer.power / noise.stddev**2
        return facts.make_noisy_channel_guarantee(
            bits=code_size / 2 * math.log2(1 + power), code_size=code_size, power=power
        )

    def protocol(self) -> Protocol:
        """Return the single round and the decoding step, from which a bundle is exported."""
        only_round = Round(
            send=lambda image, entropy: self.encoder([image, entropy], training=False),
            process=lambda features: self.processor(features, training=False),
            shapes={
                "entropy": [1, self.entropy_size],
                "features": [1, *self.processor.input_shape[1:]],
                "key": [1, self.d, self.d],
                "processed": [1, *self.processor.output_shape[1:]],
            },
            variables=self.processor.variables,
        )
        return Protocol(
            rounds=[only_round],
            decode=lambda processed, key: self.decoder([processed, key], training=False),
        )

    def device_parts(self) -> list[keras.Layer]:
        """Return the models and layers that run on the device."""
        return [self.encoder, self.decoder]

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        images = self._validate_images(images)
        entropy = self._draw_entropy(ops.shape(images)[0], training)
        features, key = self.encoder([images, entropy], training=training)
        return self.decoder([self.processor(features, training=training), key], training=training)

    def _draw_entropy(self, batch_size: Tensor, training: bool) -> Tensor:
        seed_generator = self._training_seeds if training else self._inference_seeds
        return keras.random.uniform((batch_size, self.entropy_size), dtype="float32", seed=seed_generator)
