"""The exported files, two running servers, and the traffic between them and the client."""

import json
import shutil
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.options import CpuOptions, Options
from PIL import Image
from scipy import stats
from typer.testing import CliRunner

from renn_tf import RennError, data, export
from renn_tf.cli.main import app
from renn_tf.client import Client, wire
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import get_step_path
from renn_tf.client.transport.endpoint import parse_servers
from renn_tf.export import serving, validation
from renn_tf.export.reference import run_files
from tests.methods.masked.networks import (
    IMAGE_SHAPE,
    get_export_report,
    get_masked_model,
    get_source_model,
    make_images,
)
from tests.server_helpers import (
    edit_manifest,
    make_receipt,
    make_reply_body,
    parse_request_rows,
    reserve_closed_port,
    run_scripted_server,
)


@pytest.fixture(scope="module")
def processor():
    return LocalProcessor(get_export_report().path)


@pytest.fixture(scope="module")
def servers():
    with (
        serving.running(get_export_report().path, grpc_port=0) as first_server,
        serving.running(get_export_report().path, grpc_port=0) as second_server,
    ):
        yield first_server, second_server


@pytest.fixture
def start_recording_servers(processor):
    """A function that starts two servers, which record requests and run a script before they reply."""

    def send_reply(handler):
        round_index = int(json.loads(handler.body)["signature_name"].partition("_")[2] or 0)
        handler.reply(200, make_reply_body(processor.exchange(parse_request_rows(handler.body), round_index)))

    with ExitStack() as stack:

        def start_servers(*scripts, before=lambda: None, **options):
            handlers = [lambda handler: (before(), send_reply(handler))] * 500
            server_pair = [
                stack.enter_context(run_scripted_server(*script, *handlers)) for script in scripts or ((), ())
            ]
            return *server_pair, stack.enter_context(
                Client(get_export_report().path, [server.url for server in server_pair], **options)
            )

        yield start_servers


