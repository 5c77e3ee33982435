"""The Kotlin client on the desktop library, against the test vector and the development server."""

import dataclasses
import itertools
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from renn_tf.client import Client
from renn_tf.export.serving import running
from renn_tf.facts import ImageFit
from renn_tf.images import read_image
from tests.ci.phone.runtime_checks import EXPORT_OPTIONS, check_test_vector, export_bundle
from tests.export.bundles import load_sample

LEGACY_BUNDLES = Path(__file__).parents[2] / "fixtures/1db9ac0/bundles"
METHODS = ("renn", "bounded", "masked")
FITS = [ImageFit(), ImageFit(crop=0.875, interpolation="bicubic"), ImageFit(crop=1.0)]


@pytest.fixture(scope="module")
def servers():
    """The URLs of each method's servers."""
    urls = {}
    with ExitStack() as stack:
        for method in METHODS:
            report = export_bundle(method)
            urls[method] = [
                stack.enter_context(running(report.path)).url for _ in range(report.manifest.servers)
            ]
        yield urls


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    """Fashion-MNIST images, as color files that are larger than the model's input and not square."""
    directory = tmp_path_factory.mktemp("images")
    images, labels, _ = load_sample().test.arrays(12)
    for index, image in enumerate(images):
        Image.fromarray(image[..., 0]).convert("RGB").resize((150, 200)).save(directory / f"{index}.png")
    return {
        directory / f"{index}.png": load_sample().class_names[label] for index, label in enumerate(labels)
    }


@pytest.mark.parametrize("variant", EXPORT_OPTIONS)
def test_kotlin_device_passes_test_vector(variant, kotlin):
    manifest = export_bundle(variant).manifest

    def run(path, inputs):
        tensors = {name: tensor.ravel().tolist() for name, tensor in inputs.items()}
        return kotlin("stage", bundle=manifest.root, path=path, inputs=tensors)

    check_test_vector(manifest, run)


@pytest.mark.parametrize("adapter", ["desktop", "android", "int8 payload"])
@pytest.mark.parametrize("method", METHODS)
def test_kotlin_client_matches_python_client_with_fresh_entropy(
    method, adapter, kotlin, servers, image_files, monkeypatch
):
    bundle = export_bundle(method).path
    urls = servers[method]
    payload = "int8" if "int8" in adapter else "float32"
    source = {"assets": bundle / "android/src/main/assets"} if adapter == "android" else {"bundle": bundle}
    opened = kotlin("open", servers=urls, payload=payload.upper(), **source)
    if (method, payload) == ("masked", "int8"):
        assert "Shares must be exact" in opened["error"]
        return
    assert opened == {}
    queued_entropy = []
    entropy_rows = []
    correct_count = 0
    with Client(bundle, urls, payload=payload) as client:
        monkeypatch.setattr(
            "renn_tf.client.device.draw_entropy", lambda *_: np.float32([queued_entropy.pop(0)])
        )
        for image_file, label in image_files.items():
            answer = kotlin("classify", image=image_file)
            queued_entropy += answer["entropy"]
            entropy_rows += answer["entropy"]
            (expected,) = client.classify(image_file)
            np.testing.assert_allclose(answer["scores"], expected.scores, atol=1e-4)
            assert answer["nearest_label"] == client.manifest.class_names[expected.scores.argmax()]
            assert answer["known"] is expected.known
            assert answer["labels"][0][0] == (expected.label or "none of these")
            correct_count += answer["nearest_label"] == label
    assert correct_count > len(image_files) / 2

    # Every round of every image gets fresh entropy with 24 random bits.
    assert len({tuple(row) for row in entropy_rows}) == len(image_files) * client.manifest.rounds
    words = (np.concatenate(entropy_rows, dtype=np.float32) * 2**24).astype(int)
    assert 0 <= words.min() <= words.max() < 2**24
    np.testing.assert_allclose((words[:, None] >> np.arange(24) & 1).mean(axis=0), 0.5, atol=0.1)


@pytest.mark.parametrize("adapter", ["desktop", "android"])
def test_kotlin_on_device_predictions_match_python_client(adapter, kotlin, image_files, tmp_path):
    bundle = export_bundle("on_device").path
    source = {"assets": bundle / "android/src/main/assets"} if adapter == "android" else {"bundle": bundle}
    assert "takes no server" in kotlin("open", servers=["http://127.0.0.1:9"], **source)["error"]
    assert kotlin("open", servers=[], **source) == {}
    rows, columns = np.mgrid[:28, :28]
    files = list(image_files)
    for name, pattern in {"stripes": rows // 2, "squares": rows // 4 + columns // 4}.items():
        files.append(tmp_path / f"{name}.png")
        Image.fromarray(np.uint8(pattern % 2 * 255)).convert("RGB").save(files[-1])
    answers = [kotlin("classify", image=file) for file in files]
    with Client(bundle) as client:
        for answer, expected in zip(answers, client.classify(files), strict=True):
            np.testing.assert_allclose(answer["scores"], expected.scores, atol=1e-4)
            assert answer["known"] is expected.known
            assert answer["labels"][0][0] == (expected.label if expected.known else "none of these")
    assert sum(answer["known"] for answer in answers) > len(image_files) / 2
    assert [["none of these", 1]] in [answer["labels"] for answer in answers[len(image_files) :]]


def test_kotlin_client_reproduces_stored_scores_of_format_2_bundle(kotlin, tmp_path):
    bundle = LEGACY_BUNDLES / "masked"
    answers = np.load(LEGACY_BUNDLES / "answers.npz")
    Image.fromarray(np.uint8(answers["images"][0]).squeeze()).convert("RGB").save(tmp_path / "image.png")
    with running(bundle) as first, running(bundle) as second:
        assert kotlin("open", bundle=bundle, servers=[first.url, second.url]) == {}
        answer = kotlin("classify", image=tmp_path / "image.png")
    np.testing.assert_allclose(answer["scores"], answers["masked_scores"][0], atol=1e-3)
    assert answer["known"] is None


def test_kotlin_client_is_thread_safe(kotlin, servers, image_files):
    kotlin("open", bundle=export_bundle("masked").path, servers=servers["masked"])
    sequential_scores = [kotlin("classify", image=image_file)["scores"] for image_file in image_files]
    concurrent_outcomes = kotlin("classify_concurrently", images=[*image_files, *image_files])["outcomes"]
    np.testing.assert_array_equal(
        [outcome["scores"] for outcome in concurrent_outcomes], [*sequential_scores, *sequential_scores]
    )


def test_kotlin_preprocessing_matches_read_image(kotlin, tmp_path):
    rng = np.random.default_rng(0)
    file = tmp_path / "image.png"
    for size in ((301, 457, 3), (640, 200, 3), (9, 5, 3), (24, 40, 3), (1, 1, 3), (60, 70, 4)):
        Image.fromarray(rng.integers(0, 256, size, np.uint8)).save(file)
        for shape, fit in itertools.product([(28, 28, 1), (24, 40, 3)], FITS):
            pixels = kotlin("resize", image=file, shape=shape, **dataclasses.asdict(fit))["pixels"]
            np.testing.assert_array_equal(np.reshape(pixels, shape), read_image(file, shape, fit))
