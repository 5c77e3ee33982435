"""Vector quantization with one codeword per class, so that a code reveals only its nearest class.

A bound in bits limits how much information a code carries, but not which. A generator uses the spare capacity
to encode the image, and adversarial training costs accuracy long before it hides the identity.
"""

from typing import Any

import keras
from keras import ops

from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.layers.base import serializable
from renn_tf.layers.keys import Float32Layer

_MOMENTUM = 0.9
_INVERSE_TEMPERATURE = 1e4  # of the softmax that replaces argmax, which GPU delegates do not support


@serializable
class Codebook(Float32Layer):
    """The identity in training. At inference, replaces each code with the nearest class's mean direction."""

    def __init__(self, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    def build(self, input_shape: Shape) -> None:
        self.words = self.add_weight(
            shape=(self.classes, input_shape[-1]),
            initializer=keras.initializers.RandomNormal(stddev=1e-3),
            trainable=False,
            aggregation="mean",
            name="words",
        )

    def update_moving_average(self, codes: Tensor, scores: Tensor) -> None:
        """Move each class's codeword toward the mean direction of the `codes` that `scores` assigns to it."""
        assignments = ops.one_hot(ops.argmax(scores, axis=1), self.classes, dtype="float32")
        is_in_batch = ops.max(assignments, axis=0)
        # The first update of a codeword overwrites it, and later updates use `_MOMENTUM`.
        rates = ops.maximum(1 - _MOMENTUM, self._compute_unused_mask()) * is_in_batch
        rates = ops.expand_dims(rates, 1)
        sums_by_class = ops.matmul(ops.transpose(assignments), ops.cast(codes, "float32"))
        means = ops.normalize(sums_by_class)
        self.words.assign(self.words + rates * (means - self.words))

    def call(self, codes: Tensor, training: bool = False) -> Tensor:
        if training:
            return codes
        codewords = ops.normalize(self.words)
        similarities = ops.matmul(codes, ops.transpose(codewords))
        similarities = similarities - 1e3 * self._compute_unused_mask()  # never select an unused codeword
        # Clipped so that the scaled logits fit in float16.
        logits = ops.maximum(similarities - ops.max(similarities, axis=1, keepdims=True), -1.0)
        return ops.matmul(ops.softmax(_INVERSE_TEMPERATURE * logits), codewords)

    def _compute_unused_mask(self) -> Tensor:
        """Return 1 for each codeword that has its small initial value: its class was never predicted."""
        return ops.cast(ops.norm(self.words, axis=1) < 0.1, "float32")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "classes": self.classes}
