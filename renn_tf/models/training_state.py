"""Detect whether a model has been trained, by comparing its weights with a checksum of their initial values.

This needs no cooperation from the trainer, so it works for `fit`, for custom loops, and on any backend.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import keras

from renn_tf._utils.hashing import compute_weights_checksum

# These change without gradient updates: in a call with `training=True`, or in `Normalization.adapt`.
_STATISTIC_NAME_PREFIXES = ("moving_", "mean", "variance", "count")


@dataclass(frozen=True)
class InitialWeightsChecksum:
    """The checksum of a subset of a model's weights before training. `positions` are their indices."""

    positions: Sequence[int]
    checksum: int

    @classmethod
    def compute(cls, weights: Sequence[keras.Variable], selected_weights: Sequence[keras.Variable]) -> Self:
        """Record the current values of `selected_weights`, which are a subset of `weights`."""
        selected_ids = {id(weight) for weight in selected_weights}
        positions = [position for position, weight in enumerate(weights) if id(weight) in selected_ids]
        return cls(positions, _compute_checksum(weights, positions))

    def matches(self, weights: Sequence[keras.Variable]) -> bool:
        """Return True if the selected subset of `weights` still has the recorded values."""
        return _compute_checksum(weights, self.positions) == self.checksum


def filter_learnable_weights(weights: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Return the weights that only training changes. Frozen ones count, since they may be unfrozen later."""
    return [weight for weight in weights if not weight.name.startswith(_STATISTIC_NAME_PREFIXES)]


def mark_randomly_initialized(network: keras.Model) -> None:
    """Record on an unsplit Keras model that its current weights are random."""
    network.random_weights = InitialWeightsChecksum.compute(
        network.weights, filter_learnable_weights(network.weights)
    )


def is_randomly_initialized(network: keras.Model) -> bool:
    """Return True if the network was marked, and has been neither trained nor given other weights since."""
    checksum: InitialWeightsChecksum | None = getattr(network, "random_weights", None)
    return checksum is not None and checksum.matches(network.weights)


def _compute_checksum(weights: Sequence[keras.Variable], positions: Sequence[int]) -> int:
    selected = set(positions)
    return compute_weights_checksum(
        (weight for position, weight in enumerate(weights) if position in selected), dtype="float32"
    )
