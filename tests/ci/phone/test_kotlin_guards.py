"""The Kotlin client's input validation, and its requests when a scripted server fails."""

import json
import ssl
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from renn_tf.client import wire
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.probabilities import to_probabilities
from tests.ci.phone.runtime_checks import export_bundle
from tests.export.bundles import copy_bundle, load_sample
from tests.server_helpers import (
    edit_manifest,
    get_certificate_directory,
    make_receipt,
    make_reply_body,
    parse_request_rows,
    reserve_closed_port,
    run_scripted_server,
)

UNUSED_SERVERS = ["http://127.0.0.1:9"]  # opening a client connects to nothing


@pytest.fixture
def image_file(tmp_path):
    Image.fromarray(load_sample().test.arrays(1)[0][0, ..., 0]).convert("RGB").save(tmp_path / "image.png")
    return tmp_path / "image.png"


def make_correct_step(method):
    """Return a script step that responds as the bundle's server would."""
    manifest = export_bundle(method).manifest
    processor = LocalProcessor(manifest.root)
    rounds = {wire.get_signature_name(index): index for index in range(manifest.rounds)}

    def send_correct_reply(handler):
        index = rounds[json.loads(handler.body)["signature_name"]]
        handler.reply(200, make_reply_body(processor.exchange(parse_request_rows(handler.body), index)))

    return send_correct_reply


def get_bodies(server):
    return [request["body"] for request in server.requests]


@pytest.mark.parametrize(
    ("method", "servers", "message"),
    [
        ("masked", ["https://a.invalid"], "exactly 2"),
        ("renn", ["https://a.invalid", "https://b.invalid"], "exactly 1"),
        ("masked", ["https://a.invalid/one", "https://A.invalid.:8443/two"], "both shares"),
        ("masked", ["https://[2001:db8::1]", "https://[2001:DB8:0::1]:8443"], "both shares"),
        ("masked", ["http://localhost:9", "http://127.0.0.1:9"], "both shares"),
        ("masked", ["https://a.invalid", "http://b.invalid"], "no TLS"),
        ("renn", ["http://127.0.0.1.invalid"], "no TLS"),
        ("renn", ["https://user:secret@a.invalid"], "user or password"),
        ("renn", ["a.invalid:8501"], "must have the form"),
        ("renn", ["https://a.invalid/v1/models/lenet"], "must have the form"),
    ],
)
def test_client_rejects_unsafe_servers_before_connecting(method, servers, message, kotlin):
    assert message in kotlin("open", bundle=export_bundle(method).path, servers=servers)["error"]


def test_client_rejects_damaged_bundle_and_faulty_runtime(kotlin, tmp_path):
    def get_open_error(bundle, servers=UNUSED_SERVERS, **options):
        return kotlin("open", bundle=bundle, servers=servers, **options).get("error", "")

    for signature, file in {"encode": "encoder", "step": "step_1", "decode": "decoder"}.items():
        two_servers = [*UNUSED_SERVERS, "http://127.0.0.1:7"]
        assert f"computes device/{file}.tflite incorrectly" in get_open_error(
            export_bundle("masked").path, two_servers, corrupt_signature=signature
        )
    assert "not the known answer" in get_open_error(
        export_bundle("renn int8").path, corrupt_signature="encode"
    )
    assert "one line of ASCII" in get_open_error(
        export_bundle("renn").path, authorizations=["Bearer x\r\nHost: y"]
    )
    assert get_open_error("tests/fixtures/format_1/bundle") == ""

    bundle = copy_bundle(export_bundle("renn"), tmp_path)
    (bundle / "device/decoder.tflite").write_bytes(b"other")
    assert "SHA-256" in get_open_error(bundle)
    (bundle / "device/encoder.tflite").unlink()
    assert "cannot be read" in get_open_error(bundle)
    edit_manifest(bundle, name="../other")
    assert "damaged" in get_open_error(bundle)
    edit_manifest(bundle, format_version=4)
    assert "format_version 4" in get_open_error(bundle)
    (bundle / "manifest.json").write_text("{")
    assert "damaged" in get_open_error(bundle)


def test_client_rejects_bundle_that_needs_packs(kotlin, tmp_path):
    bundle = copy_bundle(export_bundle("renn"), tmp_path)
    edit_manifest(bundle, counterparts="images")
    assert "counterparts=images" in kotlin("open", bundle=bundle, servers=UNUSED_SERVERS)["error"]


def test_device_rejects_all_zero_entropy(kotlin):
    for method in ("renn", "bounded", "masked"):
        manifest = export_bundle(method).manifest
        inputs = {"image": [9] * 784, "entropy": [0] * manifest.entropy_size}
        result = kotlin("stage", bundle=manifest.root, path=manifest.stages[0].path, inputs=inputs)
        assert "nothing was sent" in result["error"]


