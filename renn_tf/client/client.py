"""The high-level client: run a bundle's device stages, with a server round trip between stages."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Self

import numpy as np

from renn_tf.client import wire
from renn_tf.client.batch import Batch
from renn_tf.client.codec import Codec, check_payload
from renn_tf.client.device import Device, DeviceOutputs
from renn_tf.client.encodings import Tensors
from renn_tf.client.errors import ServerError
from renn_tf.client.inputs import ImageInputs, read_pixels
from renn_tf.client.prediction import Answer, make_answers
from renn_tf.client.process_local import ProcessLocal
from renn_tf.client.request_cache import RequestCache, Row
from renn_tf.client.transport.base import Deadline
from renn_tf.client.transport.endpoint import FilePath, parse_endpoints
from renn_tf.client.transport.server_pool import LocalServers, RemoteServers
from renn_tf.errors import RennError

log = logging.getLogger(__name__)

_TARGET_REQUEST_BYTES = 3 * 2**20  # 4 MiB in base64; a request is larger only if one row is
_MAX_TIMEOUT_SECONDS = 86_400
_DEFAULT_GROUP_TIMEOUT_SECONDS = 30.0  # for each group of images, if `timeout` is None


class Client:
    """Classifies images with a bundle. Keys and entropy never leave this object.

    A client is thread-safe, and a forked process opens its own connections.

    Args:
        bundle: The directory that `renn export` wrote. With a server, `manifest.json` and `device/` suffice.
        server: `https://HOST:PORT` or `grpcs://HOST:PORT`. Plain `http` and `grpc` are for loopback only. A
            `masked` bundle takes a list of two, whose operators must not collude. An `on_device` bundle takes
            none. If None, any processor runs in this process.
        payload: The data type of the features on the wire: "float32", "float16" or "int8".
        timeout: The total seconds for one call, including all images, rounds, attempts and backoff delays. If
            None, there is no total limit, but each group of up to 32 images has 30 seconds.
        retries: The maximum number of retries after a transient error. Each retry sends the same bytes.
        authorization: The value of the Authorization header, such as "Bearer TOKEN". Two servers take a list.
        ca_file: PEM certificates to trust instead of the system's. A list has one entry for each server,
            where None means the system's.

    Example:
        >>> with Client("bounded-bundle") as client:
        ...     client.predict(["photo.jpg"]).shape
        (1, 10)
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        server: str | Sequence[str] | None = None,
        *,
        payload: str = "float32",
        timeout: float | None = None,
        retries: int = 3,
        authorization: str | Sequence[str | None] | None = None,
        ca_file: FilePath | Sequence[FilePath | None] | None = None,
    ) -> None:
        if timeout is not None and not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise RennError(
                f"`timeout` must be in (0, {_MAX_TIMEOUT_SECONDS}] seconds. Received: timeout={timeout}"
            )
        if not isinstance(retries, int) or retries < 0:
            raise RennError(f"`retries` must be a non-negative integer. Received: retries={retries}")
        if not server and (authorization or ca_file):
            raise RennError(f"`authorization` and `ca_file` require a server. Received: server={server}")

        self._device = Device(bundle)
        self.manifest = self._device.manifest
        check_payload(self.manifest, payload)
        codecs = [Codec(self.manifest, index, payload) for index in range(self.manifest.rounds)]
        self._servers: LocalServers | RemoteServers
        if server is None and self.manifest.servers:
            self._servers = LocalServers(self.manifest, codecs)
        else:
            endpoints = parse_endpoints(server or [], self.manifest.servers, authorization, ca_file)
            self._servers = RemoteServers(self.manifest, codecs, endpoints, retries)

        max_row_size = max((codec.request_size for codec in codecs), default=1)
        self._rows_per_request = min(max(_TARGET_REQUEST_BYTES // max_row_size, 1), wire.MAX_ROWS)
        self._timeout = timeout
        self._leaks_on_reencoding = bool(server) and self.manifest.feature_encoding.leaks_on_reencoding
        self._request_cache = ProcessLocal(RequestCache)
        self._closed = False

    def classify(self, images: ImageInputs, pack: bool | None = None) -> list[Answer]:
        """Return each image's `label`, `scores` and `known`. The arguments are those of `predict`.

        An out-of-distribution image is sent like any other, so the requests do not reveal that result.

        Example:
            >>> with Client("bounded-bundle") as client:
            ...     (answer,) = client.classify("photo.jpg")
            >>> answer.nearest_label in client.manifest.class_names
            True
        """
        return make_answers(self.manifest, self._run(images, pack))

    def predict(self, images: ImageInputs, pack: bool | None = None) -> np.ndarray:
        """Return the model's scores `(batch, classes)` for pixels `(batch, H, W, C)` in 0..255, or for files.

        With `pack`, every d different images share one row and are each other's counterparts: a d-th of
        the bytes and of the server's compute. The server can recover all d, and only cannot tell which one
        mattered. By default, images are packed if the model was built with `counterparts="images"`.

        After a failure, this client resends the same bytes for an image, in any batch and any dtype. If the
        image was in a pack, it resends the entire pack. After a success it encodes the image again, which
        gives a single server a second view of it.

        Raises:
            ServerError: If no valid reply was received. `reason` has the cause. If only some images
                failed, it has their `indices` and the other images' `answers`.
        """
        return self._run(images, pack).scores

    def close(self) -> None:
        """Close the connections, and discard the cached pending requests."""
        self._closed = True
        self._servers.close()
        self._request_cache.take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, images: ImageInputs, pack: bool | None) -> DeviceOutputs:
        if self._closed:
            raise RennError("This client is closed. Create a new one.")
        call_deadline = None if self._timeout is None else Deadline(self._timeout)
        pixels = read_pixels(images, self.manifest)
        if pack is None:
            pack = self.manifest.counterparts == "images" and self.manifest.can_pack
        if pack:
            self._device.require_packer()

        # A duplicate in a pack hides nothing, and two requests for one image leak more than one.
        batch = Batch(self.manifest, pixels, merge_duplicates=pack or self._leaks_on_reencoding)
        cache = self._request_cache.get()
        pending = cache.find_pending(batch.images) if self._leaks_on_reencoding else {}
        rows = [*pending, *self._plan_new_rows(batch, pending, pack)]
        for same_size_rows in ([row for row in rows if len(row) > 1], [row for row in rows if len(row) == 1]):
            for group in itertools.batched(same_size_rows, self._rows_per_request, strict=False):
                deadline = call_deadline or Deadline(_DEFAULT_GROUP_TIMEOUT_SECONDS)
                self._exchange_rows(batch, self._encode_rows(batch, group, pending), deadline)
        # Whether the scores are finite depends on the images, so it is checked after the last request.
        outputs = batch.get_outputs()
        cache.release_images(batch.images)
        return outputs

    def _plan_new_rows(self, batch: Batch, pending: dict[Row, Tensors], pack: bool) -> list[Row]:
        """Divide the images that are in no pending row into packs and single-image rows."""
        pending_ids = {image_id for row in pending for image_id in row}
        new_ids = [image_id for image_id in batch.images if image_id not in pending_ids]
        packed_count = self._count_packed_images(len(new_ids)) if pack else 0
        packs = itertools.batched(new_ids[:packed_count], self.manifest.d, strict=True)
        return [*packs, *((image_id,) for image_id in new_ids[packed_count:])]

    def _count_packed_images(self, image_count: int) -> int:
        """Return how many of `image_count` distinct images fill complete packs."""
        d = self.manifest.d
        unpacked_count = image_count % d
        if unpacked_count and self._leaks_on_reencoding and self.manifest.counterparts == "images":
            raise RennError(
                f"This model hides an image among {d} distinct images, and {unpacked_count} of these "
                f"{image_count} would be sent unpacked, which leaks more to the server. Pass a multiple of "
                f"{d} images, or accept the leakage with `pack=False`."
            )
        if unpacked_count:
            log.warning(
                "A pack needs %d distinct images. Sending the last %d with generated counterparts.",
                d,
                unpacked_count,
            )
        return image_count - unpacked_count

    def _encode_rows(
        self, batch: Batch, rows: Sequence[Row], pending: dict[Row, Tensors]
    ) -> dict[Row, Tensors]:
        """Return the first stage's outputs for each row, except those whose features are not finite."""
        encoded = {}
        for row in rows:
            if row in pending:
                encoded[row] = pending[row]
                continue
            images = np.stack([batch.images[image_id] for image_id in row])
            try:
                if len(row) > 1:
                    outputs = self._device.start_packs(images)
                else:
                    outputs = self._device.run_stage(0, {"image": images})
            except ServerError as error:
                batch.record_error(error)
                continue
            encoded[row] = (
                self._request_cache.get().add_row(row, outputs) if self._leaks_on_reencoding else outputs
            )
        return encoded

    def _exchange_rows(self, batch: Batch, encoded: dict[Row, Tensors], deadline: Deadline) -> None:
        """Run every round for the rows of one request, and record their outputs in `batch`.

        If some rows fail with a non-finite value, the others are sent again without them.
        """
        process = functools.partial(self._servers.process, deadline=deadline)
        rows = list(encoded)
        while rows:
            stacked = {
                name: np.concatenate([encoded[row][name] for row in rows]) for name in encoded[rows[0]]
            }
            finish = self._device.finish_packs if len(rows[0]) > 1 else self._device.finish
            try:
                outputs = finish(stacked, process)
            except ServerError as error:
                if not error.indices:
                    raise
                batch.record_error(error)
                rows = [row for index, row in enumerate(rows) if index not in error.indices]
            else:
                batch.record_outputs(rows, outputs)
                return