def parse_shares(server):
    rows = [row for request in server.requests for row in parse_request_rows(request["body"])]
    return [
        wire.unpack_shares([row], get_export_report().manifest.version, (1, (len(row) - 16) // 3)).ravel()
        for row in rows
    ]


def test_manifest_and_report_state_protocol_and_protection():
    report = get_export_report()
    manifest = json.loads((report.path / "manifest.json").read_text())
    assert [manifest[name] for name in ("format_version", "rounds", "servers", "d")] == [3, 3, 2, 2]
    assert manifest["protection"] == get_masked_model().protection() and manifest["protection"] in str(report)


def test_device_files_omit_offloaded_kernels():
    report = get_export_report()
    device_bytes = b"".join(file.read_bytes() for file in report.path.glob("device/*"))
    for name, is_on_device in {
        "squeeze": True,
        "custom": True,
        "main": False,
        "second": False,
        "logits": False,
    }.items():
        assert (
            get_source_model().get_layer(name).kernel.numpy().flat[5].tobytes() in device_bytes
        ) == is_on_device
    network_bytes = report.weight_bytes - get_masked_model().schedule.check_bytes
    assert network_bytes < 4 * 1.5 * report.manifest.costs["device_parameters"]


@pytest.mark.parametrize("transport", [None, "url", "grpc_url"])
def test_client_scores_match_source(servers, transport):
    with Client(
        get_export_report().path, transport and [getattr(server, transport) for server in servers]
    ) as client:
        np.testing.assert_allclose(
            client.predict(make_images(40)), get_source_model()(make_images(40)), atol=0.01
        )


def test_commands_accept_two_servers(servers, tmp_path):
    labels = get_source_model()(make_images(20)).numpy().argmax(axis=1)
    Image.fromarray(make_images(1)[0].astype("uint8")).save(tmp_path / "a.png")
    np.savez(tmp_path / "set.npz", x=make_images(20).astype("uint8"), y=labels, class_names=list("0123"))
    server_arguments = [argument for server in servers for argument in ("--server", server.url)]

    def run_command(command, *arguments):
        return CliRunner().invoke(
            app, [command, str(get_export_report().path), *map(str, arguments)], catch_exceptions=False
        )

    assert f"a.png: {labels[0]} (" in run_command("predict", tmp_path / "a.png", *server_arguments).stdout
    assert (
        "Accuracy 100.00%"
        in run_command("evaluate", "--data", tmp_path / "set.npz", "--split", "all", *server_arguments).stdout
    )
    with pytest.raises(RennError, match="takes 2 servers"):
        run_command("predict", tmp_path / "a.png", *server_arguments[:2])


def test_shares_are_uniform_for_any_image(start_recording_servers, monkeypatch):
    monkeypatch.setattr("renn_tf.entropy.os.urandom", np.random.default_rng(0).bytes)
    real_image = np.repeat(data.load("sample").test.images(slice(1))[:, 8:20, 8:20], 3, axis=3)
    envelopes, masks = set(), []
    for image in (np.zeros((1, *IMAGE_SHAPE)), np.full((1, *IMAGE_SHAPE), 255), real_image):
        *server_pair, client = start_recording_servers()
        client.predict(np.repeat(image, 32, axis=0))
        for server in server_pair:
            elements = np.concatenate(parse_shares(server)).astype(int)
            for digits in (
                elements & 255,
                elements >> 8 & 255,
                elements >> 16 & 255,
                np.diff(elements) >> 16 & 255,
            ):
                assert stats.chisquare(np.bincount(digits, minlength=256)).pvalue > 1e-5
            assert len({request["peer"] for request in server.requests}) == 1  # one persistent connection
            headers = [
                (request["path"], *[header for header in request["headers"].items() if header[0] != "Host"])
                for request in server.requests
            ]
            rows = [
                (row[:16], len(row))
                for request in server.requests
                for row in parse_request_rows(request["body"])
            ]
            envelopes.add((*headers, *rows))
        masks += parse_shares(server_pair[0])
        combined = (
            np.concatenate(parse_shares(server_pair[1])) - np.concatenate(parse_shares(server_pair[0]))
        ) % 2**24
        assert stats.chisquare(np.bincount(combined.astype(int) >> 16, minlength=256)).pvalue < 1e-9
    assert len(envelopes) == 1
    triples = np.concatenate([np.lib.stride_tricks.sliding_window_view(mask, 3) for mask in masks])
    assert len(np.unique(triples, axis=0)) == len(triples)  # no subsequence of a mask repeats


@pytest.mark.parametrize("pixel", [np.nan, np.inf, 1e38, -1e300, 1e25, 1e9, 7.0])
def test_extreme_pixels_do_not_change_message_sizes_or_count(start_recording_servers, pixel, monkeypatch):
    # The client rejects such pixels before it sends anything. Here they simulate an overflow in the network.
    monkeypatch.setattr("renn_tf.client.client.read_pixels", lambda pixels, _: pixels)
    *server_pair, client = start_recording_servers()
    client.predict(make_images(2))
    images = make_images(2).astype("float64")
    images[1] = pixel
    if pixel in (1e9, 7):
        np.testing.assert_allclose(
            client.predict(images)[0], get_source_model()(make_images(1))[0], atol=0.01
        )
    else:
        with pytest.raises(RennError, match="or the pixels, are out of range"):
            client.predict(images)
    for server in server_pair:
        sizes = [len(request["body"]) for request in server.requests]
        assert sizes[:3] == sizes[3:]
        assert min(np.std(share) for share in parse_shares(server)) > 2**21


def test_malicious_server_cannot_change_requests_to_other_server(start_recording_servers):
    def send_forged_reply(handler):
        round_index = len(handler.server.requests) - 1
        size = get_export_report().manifest.round_shapes[round_index]["processed"][2]
        (row,) = wire.pack_shares(np.zeros((1, 1, size)), get_export_report().manifest.version)
        receipt = make_receipt(
            parse_request_rows(handler.body)[0],
            row,
            round_index,
            get_export_report().manifest.fingerprints[round_index],
        )
        handler.reply(200, make_reply_body([row + receipt]))

    sizes = []
    for script in ([], [send_forged_reply] * 3):
        honest_server, _, client = start_recording_servers([], script)
        with suppress(RennError):
            client.predict(make_images(1))
        sizes.append([len(request["body"]) for request in honest_server.requests])
        assert min(np.std(share) for share in parse_shares(honest_server)) > 2**21
    assert sizes[0] == sizes[1] and len(sizes[0]) == 3


def test_authorization_is_sent_only_to_intended_server(start_recording_servers):
    with pytest.raises(RennError, match="one operator must not receive another's"):
        start_recording_servers(authorization="Bearer a")
    *server_pair, client = start_recording_servers(authorization=["Bearer a", ""])
    client.predict(make_images(1))
    assert [server.requests[0]["headers"]["Authorization"] for server in server_pair] == ["Bearer a", None]


def test_client_calls_both_servers_concurrently(start_recording_servers):
    *_, client = start_recording_servers(before=threading.Barrier(2, timeout=20).wait, retries=0)
    assert client.predict(make_images(1)).shape == (1, 4)


def test_retry_uses_same_server_without_failover(start_recording_servers):
    first_server, second_server, client = start_recording_servers(
        [], [(503, b"")] * 3, retries=1, authorization=["Bearer a", "Bearer b"]
    )
    with pytest.raises(RennError, match="Tried 2 times"):
        client.predict(make_images(1))
    assert (
        len(first_server.requests) == 1
        and second_server.requests[0]["body"]
        == second_server.requests[1]["body"]
        != first_server.requests[0]["body"]
    )
    assert [server.requests[0]["headers"]["Authorization"] for server in (first_server, second_server)] == [
        "Bearer a",
        "Bearer b",
    ]
    with reserve_closed_port() as port, pytest.raises(RennError, match="Cannot reach"):
        Client(get_export_report().path, [f"http://127.0.0.1:{port}", first_server.url], retries=0).predict(
            make_images(1)
        )
    assert len(first_server.requests) == 2


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        ("https://a.example", "takes 2 servers"),
        (["https://a.example", "https://b.example", "https://c.example"], "takes 2 servers"),
        (["https://a.example/one", "grpcs://A.example.:8500"], "one host"),
        (["https://192.0.2.1", "https://[::ffff:192.0.2.1]:8443"], "one host"),
        (["http://localhost:8501", "http://127.0.0.1:8501"], "one host"),
        (["https://a.example", "http://b.example"], "no TLS"),
        (["grpc://a.example", "https://b.example"], "no TLS"),
    ],
    ids=str,
)
def test_client_rejects_servers_that_could_see_both_shares(addresses, message):
    with pytest.raises(RennError, match=message):
        Client(get_export_report().path, addresses)
    assert len(parse_servers(["https://a.example", "grpcs://b.example"], 2)) == 2