def test_concurrent_calls_for_same_image_share_one_encoding(kotlin, image_file):
    def respond_slowly(handler):
        time.sleep(2)
        make_correct_step("renn")(handler)

    with run_scripted_server(respond_slowly, respond_slowly) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url])
        assert len(kotlin("classify_concurrently", images=[image_file, image_file])["entropy"]) == 1
        assert len(get_bodies(server)) == 1


def test_retry_sends_same_bytes_to_pinned_version(kotlin, image_file):
    manifest = export_bundle("renn").manifest
    ones = np.ones(manifest.shapes["processed"])
    (valid_row,) = wire.pack_rows(ones, manifest.version)

    def make_step_with_receipt(row, round_index=0, fingerprint=manifest.fingerprints[0]):
        def step(handler):
            (request,) = parse_request_rows(handler.body)
            handler.reply(200, make_reply_body([row + make_receipt(request, row, round_index, fingerprint)]))

        return step

    permanent_failures = [
        ("returned 400: no", (400, b"no")),
        ("returned 401", (401, b"")),
        ("a redirect", (307, b"", {"Location": "/elsewhere"})),
        ("VersionException", (200, make_reply_body(wire.pack_rows(ones, 1)))),
        ("not JSON", (200, b"<html>")),
        ("not JSON", (200, b'{"predictions":' + b"[" * 60_000)),
        ("not JSON", (200, make_reply_body([valid_row, valid_row]))),
        ("wrong size", (200, make_reply_body([valid_row[:-4]]))),
        ("NaN", make_step_with_receipt(valid_row[:-4] + np.float32("nan").tobytes())),
        ("weights that differ", make_step_with_receipt(valid_row, fingerprint="0" * 16)),
        ("the request is malformed", (200, make_reply_body([valid_row[:3] + b"\1" + valid_row[4:16]]))),
        ("exceeds", (200, b" " * 200_000)),
    ]
    transient_failures = [
        (503, b""),
        (404, b""),
        make_step_with_receipt(valid_row, round_index=1),
        make_step_with_receipt(valid_row),
    ]
    script = [*(step for _, step in permanent_failures), *[(404, b"")] * 4, *transient_failures]
    with run_scripted_server(*script) as server:
        kotlin("open", bundle=manifest.root, servers=[f"{server.url}/prefix/"])
        for message, _ in permanent_failures:
            assert message in kotlin("classify", image=image_file)["error"]
        assert "VersionException" in kotlin("classify", image=image_file)["error"]
        assert "scores" in kotlin("classify", image=image_file)
        assert get_bodies(server) == get_bodies(server)[:1] * len(script)
    route = f"/prefix/v1/models/{manifest.name}/versions/{manifest.version}:predict"
    assert {request["path"] for request in server.requests} == {route}


def test_canceled_request_resumes_with_same_bytes(kotlin, image_file, tmp_path):
    done = threading.Event()

    def wait_without_responding(_):
        (tmp_path / "received").touch()
        done.wait(30)

    with run_scripted_server(wait_without_responding, make_correct_step("renn")) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url])
        assert kotlin("classify", image=image_file, cancel_when=tmp_path / "received") == {
            "error": "canceled"
        }
        assert "scores" in kotlin("classify", image=image_file)
        assert get_bodies(server) == get_bodies(server)[:1] * 2
        done.set()


