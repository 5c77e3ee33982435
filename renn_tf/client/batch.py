"""The images of one `Client` call, and the outputs or the error for each."""

from collections.abc import Iterable

import numpy as np

from renn_tf.client.device import DeviceOutputs
from renn_tf.client.errors import ServerError, format_indices
from renn_tf.client.known_answer import is_finite
from renn_tf.client.manifest import Manifest
from renn_tf.client.prediction import make_answers
from renn_tf.client.request_cache import Row, compute_image_id


class Batch:
    """Collects a call's results by image, however the images are grouped and ordered in requests.

    Args:
        merge_duplicates: Give equal images one identifier, so that they are sent once.

    Attributes:
        images: The pixels of each distinct image, by its identifier.
    """

    def __init__(self, manifest: Manifest, pixels: np.ndarray, merge_duplicates: bool) -> None:
        self._manifest = manifest
        self._indices: dict[bytes, list[int]] = {}
        self.images: dict[bytes, np.ndarray] = {}
        for index, image in enumerate(pixels):
            image_id = compute_image_id(image) if merge_duplicates else index.to_bytes(8)
            self._indices.setdefault(image_id, []).append(index)
            self.images.setdefault(image_id, image)
        self._scores = np.full((len(pixels), manifest.num_classes), np.nan, np.float32)
        self._familiarity = np.full(len(pixels), np.nan, np.float32)
        self._first_error: ServerError | None = None

    def record_outputs(self, rows: Iterable[Row], outputs: DeviceOutputs) -> None:
        """Store the outputs of `rows`. Another call's images, in a retried pack, are skipped."""
        image_ids = (image_id for row in rows for image_id in row)
        for position, image_id in enumerate(image_ids):
            for index in self._indices.get(image_id, []):
                self._scores[index] = outputs.scores[position]
                if outputs.familiarity is not None:
                    self._familiarity[index] = outputs.familiarity[position]

    def record_error(self, error: ServerError) -> None:
        """Store the error of rows that have no outputs. Only the first is kept."""
        self._first_error = self._first_error or error

    def get_outputs(self) -> DeviceOutputs:
        """Return a row for each of the caller's images.

        Raises:
            ServerError: If some have no finite scores. It has their `indices`, and the other `answers`.
        """
        outputs = DeviceOutputs(self._scores, self._familiarity if self._manifest.familiarity else None)
        has_scores = is_finite(self._scores).all(axis=1)
        if has_scores.all():
            return outputs
        cause = self._first_error or ServerError(
            self._manifest.feature_encoding.non_finite_scores_message, "no_answer"
        )
        indices = np.flatnonzero(~has_scores).tolist()
        message = f"There is no answer for the images at indices {format_indices(indices)}. {cause}"
        error = ServerError(message, cause.reason, indices=indices)
        with np.errstate(invalid="ignore"):
            answers = make_answers(self._manifest, outputs)
        error.answers = [answer if has_scores[index] else None for index, answer in enumerate(answers)]
        raise error