def test_shares_cannot_be_quantized_or_packed():
    with pytest.raises(RennError, match=r"must be float32\. Received: payload=int8"):
        Client(get_export_report().path, payload="int8")
    with pytest.raises(RennError, match="cannot pack"):
        Client(get_export_report().path).predict(make_images(2), pack=True)
    with pytest.raises(RennError, match="an invalid share"):
        wire.pack_shares(np.array([[[0.5]]]), 1)


def test_client_rejects_reply_from_other_version(start_recording_servers, tmp_path):
    first_server, second_server, _ = start_recording_servers()
    bundle = shutil.copytree(get_export_report().path, tmp_path / "bundle")
    manifest = get_export_report().manifest
    edit_manifest(bundle, version=manifest.version + 1)
    with pytest.raises(RennError, match=f"server returned version {manifest.version}"):
        Client(bundle, [first_server.url, second_server.url]).predict(make_images(1))


def test_invalid_row_does_not_affect_other_rows(processor):
    (valid_row,) = wire.pack_shares(np.full((1, 1, 1152), -(2.0**23)), get_export_report().manifest.version)
    replies = processor.exchange(
        [b"", valid_row, valid_row[:-1], valid_row[:2] + b"\0" + valid_row[3:], valid_row]
    )
    assert [reply[3] for reply in replies] == [1, 0, 1, 1, 0] and replies[1] == processor.exchange(
        [valid_row]
    )[0]


def test_device_rejects_unfilled_or_reused_entropy(processor):
    device = Device(get_export_report().path)
    first = run_files(device, processor, make_images(1)).rounds[0]
    for entropy in (np.zeros((1, 576)), first.entropy[:, :576]):
        with pytest.raises(RennError, match="nothing may be sent"):
            device.step(1, first.processed, first.key, entropy)


def test_half_precision_runtime_returns_nan_shares(processor):
    rounds = run_files(Device(get_export_report().path), processor, make_images(1)).rounds
    inputs = {"image": make_images(1)}
    for round_index, exchange in enumerate(rounds):
        shares_by_precision = []
        for flags in (3, 7):
            options = Options(HardwareAccelerator.CPU, cpu_options=CpuOptions(xnnpack_flags=flags))
            file = CompiledModel.from_file(
                str(get_export_report().path / get_step_path(round_index)), options=options
            )
            (name,) = file.get_signature_list()
            input_buffers = {key: file.create_input_buffer_by_name(name, key) for key in (*inputs, "entropy")}
            for key, value in (inputs | {"entropy": exchange.entropy}).items():
                input_buffers[key].write(value.ravel())
            output_buffers = {
                key: file.create_output_buffer_by_name(name, key) for key in ("features", "key")
            }
            file.run_by_name(name, input_buffers, output_buffers)
            shares_by_precision.append(output_buffers["features"].read(exchange.features.size, np.float32))
        assert np.isfinite(shares_by_precision[0]).all() and np.isnan(shares_by_precision[1]).all()
        inputs = {"features": exchange.processed, "key": exchange.key}


def test_export_detects_off_by_one_sum(processor):
    def process_with_error(features, round_index):
        return processor(features, round_index) + (round_index == 1)

    with pytest.raises(RennError, match="sums in round 1 must be exact integers"):
        validation.compare_with_keras(
            get_masked_model(),
            get_masked_model().protocol(),
            Device(get_export_report().path),
            process_with_error,
            make_images(5),
        )


@pytest.mark.slow
def test_quantization_applies_to_device_layers(tmp_path):
    labels = get_source_model()(make_images(24)).numpy().argmax(axis=1)
    images = make_images(24).astype("uint8")
    dataset = data.from_arrays(images, labels, images, labels, class_names=list("0123"))
    report = export.save_bundle(get_masked_model(), tmp_path, quantize="int8", data=dataset)
    assert report.weight_bytes < get_export_report().weight_bytes and report.accuracy.bundle > 0.9
