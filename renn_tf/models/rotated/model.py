"""Split models that hide the feature among counterparts under a rotation: `renn` and `bounded`."""

import math
from typing import Any, Self

import keras
from keras import ops

from renn_tf import rotations
from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.models import validation
from renn_tf.models.rotated.critic import Critic
from renn_tf.models.rotated.generator import build_generator, build_vae_encoder, generate_and_learn
from renn_tf.models.split_model import SplitModel
from renn_tf.options.base import NON_NEGATIVE_NUMBER
from renn_tf.options.methods import DEFAULT_CRITIC_WEIGHT

_COUNTERPART_TYPES = ("generated", "images", "gaussian")
_AUXILIARY_BATCH_SIZE = 8  # the rows of each batch on which the critic and the generator train


@keras.saving.register_keras_serializable(package="renn_tf")
class RotatedModel(SplitModel):
    """A `SplitModel` with an equivariant processor. It contains the paper's critic.

    Training groups a batch into tuples of d images and supervises every component, so it costs about what
    the plain network's does. By equivariance it needs no rotation. The critic's and the generator's terms
    add to the gradient but not to the reported loss, which stays comparable with the validation loss.

    Args:
        extractor, processor, head: As for `SplitModel`. Build the processor from `renn_tf.layers`.
        counterparts: "generated", "images" or "gaussian". With "images", inference packs d images of the
            batch into a request, and generates counterparts only to fill the last pack.
        generator: Maps standard normals to one counterpart. Defaults to a small one, except for "gaussian".
        critic_weight: The weight of the WGAN term for the encoder; 0 omits the critic.
        **kwargs: As for `SplitModel`.

    Example:
        >>> from renn_tf import RotatedModel
        >>> extractor = keras.Sequential([keras.Input((8, 8, 1)), Flatten(), Dense(16)])
        >>> processor = keras.Sequential([keras.Input((3, 16)), layers.Dense(8), layers.ReLU()])
        >>> head = keras.Sequential([keras.Input((8,)), Dense(2, "softmax")])
        >>> RotatedModel(extractor, processor, head).d
        3
    """

    def __init__(
        self,
        extractor: keras.Model,
        processor: keras.Model,
        head: keras.Model,
        *,
        method: str = "renn",
        counterparts: str = "generated",
        generator: keras.Model | None = None,
        critic_weight: float = DEFAULT_CRITIC_WEIGHT,
        **kwargs: Any,
    ) -> None:
        if counterparts not in _COUNTERPART_TYPES:
            raise make_unknown_name_error("counterparts", counterparts, _COUNTERPART_TYPES)
        if not NON_NEGATIVE_NUMBER.accepts(critic_weight):
            raise RennError(
                f"`critic_weight` must be {NON_NEGATIVE_NUMBER.description}. Received: "
                f"critic_weight={critic_weight!r}"
            )
        if counterparts == "gaussian" and generator is not None:
            raise RennError('`generator` must be None if `counterparts` is "gaussian".')
        validation.check_graph("extractor", extractor)
        feature_shape = extractor.output_shape[1:]
        if len(feature_shape) not in (1, 3):
            raise RennError(
                f"`extractor` must return a vector or a feature map. Received: output_shape={feature_shape}"
            )
        if counterparts != "gaussian" and generator is None:
            generator = build_generator(feature_shape)
        super().__init__(extractor, processor, head, method=method, generator=generator, **kwargs)
        rotations.check_d(self.d)
        self._counterparts = counterparts
        self.critic_weight = float(critic_weight)
        self.can_pack = generator is not None
        self.critic = Critic(feature_shape, name="critic") if critic_weight else None
        self.vae_encoder = None if generator is None else build_vae_encoder(feature_shape)

    @property
    def counterparts(self) -> str:
        """The type of the decoy features: "generated", "images" or "gaussian"."""
        return self._counterparts

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        if training:
            return self._call_training(self._validate_images(images))
        if self.counterparts == "images":
            return self._call_packed(self._validate_images(images))
        return super().call(images, training=False)

    def encode_pack(self, images: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
        """Encode d images to a request: `(b * d, H, W, C), (b, k)` to `(b, d, n), (b, d, d)`.

        A model with `noise` takes entropy `(b * d, k)`, so that each image gets its own noise. A pack then
        has the key of its first image. A pack that contains an image twice hides nothing, and is all NaN.
        """
        if not self.can_pack:
            raise RennError(
                f"A {self.method} model cannot pack images: its bound is for one image per request."
            )
        if images.shape[0] is not None and images.shape[0] % self.d:
            raise RennError(
                f"A pack takes {self.d} images, so the batch size must be a multiple of that. Received: "
                f"images.shape={tuple(images.shape)}"
            )
        entropy = ops.convert_to_tensor(entropy, "float32")
        images_per_row = self.d if self.noise is None else 1
        if None not in (images.shape[0], entropy.shape[0]):
            row_count = images.shape[0] // images_per_row
            if entropy.shape[0] != row_count:
                raise RennError(
                    f"`entropy` must have a row for each {'pack' if self.noise is None else 'image'}, which "
                    f"is {row_count}. Received: entropy.shape={tuple(entropy.shape)}"
                )
        entropy = ops.repeat(entropy, images_per_row, axis=0)
        images = self._validate_images(images)
        features = self.extractor(images, training=False)
        if self.noise is not None:
            noise_entropy = rotations.slice_columns(entropy, *self.entropy_layout["noise"])
            features = self.noise([features, rotations.to_standard_normal(noise_entropy, self.feature_shape)])
        # The rotation spreads the NaN of one rejected image over its entire pack.
        components = ops.reshape(features, (-1, 1, self.processor.input_shape[2]))
        guarded = self.encoder.get_layer("guard")([components, entropy])
        key = self.encoder.get_layer("key")(entropy[:: self.d])
        packs = rotations.rotate(self._group_into_tuples(guarded), key)
        return ops.where(self._find_packs_with_duplicates(images), float("nan"), packs), key

    def _find_packs_with_duplicates(self, images: Tensor) -> Tensor:
        """Return `(b, 1, 1)`: True for each pack of `(b * d, H, W, C)` in which two images are equal."""
        pixels = ops.reshape(images, (-1, self.d, math.prod(images.shape[1:])))
        matches = [
            ops.all(ops.equal(pixels, ops.roll(pixels, shift, 1)), axis=2) for shift in range(1, self.d)
        ]
        return ops.any(ops.stack(matches, axis=2), axis=(1, 2), keepdims=True)

    def decode_pack(self, features: Tensor, key: Tensor) -> Tensor:
        """Score every image of processed packs: `(b, d, m), (b, d, d)` to `(b * d, classes)`."""
        return self.head(self._ungroup_tuples(rotations.unrotate(ops.cast(features, "float32"), key)))

    def with_d(self, d: int) -> Self:
        """Return a copy with these weights that hides a feature among d - 1 counterparts, under a full key.

        Norms grow with d, so measure the copy's accuracy again, and fine-tune it if that has dropped.
        """
        rotations.check_d(d)
        config = self.get_config()
        features = keras.Input((int(d), self.processor.input_shape[2]), dtype="float32", name="features")
        processor = keras.models.clone_model(self.processor, input_tensors=features)
        copy = self.from_config({**config, "processor": processor})
        copy.set_weights(self.get_weights())
        copy.update_provenance(options={**(copy.provenance.options or {}), "d": copy.d})
        return copy

    def _call_training(self, images: Tensor) -> Tensor:
        features = ops.cast(self.extractor(images, training=True), "float32")
        if self.noise is not None:
            features = self.noise([features, self._sample_normals(ops.shape(features))])
        # The first image is grouped with d - 1 counterparts, as in deployment. More pad the last tuple.
        batch_size = ops.shape(features)[0]
        leading_count = self.d - 1
        counterpart_count = leading_count + self._count_padding_rows(batch_size + leading_count)
        auxiliary_loss = ops.zeros((), "float32")
        examples = _take_auxiliary_batch(features)
        if self.generator is None:
            counterparts = self._sample_normals((counterpart_count, *self.feature_shape))
        else:
            counterparts, auxiliary_loss = generate_and_learn(
                self.generator, self.vae_encoder, examples, counterpart_count, self._training_seeds
            )
        padded = ops.concatenate([counterparts[:leading_count], features, counterparts[leading_count:]])
        tuples = self._group_into_tuples(padded)
        if self.critic is not None:
            mixed = self._sample_mixtures(_take_auxiliary_batch(tuples))
            auxiliary_loss += self.critic.compute_adversarial_loss(examples, mixed, self.critic_weight)
        processed = self._ungroup_tuples(self.processor(tuples, training=True))
        scores = self.head(_slice_rows(processed, start=leading_count, count=batch_size), training=True)
        # This has the auxiliary loss's gradient and the value 0, so the reported loss is the task's.
        # It comes last, because replicas share the list of losses and alternate at each update.
        self.add_loss(auxiliary_loss - ops.stop_gradient(auxiliary_loss))
        return scores

    def _sample_mixtures(self, tuples: Tensor) -> Tensor:
        # Component 0 after a wrong rotation is a mixture along a uniformly random direction.
        directions = ops.normalize(self._sample_normals((ops.shape(tuples)[0], 1, self.d)), axis=-1)
        return ops.reshape(ops.matmul(directions, tuples), (-1, *self.feature_shape))

    def _call_packed(self, images: Tensor) -> Tensor:
        batch_size = ops.shape(images)[0]
        generator: keras.Model = self.generator
        latents = keras.random.normal((self.d - 1, generator.input_shape[1]), seed=self._inference_seeds)
        padding = generator(latents)[: self._count_padding_rows(batch_size)]
        features = self.extractor(images, training=False)
        if self.noise is not None:
            normals = keras.random.normal(ops.shape(features), dtype="float32", seed=self._inference_seeds)
            features = self.noise([features, normals])
        tuples = self._group_into_tuples(ops.concatenate([features, ops.cast(padding, features.dtype)]))
        key = self.encoder.get_layer("key")(self._draw_entropy(ops.shape(tuples)[0], training=False))
        return self.decode_pack(self.processor(rotations.rotate(tuples, key)), key)[:batch_size]

    def _count_padding_rows(self, row_count: Tensor) -> Tensor:
        return (-row_count) % self.d

    def _group_into_tuples(self, features: Tensor) -> Tensor:
        return ops.reshape(ops.cast(features, "float32"), (-1, *self.processor.input_shape[1:]))

    def _ungroup_tuples(self, processed: Tensor) -> Tensor:
        return ops.reshape(processed, (-1, *self.head.input_shape[1:]))

    def _sample_normals(self, shape: Shape) -> Tensor:
        return keras.random.normal(shape, dtype="float32", seed=self._training_seeds)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "counterparts": self.counterparts,
            "critic_weight": self.critic_weight,
        }


def _slice_rows(values: Tensor, start: int, count: Tensor) -> Tensor:
    # On TensorFlow, the gradient of `values[a:b]` takes ten times as long as this one's.
    row_shape = values.shape[1:]
    start_indices = [start] + [0] * len(row_shape)
    return ops.reshape(ops.slice(values, start_indices, (count, *row_shape)), (-1, *row_shape))


def _take_auxiliary_batch(values: Tensor) -> Tensor:
    row_count = ops.shape(values)[0]
    count = (
        min(row_count, _AUXILIARY_BATCH_SIZE)
        if isinstance(row_count, int)
        else ops.minimum(row_count, _AUXILIARY_BATCH_SIZE)
    )
    return _slice_rows(values, 0, count)
