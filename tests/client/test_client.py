import itertools
import operator
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from renn_tf.client import Client, ServerError, device, request_cache, wire
from renn_tf.client.transport import base
from renn_tf.client.transport.rest import make_request_body
from renn_tf.entropy import draw_entropy
from renn_tf.errors import RennError
from tests.server_helpers import (
    edit_manifest,
    get_tiny_bundle,
    make_images,
    make_reply_body,
    parse_request_rows,
    run_scripted_server,
)


@pytest.fixture
def entropy(monkeypatch):
    """Give every image the same known entropy."""
    row = np.random.default_rng(1).random((1, get_tiny_bundle().manifest.entropy_size), np.float32)
    monkeypatch.setattr(device, "draw_entropy", lambda rows, _: np.repeat(row, rows, axis=0))
    return row


def compute_keras_scores(pixels, entropy):
    model = get_tiny_bundle().model
    features, key = model.encoder([pixels.astype("float32"), np.repeat(entropy, len(pixels), axis=0)])
    return np.asarray(model.decoder([model.processor(features), key]))


def compute_keras_packed_scores(pixels):
    model = get_tiny_bundle().model
    entropy = draw_entropy(len(pixels) // model.d, model.entropy_size)
    features, key = model.encode_pack(pixels.astype("float32"), entropy)
    return np.asarray(model.decode_pack(model.processor(features), key))


@pytest.mark.parametrize(("payload", "tolerance"), [("float32", 1e-4), ("float16", 1e-2), ("int8", 0.1)])
def test_predict_matches_keras_locally_and_remotely(entropy, payload, tolerance):
    expected = compute_keras_scores(make_images(8), entropy)
    assert np.ptp(expected, axis=0).max() > 2 * tolerance
    with run_scripted_server() as server:
        for address in (None, server.url):
            with Client(get_tiny_bundle().bundle, address, payload=payload) as client:
                np.testing.assert_allclose(client.predict(make_images(8)), expected, atol=tolerance)
    assert {row[2] for row in parse_request_rows(server.requests[0]["body"])} == {
        list(wire.PAYLOADS).index(payload)
    }


def test_request_contains_only_features(entropy):
    tiny, pixels = get_tiny_bundle(), make_images(1)
    with run_scripted_server() as server, Client(tiny.bundle, server.url) as client:
        client.predict(pixels)
    (request,) = server.requests
    features, key = device.Device(tiny.bundle).encode(pixels, entropy)
    header = wire.HEADER.pack(b"R1", 0, 0, 1, tiny.manifest.version)
    assert request["body"] == make_request_body([header + features.tobytes()])
    assert request["path"] == tiny.get_route()
    assert set(request["headers"]) == {
        "Host",
        "Accept-Encoding",
        "Content-Length",
        "Content-Type",
    }
    (row,) = parse_request_rows(request["body"])
    assert not any(secret.tobytes() in row for secret in (*key.ravel(), *entropy.ravel(), pixels[0, 0]))


def test_predict_draws_new_key_for_each_call():
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        client.predict(make_images(1))
        client.predict(make_images(1))
    assert server.requests[0]["body"] != server.requests[1]["body"]


def test_large_batch_is_chunked_over_one_connection(entropy):
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        scores = client.predict(make_images(70))
    assert [len(parse_request_rows(request["body"])) for request in server.requests] == [32, 32, 6]
    assert len({request["peer"] for request in server.requests}) == 1
    np.testing.assert_allclose(scores, compute_keras_scores(make_images(70), entropy), atol=1e-4)


def test_large_rows_reduce_chunk_size(monkeypatch):
    monkeypatch.setattr("renn_tf.client.client._TARGET_REQUEST_BYTES", 10)
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        client.predict(make_images(3))
    assert len(server.requests) == 3


def test_client_is_thread_safe(entropy):
    pixels = make_images(64)
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:  # noqa: SIM117
        with ThreadPoolExecutor(4) as executor:
            scores = np.concatenate(list(executor.map(client.predict, pixels[:, None])))
    np.testing.assert_allclose(scores, compute_keras_scores(pixels, entropy), atol=1e-4)


def test_packing_sends_one_row_for_d_images():
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        scores = client.predict(make_images(6), pack=True)
    assert [len(parse_request_rows(request["body"])) for request in server.requests] == [2]
    np.testing.assert_allclose(scores, compute_keras_packed_scores(make_images(6)), atol=1e-4)


def test_pack_has_no_padding_or_duplicates(caplog):
    tiny, pixels = get_tiny_bundle(), make_images(4)[[0, 0, 1, 2, 1, 3]]
    with run_scripted_server() as server, Client(tiny.bundle, server.url) as client:
        scores = client.predict(pixels, pack=True)
    rows = [row for request in server.requests for row in parse_request_rows(request["body"])]
    sent = wire.unpack_rows(rows, tiny.manifest.version, (3, tiny.manifest.feature_size))
    assert np.linalg.matrix_rank(sent, rtol=1e-4).tolist() == [3, 3]
    np.testing.assert_allclose(
        scores[:5], compute_keras_packed_scores(make_images(3))[[0, 0, 1, 2, 1]], atol=1e-4
    )
    assert "last 1 with generated counterparts" in caplog.text


def test_predict_packs_by_default_for_image_counterparts(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    edit_manifest(bundle, counterparts="images")
    with run_scripted_server() as server, Client(bundle, server.url) as client:
        client.predict(make_images(3))
        client.predict(make_images(3), pack=False)
        with pytest.raises(RennError, match="1 of these 4 would be sent unpacked"):
            client.predict(make_images(4))
    assert [len(parse_request_rows(request["body"])) for request in server.requests] == [1, 3]
    assert Client(bundle).predict(make_images(4)).shape == (4, 4)  # without a server, nothing leaks


def test_duplicate_image_is_sent_once():
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        scores = client.predict(make_images(2)[[0, 1, 0]])
    assert len(parse_request_rows(server.requests[0]["body"])) == 2
    np.testing.assert_array_equal(scores[0], scores[2])


@pytest.mark.parametrize("pack", [False, True])
def test_retry_after_partial_failure_sends_same_bytes_until_success(pack, monkeypatch):
    def respond_correctly(handler):
        handler.reply(200, make_reply_body(handler.compute_correct_rows()))

    monkeypatch.setattr(wire, "MAX_ROWS", 3 if not pack else 1)
    with (
        run_scripted_server(respond_correctly, (500, b"")) as server,
        Client(get_tiny_bundle().bundle, server.url) as client,
    ):
        with pytest.raises(ServerError, match="500"):
            client.predict(make_images(6), pack)
        client.predict(make_images(6), pack)
        client.predict(make_images(6), pack)
    bodies = [request["body"] for request in server.requests]
    assert bodies[:2] == bodies[2:4]
    assert len(set(bodies)) == 4


def get_sent_rows(server):
    return [row for request in server.requests for row in parse_request_rows(request["body"])]


def fail_once(client, pixels, pack=False):
    with pytest.raises(ServerError, match="500"):
        client.predict(pixels, pack)


@pytest.mark.parametrize(
    "convert",
    [
        *(operator.methodcaller("astype", dtype) for dtype in ("float16", "float32", ">f8", "int64")),
        np.asfortranarray,
        np.ndarray.tolist,
        lambda pixels: np.where(pixels == 0, -0.0, pixels),
        lambda pixels: pixels * np.float32(1 / 255) * 255,
    ],
    ids=["float16", "float32", "big_endian", "int64", "fortran", "list", "negative_zero", "rounding_error"],
)
def test_retry_with_other_representation_sends_same_bytes(convert):
    pixels = make_images(2)
    pixels[:, 0, 0] = 0
    with run_scripted_server((500, b"")) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        fail_once(client, pixels)
        client.predict(convert(pixels))
    first, second = server.requests
    assert first["body"] == second["body"]


@pytest.mark.parametrize("order", [[2, 1, 0], [3, 0, 1, 4, 2, 5], [1]])
@pytest.mark.parametrize(("first_pack", "retry_pack"), [(True, True), (True, False), (False, True)])
def test_retry_in_other_batch_encodes_no_image_again(order, first_pack, retry_pack, entropy):
    pixels, encoded_images = make_images(6), []
    with run_scripted_server((500, b"")) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        run_stage = client._device.run_stage

        def record_images(index, inputs, *arguments):
            encoded_images.extend(image.astype("uint8").tobytes() for image in inputs.get("image", []))
            return run_stage(index, inputs, *arguments)

        client._device.run_stage = record_images
        fail_once(client, pixels[:3], first_pack)
        scores = client.predict(pixels[order], retry_pack)
    assert len(encoded_images) == len(set(encoded_images))
    first_scores = (
        compute_keras_packed_scores(pixels[:3]) if first_pack else compute_keras_scores(pixels[:3], entropy)
    )
    retried = [position for position, index in enumerate(order) if index < 3]
    np.testing.assert_allclose(scores[retried], first_scores[np.take(order, retried)], atol=1e-4)


def test_pack_stays_cached_until_every_image_succeeds():
    with run_scripted_server((500, b"")) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        fail_once(client, make_images(3), pack=True)
        for index in (0, 1, 2, 0):
            client.predict(make_images(3)[[index]])
    *retries, after_answer = get_sent_rows(server)
    assert retries == retries[:1] * 4
    assert after_answer != retries[0]


def test_retry_of_evicted_request_is_rejected(monkeypatch):
    monkeypatch.setattr(request_cache, "MAX_CACHE_BYTES", 1)
    with run_scripted_server((500, b"")) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        fail_once(client, make_images(2))
        with pytest.raises(RennError, match=r"1 of these images were evicted.*second view"):
            client.predict(make_images(2))
    assert len(server.requests) == 1


def test_call_larger_than_cache_succeeds_repeatedly(monkeypatch):
    monkeypatch.setattr(request_cache, "MAX_CACHE_BYTES", 1)
    with run_scripted_server() as server, Client(get_tiny_bundle().bundle, server.url) as client:
        assert client.predict(make_images(3)).shape == client.predict(make_images(3)).shape == (3, 4)


def inject_nan(client, path, output, call_index):
    """Make one call of a device file return NaN in `output`."""
    file = client._device._files[path]
    run_once, counter = file.run_once, itertools.count()

    def run_with_nan(inputs):
        outputs = run_once(inputs)
        return {**outputs, output: outputs[output] * np.nan} if next(counter) == call_index else outputs

    file.run_once = run_with_nan


def reject_second_row(handler):
    rows = handler.compute_correct_rows()
    rows[1] = wire.HEADER.pack(wire.MAGIC, 0, wire.Status.NOT_FINITE, 1, get_tiny_bundle().manifest.version)
    handler.reply(200, make_reply_body(rows))


@pytest.mark.parametrize("source", ["encoder", "server", "decoder"])
def test_non_finite_row_is_named_and_other_answers_are_kept(source, entropy):
    pixels = make_images(3)[[0, 0, 1, 2, 1]]
    script = [reject_second_row] if source == "server" else []
    with run_scripted_server(*script) as server, Client(get_tiny_bundle().bundle, server.url) as client:
        if source != "server":
            inject_nan(client, f"device/{source}.tflite", "features" if source == "encoder" else "scores", 1)
        with pytest.raises(ServerError, match=r"images at indices \[2, 4\]") as caught:
            client.predict(pixels)
    answers = caught.value.answers
    assert caught.value.indices == [index for index, answer in enumerate(answers) if answer is None] == [2, 4]
    scores = [answer.scores for answer in answers if answer is not None]
    np.testing.assert_allclose(scores, compute_keras_scores(pixels[[0, 1, 3]], entropy), atol=1e-4)


def test_classify_returns_label_and_no_known_flag_without_ood_detector(entropy):
    client = Client(get_tiny_bundle().bundle)
    answers, scores = client.classify(make_images(5)), client.predict(make_images(5))
    np.testing.assert_array_equal([answer.scores for answer in answers], scores)
    assert [answer.label for answer in answers] == [str(best_index) for best_index in scores.argmax(axis=1)]
    assert {(answer.known, answer.familiarity) for answer in answers} == {(None, None)}
    assert str(answers[0]) == f"{scores[0].argmax()} ({scores[0].max():.1%})"
    assert client.classify([]) == []


def test_predict_accepts_dark_images_and_floats_in_pixel_range(entropy):
    client = Client(get_tiny_bundle().bundle)
    np.testing.assert_array_equal(
        client.predict(make_images(2).astype("float64")), client.predict(make_images(2))
    )
    for pixels in (make_images(1) % 2, np.zeros((1, 8, 8, 1)), make_images(1) * 1.1 - 10):
        assert client.predict(pixels).shape == (1, 4)


@pytest.mark.parametrize("options", [{"authorization": "Bearer abc"}, {"ca_file": __file__}])
def test_client_rejects_server_settings_without_server(options):
    with pytest.raises(RennError, match="require a server"):
        Client(get_tiny_bundle().bundle, **options)


def test_pack_is_rejected_for_method_without_rotation():
    with pytest.raises(RennError, match="'plain' bundle cannot pack"):
        Client(get_tiny_bundle(multi_label=True).bundle).predict(make_images(3), pack=True)


def test_predict_gives_same_scores_for_paths_bytes_and_pixels(entropy, tmp_path):
    file = tmp_path / "image.png"
    Image.fromarray(make_images(1)[0, ..., 0]).save(file)
    client = Client(get_tiny_bundle().bundle)
    expected = client.predict(make_images(1))
    for inputs in (file, str(file), [file], (file.read_bytes(),), make_images(1).tolist()):
        np.testing.assert_array_equal(client.predict(inputs), expected)
    assert client.predict([]).shape == client.predict(make_images(0), pack=True).shape == (0, 4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((40, 9, 8, 1)), r"\(batch, 8, 8, 1\)\. Received: shape=\(40, 9, 8, 1\)"),
        (make_images(1)[0], "Add a batch axis"),
        ([make_images(1)[0], np.zeros((3, 3, 1))], "different shapes"),
        (None, "Received: NoneType"),
        (np.concatenate([make_images(40), np.full((1, 8, 8, 1), np.nan)]), r"NaN .* images\[40\]"),
        *(
            (np.concatenate([make_images(2), np.full((1, 8, 8, 1), value)]), r"images\[2\]")
            for value in (300.0, 1e9, -1e9, 1e300, np.inf)
        ),
        (make_images(2) / 255, "floats in 0..1.*Multiply them by 255"),
        (np.float32(make_images(2) > 99), "floats in 0..1"),
        (make_images(2) / make_images(2).max() * 1.0000001, "floats in 0..1"),
        (make_images(2) / 255 + 0.05, "floats in 0..1"),
        (np.concatenate([make_images(1), make_images(2) / 255]), "floats in 0..1"),
        (make_images(2) / 127.5 - 1, "normalized"),
        (make_images(2) * 1.08 - 124, "normalized"),
        (make_images(2) - 128.0, "normalized"),
        (make_images(2).astype("uint16") * 257, "Convert them to 8 bits"),
        (make_images(2) * 257.0, "more than 8 bits"),
        (["no-such-image.png"], "no-such-image.png"),
    ],
)
def test_predict_rejects_invalid_images_before_sending(inputs, message):
    with run_scripted_server() as server, pytest.raises(RennError, match=message):
        Client(get_tiny_bundle().bundle, server.url).predict(inputs)
    assert not server.requests


