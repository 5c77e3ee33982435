"""What the library records about how a model was built, trained and compressed."""

import dataclasses
from typing import Any, NotRequired, TypedDict

from renn_tf.data.provenance import DataProvenance


class UnsplitCosts(TypedDict):
    """The int8 size and the multiply-adds of the network that a model was converted from."""

    bytes: int
    macs: int


class SourceRecord(TypedDict):
    """The weights checksum of the model that was fine-tuned, and the number of its frozen layers."""

    weights: int
    frozen_layers: NotRequired[int]


class CompressionRecord(TypedDict):
    """The arguments that `export.compress` was called with."""

    sparsity: float | None
    quantize_aware: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a model was built, trained and compressed. A field is None where it does not apply.

    Attributes:
        options: Every option of the model's method, by name.
        changes: One line for each difference from the network that the model was converted from.
        whole: The costs of that network, if the method added layers to it.
        cuts: The names of the layers after which that network was cut, if the library chose them.
        cut: The `cut` argument of `zoo.build`.
        architecture: The name of the architecture, if `zoo.build` built the model.
        width: The `width` argument of `zoo.build`.
        source: The pretrained weights that the model was fine-tuned from.
        data: The training data and its split, so that the model is never tested on its training images.
        compression: The pruning and the quantization-aware training that were applied.
    """

    options: dict[str, Any] | None = None
    changes: list[str] | None = None
    whole: UnsplitCosts | None = None
    cuts: list[str] | None = None
    cut: str | None = None
    architecture: str | None = None
    width: float | None = None
    source: SourceRecord | None = None
    data: DataProvenance | None = None
    compression: CompressionRecord | None = None

    @property
    def is_converted(self) -> bool:
        """Whether the model was converted from a user's network, rather than built by the zoo or by hand."""
        return self.changes is not None and self.architecture is None

    def to_config(self) -> dict[str, Any]:
        """Return a deep copy of the fields that are not None, as a JSON object."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
