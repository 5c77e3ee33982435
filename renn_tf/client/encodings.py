"""The two feature encodings that a model or a manifest can declare: "numbers" and "shares".

Each class has the encoding's serialization, NaN policy and tolerances, for the client and for export.
"""

import abc
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from renn_tf import facts, modular
from renn_tf.client import wire
from renn_tf.errors import RennError

type Tensors = dict[str, np.ndarray]


class FeatureEncoding(abc.ABC):
    """How features are represented between the device and the servers.

    Attributes:
        is_integer: Whether the device rounds the features to integers, which must arrive unchanged.
        is_rotated: Whether a key is a `(d, d)` rotation of one feature and its counterparts.
        scores_depend_on_entropy: Whether two runs on one image can give different scores.
        leaks_on_reencoding: Whether a second encoding of one image tells a server more than the first.
        rejects_non_finite_inputs: Whether the device raises on NaN or infinity in a stage's inputs.
        non_finite_scores_message: The possible causes of NaN or infinite scores.
        min_score_tolerance: The lowest relative tolerance between a bundle's scores and Keras's.
        familiarity_tolerance: The relative tolerance between a bundle's OOD scores and Keras's.
    """

    is_integer: ClassVar[bool]
    is_rotated: ClassVar[bool]
    scores_depend_on_entropy: ClassVar[bool]
    leaks_on_reencoding: ClassVar[bool]
    rejects_non_finite_inputs: ClassVar[bool]
    non_finite_scores_message: ClassVar[str]
    min_score_tolerance: ClassVar[float]
    familiarity_tolerance: ClassVar[float]

    @abc.abstractmethod
    def supports_servers(self, server_count: int, d: int) -> bool:
        """Return True if `d` components can be divided among `server_count` servers safely."""

    @abc.abstractmethod
    def get_payload_code(self, payload: str) -> int:
        """Return the header's code for `payload`, or raise `RennError` if the encoding cannot use it."""

    @abc.abstractmethod
    def get_row_sizes(self, value_count: int) -> dict[int, int]:
        """Return the bytes in a row of `value_count` values, for each payload code of the encoding."""

    @abc.abstractmethod
    def pack(self, features: np.ndarray, version: int, payload: str) -> list[bytes]:
        """Serialize one server's features `(batch, d / servers, n)` as request rows."""

    @abc.abstractmethod
    def unpack(self, rows: Sequence[bytes], version: int, shape: tuple[int, int]) -> np.ndarray:
        """Deserialize reply rows without receipts as `(batch, *shape)`, or raise `ServerError`."""

    @abc.abstractmethod
    def check_row_statuses(self, rows: Sequence[bytes], version: int) -> None:
        """Raise `ServerError` with `indices` if some reply rows failed and the others may be sent again."""

    @abc.abstractmethod
    def make_synthetic_reply(self, noise: np.ndarray) -> np.ndarray:
        """Turn `noise` in [-1, 1) into a reply for the known-answer test."""

    @abc.abstractmethod
    def to_comparable(self, features: np.ndarray) -> np.ndarray:
        """Return features `(batch, d, n)` in a form in which a rounding error is a small distance."""

    @abc.abstractmethod
    def get_known_answer_outputs(self, outputs: Tensors) -> Tensors:
        """Return the tensors that the known-answer test compares, from a stage's `features` and `key`."""


class NumbersEncoding(FeatureEncoding):
    """Real-valued features, sent as float32, float16 or int8."""

    is_integer = False
    is_rotated = True
    scores_depend_on_entropy = True
    leaks_on_reencoding = True
    rejects_non_finite_inputs = True
    non_finite_scores_message = (
        "The scores are NaN or infinite: the model's values, or the pixels, are out of range."
    )
    min_score_tolerance = 0.0
    familiarity_tolerance = 1e-2  # the score divides by small variances, which magnifies float32 rounding

    def supports_servers(self, server_count: int, d: int) -> bool:
        return True

    def get_payload_code(self, payload: str) -> int:
        return wire.get_payload_code(payload)

    def get_row_sizes(self, value_count: int) -> dict[int, int]:
        return {code: wire.get_row_size(value_count, payload) for code, payload in enumerate(wire.PAYLOADS)}

    def pack(self, features: np.ndarray, version: int, payload: str) -> list[bytes]:
        return wire.pack_rows(features, version, payload)

    def unpack(self, rows: Sequence[bytes], version: int, shape: tuple[int, int]) -> np.ndarray:
        return wire.unpack_rows(rows, version, shape)

    def check_row_statuses(self, rows: Sequence[bytes], version: int) -> None:
        wire.check_finite_statuses(rows, version)

    def make_synthetic_reply(self, noise: np.ndarray) -> np.ndarray:
        return noise

    def to_comparable(self, features: np.ndarray) -> np.ndarray:
        return features

    def get_known_answer_outputs(self, outputs: Tensors) -> Tensors:
        return {"features": outputs["features"], "key": outputs["key"]}


class SharesEncoding(FeatureEncoding):
    """Two additive secret shares modulo 2^24, one for each of two non-colluding servers."""

    is_integer = True
    is_rotated = False
    scores_depend_on_entropy = False  # the masks cancel exactly
    # Each share is uniform however often an image is sent, and must not reveal that it was a repeat.
    leaks_on_reencoding = False
    # Shares are sent even for NaN, because stopping would show the servers which images are unusual.
    rejects_non_finite_inputs = False
    non_finite_scores_message = (
        "Either a server's sums failed the device's arithmetic check, or the model's values, or the "
        "pixels, are out of range."
    )
    # Every layer has rounded inputs and rounded kernels.
    min_score_tolerance = 0.25
    familiarity_tolerance = 0.25

    def supports_servers(self, server_count: int, d: int) -> bool:
        return server_count == d == 2  # any other count would give one server both shares

    def get_payload_code(self, payload: str) -> int:
        if payload != "float32":
            raise RennError(
                f"Shares must arrive exactly, so `payload` must be float32. Received: payload={payload}"
            )
        return wire.SHARE_CODE

    def get_row_sizes(self, value_count: int) -> dict[int, int]:
        return {wire.SHARE_CODE: wire.get_share_row_size(value_count)}

    def pack(self, features: np.ndarray, version: int, payload: str) -> list[bytes]:
        return wire.pack_shares(features, version)

    def unpack(self, rows: Sequence[bytes], version: int, shape: tuple[int, int]) -> np.ndarray:
        return wire.unpack_shares(rows, version, shape)

    def check_row_statuses(self, rows: Sequence[bytes], version: int) -> None:
        """Do nothing. A share is always finite, so any failure status fails the entire request."""

    def make_synthetic_reply(self, noise: np.ndarray) -> np.ndarray:
        return np.floor(2**16 * noise)

    def to_comparable(self, features: np.ndarray) -> np.ndarray:
        return modular.combine_shares(features)  # the shares themselves wrap around

    def get_known_answer_outputs(self, outputs: Tensors) -> Tensors:
        # Rounding may change the difference of the shares, but never the mask.
        return {
            "mask": outputs["features"][0, 0],
            "difference": self.to_comparable(outputs["features"])[0],
            "state": outputs["key"].astype(np.float64),
        }


_ENCODINGS: dict[facts.Encoding, FeatureEncoding] = {"numbers": NumbersEncoding(), "shares": SharesEncoding()}


def get_encoding(name: facts.Encoding) -> FeatureEncoding:
    """Return the implementation of a model's or a manifest's `encoding`.

    Example:
        >>> get_encoding("shares").get_row_sizes(10)
        {3: 46}
    """
    return _ENCODINGS[name]