@contextmanager
def run_tls_server(directory, *script):
    """Run a scripted server with the tls.crt and tls.key of `directory`."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    with run_scripted_server(*script) as server:

        def accept():
            connection, peer = server.socket.accept()
            return context.wrap_socket(connection, server_side=True), peer

        server.get_request = accept
        server.url = f"https://127.0.0.1:{server.server_port}"
        yield server


def test_tls_sends_nothing_on_hostname_mismatch(kotlin, image_file):
    with run_tls_server(get_certificate_directory(), make_correct_step("renn")) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[f"https://localhost:{server.server_port}"])
        assert "no trusted certificate" in kotlin("classify", image=image_file)["error"]
        assert not server.requests
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url])
        assert "scores" in kotlin("classify", image=image_file)


def test_client_verifies_each_server_against_its_own_ca(kotlin, image_file):
    manifest = export_bundle("masked").manifest
    script = [make_correct_step("masked")] * manifest.rounds
    directories = [
        get_certificate_directory("first"),
        get_certificate_directory("second"),
    ]  # the JVM trusts neither
    cas = [(directory / "tls.crt").read_text() for directory in directories]
    with run_tls_server(directories[0], *script) as first, run_tls_server(directories[1], *script) as second:
        urls = [first.url, second.url]
        for wrong_cas in (cas[::-1], [None, None]):
            kotlin("open", bundle=manifest.root, servers=urls, cas=wrong_cas)
            assert "no trusted certificate" in kotlin("classify", image=image_file)["error"]
        assert not first.requests + second.requests
        kotlin("open", bundle=manifest.root, servers=urls, cas=cas)
        assert "scores" in kotlin("classify", image=image_file)

    # A server's own CA replaces the system's trusted certificates.
    bundle = export_bundle("renn").path
    with run_tls_server(get_certificate_directory()) as server:
        kotlin("open", bundle=bundle, servers=[server.url], cas=cas[:1])
        assert "no trusted certificate" in kotlin("classify", image=image_file)["error"]
    assert "PEM" in kotlin("open", bundle=bundle, servers=[server.url], cas=["ca.pem"])["error"]
    assert "has no TLS" in kotlin("open", bundle=bundle, servers=UNUSED_SERVERS, cas=cas[:1])["error"]


def test_cache_keeps_all_in_flight_requests(kotlin, tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(12)]
    for file, image in zip(files, load_sample().test.arrays(12)[0], strict=True):
        Image.fromarray(image[..., 0]).convert("RGB").save(file)
    barrier = threading.Barrier(len(files))
    respond = make_correct_step("renn")

    def respond_after_barrier(handler):
        barrier.wait(20)
        respond(handler)

    with run_scripted_server(*[respond_after_barrier] * len(files), *[respond] * len(files)) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url])
        result = kotlin("classify_concurrently", images=[*files, *files])
    assert all("scores" in outcome for outcome in result["outcomes"])
    assert len(result["entropy"]) == len(get_bodies(server)) == len(files)


def test_client_rejects_retry_of_evicted_request(kotlin, image_file, tmp_path):
    Image.new("RGB", (28, 28), "gray").save(tmp_path / "other.png")
    with run_scripted_server(*[(500, b"")] * 3) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url], cache_bytes=1)
        errors = [kotlin("classify", image=file)["error"] for file in (image_file, tmp_path / "other.png")]
        assert all("returned 500" in error for error in errors)
        assert "second view" in kotlin("classify", image=image_file)["error"]
    assert len(server.requests) == 2


def test_close_during_call_raises_error(kotlin, image_file, tmp_path):
    def respond_after_close(handler):
        (tmp_path / "received").touch()
        while not (tmp_path / "received.closed").exists():
            time.sleep(0.01)
        make_correct_step("renn")(handler)

    with run_scripted_server(respond_after_close) as server:
        kotlin("open", bundle=export_bundle("renn").path, servers=[server.url])
        result = kotlin("classify_concurrently", images=[image_file], close_when=tmp_path / "received")
    assert "This client is closed" in result["outcomes"][0]["error"]
    assert "This client is closed" in kotlin("classify", image=image_file)["error"]


def test_two_servers_are_called_concurrently_without_failover(kotlin, image_file):
    manifest = export_bundle("masked").manifest
    respond = make_correct_step("masked")
    barrier = threading.Barrier(2)
    remaining_steps = [respond] * manifest.rounds

    def respond_after_barrier(handler):
        barrier.wait(10)
        respond(handler)

    with (
        run_scripted_server(respond_after_barrier, *remaining_steps) as first,
        run_scripted_server(respond_after_barrier, (502, b""), (502, b""), *remaining_steps) as second,
    ):
        tokens = ["Bearer one", "Bearer two"]
        kotlin(
            "open", bundle=manifest.root, servers=[first.url, second.url], retries=1, authorizations=tokens
        )
        assert f"{second.url} returned 502" in kotlin("classify", image=image_file)["error"]
        assert "scores" in kotlin("classify", image=image_file)
        assert len(get_bodies(first)) == len(set(get_bodies(second))) == manifest.rounds
        assert get_bodies(second)[1:4] == [get_bodies(second)[1]] * 3
        assert not set(get_bodies(first)) & set(get_bodies(second))
        assert len({request["peer"] for request in first.requests}) == 1  # one pooled connection
        for server, token in zip((first, second), tokens, strict=True):
            assert {request["headers"]["Authorization"] for request in server.requests} == {token}

        with reserve_closed_port() as port:
            kotlin("open", bundle=manifest.root, servers=[first.url, f"http://127.0.0.1:{port}"], retries=1)
            assert "No response" in kotlin("classify", image=image_file)["error"]
        assert len(get_bodies(first)) == manifest.rounds + 1


@pytest.mark.parametrize(
    ("output_kind", "multi_label"), [("logits", False), ("logits", True), ("values", False)]
)
def test_labels_follow_output_kind(output_kind, multi_label, kotlin, image_file, tmp_path):
    bundle = copy_bundle(export_bundle("renn"), tmp_path)
    names = load_sample().class_names
    edit_manifest(bundle, output_kind=output_kind, multi_label=multi_label)
    if familiarity := json.loads((bundle / "manifest.json").read_text())["familiarity"]:
        edit_manifest(bundle, familiarity={**familiarity, "limit": -1e30})  # an OOD image has no class labels
    with run_scripted_server(make_correct_step("renn")) as server:
        kotlin("open", bundle=bundle, servers=[server.url])
        answer = kotlin("classify", image=image_file)
    expected = to_probabilities(np.array(answer["scores"]), output_kind, multi_label)
    assert dict(answer["labels"]) == pytest.approx(dict(zip(names, expected, strict=True)), abs=1e-6)
    values = [value for _, value in answer["labels"]]
    assert values == (answer["scores"] if output_kind == "values" else sorted(values, reverse=True))
