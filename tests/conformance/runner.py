"""Run a case of `cases.json` against any client, and assert the case's expected outcomes.

Each client has an adapter: a function from a `Setup` to one `Result` for each of its images.
"""

import functools
import itertools
import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from renn_tf.client.device import Device
from renn_tf.client.errors import Reason
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import Manifest
from renn_tf.images import read_image
from tests.conformance.bundles import BUNDLES
from tests.conformance.image_files import IMAGE_FILES
from tests.conformance.mock_server import Step, flip_bit, run_mock_server
from tests.server_helpers import reserve_closed_port

Outcome = Literal["answer", "bad_bundle", "bad_setting", "bad_picture"] | Reason
TOLERANCE = 0.005  # of a score


class Case(msgspec.Struct, forbid_unknown_fields=True):
    """One row of the table.

    Attributes:
        outcomes: The expected outcome of each call. The calls are made sequentially, on one client.
        images: The image of each call, by its name in `IMAGE_FILES`. By default every call has "noise".
        manifest: New values for fields of the manifest, by paths such as "image_fit.crop".
        removed_fields: Fields to remove, by such paths.
        files: Files of the bundle to corrupt.
        scripts: The steps of each server.
        addresses: The client's servers, each a server index or "closed" for a port where nothing listens. By
            default it gets every server in order.
        requests: The expected number of requests to each server, if it is deterministic.
        distinct_bodies: The expected number of distinct request bodies for each server.
        known: The expected `known` of every prediction.
        needs_decoding: The case is about reading a file, so a client that takes pixels may skip it.
    """

    name: str
    outcomes: list[Outcome]
    bundle: str = "one_server"
    images: list[str] | None = None
    manifest: dict[str, object] = {}
    removed_fields: list[str] = []
    files: dict[str, Literal["missing", "bit_flipped", "truncated", "byte_order_mark"]] = {}
    scripts: list[list[Step]] = []
    addresses: list[int | Literal["closed"]] | None = None
    timeout: float = 60.0
    retries: int = 0
    requests: list[int] | None = None
    distinct_bodies: list[int] | None = None
    known: bool | None = None
    needs_decoding: bool = False


CASES = msgspec.json.decode(Path(__file__).with_name("cases.json").read_bytes(), type=list[Case])


@dataclass(frozen=True)
class Setup:
    """A client's inputs. `bundle` contains only `manifest.json` and `device/`, with the case's changes."""

    bundle: Path
    urls: list[str]
    timeout: float
    retries: int
    images: list[bytes]


@dataclass(frozen=True)
class Result:
    """The outcome of one call. A client that failed to initialize reports that outcome for every call.

    `labels` has the `[name, value]` pairs of the Kotlin and browser clients, with None for NaN.
    """

    outcome: str
    label: str | None = None
    scores: list[float] | None = None
    known: bool | None = None
    message: str = ""
    nearest_label: str | None = None
    labels: list[list] | None = None


def run_case(case, adapter, directory):
    """Assert that the adapter's client behaves as `case` specifies. `directory` must be empty."""
    source = BUNDLES[case.bundle]()
    manifest = Manifest.load(source)
    bundle = _copy_with_changes(case, source, Path(directory, "bundle"))
    images = [IMAGE_FILES[name] for name in case.images or ["noise"] * len(case.outcomes)]
    with ExitStack() as stack:
        scripts = case.scripts or [[]] * max(manifest.servers, 1)
        servers = [
            stack.enter_context(run_mock_server(manifest, _get_processor(source), script))
            for script in scripts
        ]
        closed_url = f"http://127.0.0.1:{stack.enter_context(reserve_closed_port())}"
        addresses = range(manifest.servers) if case.addresses is None else case.addresses
        urls = [closed_url if address == "closed" else servers[address].url for address in addresses]
        results = adapter(Setup(bundle, urls, case.timeout, case.retries, images))

    assert [result.outcome for result in results] == case.outcomes, results
    for result, image in zip(results, images, strict=True):
        if result.outcome == "answer":
            expected = compute_expected_scores(bundle, source, image)
            np.testing.assert_allclose(result.scores, expected, atol=TOLERANCE)
            assert result.known is case.known
            _assert_labels(result, Manifest.load(bundle))
    if case.requests is not None:
        assert [len(server.bodies) for server in servers] == case.requests
    if case.distinct_bodies is not None:
        assert [len(set(server.bodies)) for server in servers] == case.distinct_bodies
    route = f"/v1/models/{manifest.name}/versions/{manifest.version}:predict"
    assert all(path == route for server in servers for path in server.paths)
    for first, second in itertools.pairwise(servers):
        assert not set(first.bodies) & set(second.bodies), "a share went to both servers"


def _assert_labels(result, manifest):
    names = manifest.class_names
    is_regression = manifest.output_kind == "values"
    assert result.nearest_label == (None if is_regression else names[np.argmax(result.scores)])
    assert result.label == (None if result.known is False else result.nearest_label)
    if result.labels is None:
        return
    if is_regression:
        values = [None] * len(names) if result.known is False else result.scores
        assert result.labels == [[name, value] for name, value in zip(names, values, strict=True)]
    elif result.known is False:
        assert result.labels == [["none of these", 1]]
    else:
        assert result.labels[0][0] == result.label


def compute_expected_scores(bundle, source, image):
    """Return the scores of the device files and the processor, with no client between them."""
    device = Device(bundle)
    pixels = read_image(image, device.manifest.image_shape, device.manifest.image_fit)
    return device.run(pixels[None], _get_processor(source)).scores[0]


@functools.cache
def _get_processor(source):
    return LocalProcessor(source)


def _resolve_path(document, path):
    """Return the object that holds the field at `path`, and the field's name. A file name keeps its dot."""
    *parents, name = re.split(r"\.(?!tflite)", path)
    return functools.reduce(dict.__getitem__, parents, document), name


def _copy_with_changes(case, source, bundle):
    shutil.copytree(source / "device", bundle / "device")
    document = json.loads((source / "manifest.json").read_bytes())
    for path, value in case.manifest.items():
        parent, name = _resolve_path(document, path)
        parent[name] = value
    for path in case.removed_fields:
        parent, name = _resolve_path(document, path)
        del parent[name]
    (bundle / "manifest.json").write_text(json.dumps(document))

    for path, damage in case.files.items():
        file = bundle / path
        file_bytes = file.read_bytes()
        if damage == "missing":
            file.unlink()
        elif damage == "bit_flipped":
            file.write_bytes(flip_bit(file_bytes, len(file_bytes) // 2))
        elif damage == "truncated":
            file.write_bytes(file_bytes[: len(file_bytes) // 2])
        else:
            file.write_bytes(b"\xef\xbb\xbf" + file_bytes)
    return bundle