def test_remote_client_needs_only_device_files(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    shutil.rmtree(bundle / "server")
    with run_scripted_server() as server, Client(bundle, server.url) as client:
        assert client.predict(make_images(2)).shape == (2, 4)
    with pytest.raises(RennError, match="is closed"):
        client.predict(make_images(2))
    with pytest.raises(RennError, match=r"saved_model\.pb is missing|is missing from the bundle"):
        Client(bundle)


@pytest.mark.parametrize("fields", [{"name": "../other"}, {"name": "a:b?c"}, {"version": "1/../2"}])
def test_client_rejects_manifest_that_injects_url_path(tmp_path, fields):
    bundle = get_tiny_bundle().copy(tmp_path)
    edit_manifest(bundle, **fields)
    with run_scripted_server() as server, pytest.raises(RennError, match="is damaged"):
        Client(bundle, server.url)


def test_timeout_is_per_call_and_default_is_per_group(monkeypatch):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(base, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def respond_slowly(handler):
        clock.now += 20
        handler.reply(200, make_reply_body(handler.compute_correct_rows()))

    three_groups = make_images(3 * wire.MAX_ROWS)
    with run_scripted_server(*[respond_slowly] * 6) as server:
        with Client(get_tiny_bundle().bundle, server.url) as client:
            assert len(client.predict(three_groups)) == len(three_groups)
        with Client(get_tiny_bundle().bundle, server.url, timeout=30) as client:
            with pytest.raises(ServerError, match="within 30 s"):
                client.predict(three_groups)
            assert len(server.requests) == 5
