"""The web client of a `masked` bundle, on a separate origin, against two development servers."""

import base64
from contextlib import ExitStack

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client import wire
from renn_tf.client.device import Device
from renn_tf.export import web
from renn_tf.export.serving import running
from tests.export.web.browser_helpers import (
    MAX_ATTEMPTS,
    click_retry,
    compute_python_scores,
    copy_with_web_client,
    encode_image,
    get_displayed_scores,
    get_drawn_entropy,
    open_page,
    select_image,
    serve_directory,
    submit_image,
    wait_for_outcome,
)
from tests.methods.masked.networks import get_export_report, make_images
from tests.server_helpers import make_receipt, make_reply_body, parse_request_rows

pytestmark = pytest.mark.tools

# No test connects to these: each list is rejected before any connection.
INVALID_SERVER_LISTS = {
    "none": [],
    "one": ["https://a.invalid"],
    "three": ["https://a.invalid", "https://b.invalid", "https://c.invalid"],
    "one host": ["https://a.invalid/one", "https://A.invalid.:8443/two"],
    "one port": ["http://localhost:9", "http://127.0.0.1:9"],
    "no TLS": ["https://a.invalid", "http://b.invalid"],
    "gRPC": ["https://a.invalid", "grpcs://b.invalid"],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        servers = [stack.enter_context(running(get_export_report().path)).url for _ in range(2)]
        bundle = copy_with_web_client(get_export_report(), tmp_path_factory.mktemp("site"), servers)
        yield stack.enter_context(serve_directory(bundle / "web")), servers


def record_posts_by_server(page, servers):
    """Return a list for each server, which fills with the bodies that the page posts to it."""
    sent = {server: [] for server in servers}

    def record_request(request):
        if request.method == "POST":
            sent[request.url.partition("/v1/")[0]].append(request.post_data_json)

    page.on("request", record_request)
    return list(sent.values())


def test_page_sends_one_share_per_server_and_matches_python_client(page, site):
    url, servers = site
    bundle = get_export_report().path
    image = make_images(1)[0]
    device = Device(bundle)
    sent = record_posts_by_server(page, servers)
    manifest = device.manifest
    open_page(page, f"{url}/?server={url}&servers={url}#{url}")  # the page must ignore its URL
    assert all(server.removeprefix("http://") in page.inner_text("#protection") for server in servers)
    assert "If they shared what they get" in page.inner_text("#protection")

    assert submit_image(page, image) is None
    assert page.is_hidden("#variance-notice")
    assert get_displayed_scores(page) == pytest.approx(
        compute_python_scores(bundle, servers, image), abs=2e-3
    )

    # Every round has fresh entropy, and the first server gets only a mask derived from it.
    sizes = [shapes["entropy"][1] for shapes in manifest.round_shapes]
    entropies = np.split(get_drawn_entropy(page)[0], np.cumsum(sizes))
    assert manifest.rounds > 1
    assert not entropies.pop().size
    header = wire.HEADER.pack(wire.MAGIC, wire.SHARE_CODE, 0, 1, manifest.version)
    shares = []
    for index, (entropy, *pair) in enumerate(zip(entropies, *sent, strict=True)):
        assert [body["signature_name"] for body in pair] == [wire.get_signature_name(index)] * 2
        rows = [base64.b64decode(body["instances"][0]["b64"]) for body in pair]
        assert [row[:16] for row in rows] == [header] * 2
        triples = [np.frombuffer(row[16:], "u1").reshape(-1, 3).astype(int) for row in rows]
        shares.append((triples @ 256 ** np.arange(3) + 2**23) % 2**24 - 2**23)
        size = manifest.round_shapes[index]["features"][2]
        np.testing.assert_array_equal(shares[-1][0], (entropy[:size] - 0.5) * 2**24)
    np.testing.assert_allclose(shares[0], device.encode(image[None], entropies[0][None])[0][0], atol=1)


def test_page_calls_servers_concurrently_and_retries_same_server_with_same_bytes(page, site):
    url, servers = site
    image = make_images(1)[0]
    held_routes = []
    first, second = record_posts_by_server(page, servers)
    open_page(page, url)
    # The second server is called while the first has not responded. Then it fails in the next round.
    page.route(f"{servers[0]}/**", lambda route: held_routes.append(route), times=1)
    with page.expect_response(f"{servers[1]}/**"):
        select_image(page, encode_image(image))
    assert "step 1 of" in page.inner_text("#status")
    page.route(f"{servers[1]}/**", lambda route: route.abort(), times=MAX_ATTEMPTS)
    held_routes[0].continue_()
    names = [f"The server at {server.removeprefix('http://')}" for server in servers]
    assert f"{names[1]} could not be reached" in wait_for_outcome(page)
    assert (len(first), len(second)) == (2, 1 + MAX_ATTEMPTS)
    first_summary, second_summary = page.inner_text("#sent").splitlines()
    assert first_summary.startswith(f"{names[0]} received 2 requests (")
    assert "did not reply" not in first_summary
    assert second_summary.startswith(f"{names[1]} received 1 request (")
    assert "did not reply to 1 more, so this page cannot tell" in second_summary

    assert click_retry(page) is None
    assert get_displayed_scores(page) == pytest.approx(
        compute_python_scores(get_export_report().path, servers, image), abs=2e-3
    )
    assert second[1 : 2 + MAX_ATTEMPTS] == [second[1]] * (1 + MAX_ATTEMPTS)
    assert len(first) == len(second) - MAX_ATTEMPTS == get_export_report().manifest.rounds
    assert not any(body in second for body in first)


def test_wrong_sums_give_no_prediction_and_complete_all_rounds(page, site):
    url, servers = site
    manifest = get_export_report().manifest
    sent = record_posts_by_server(page, servers)

    def respond_with_zeros(route):
        (request,) = parse_request_rows(route.request.post_data)
        (row,) = wire.pack_shares(
            np.zeros((1, 1, manifest.round_shapes[0]["processed"][2])), manifest.version
        )
        reply = row + make_receipt(request, row, 0, manifest.fingerprints[0])
        route.fulfill(body=make_reply_body([reply]), headers={"Access-Control-Allow-Origin": "*"})

    open_page(page, url)
    page.route(f"{servers[1]}/**", respond_with_zeros, times=1)
    assert "there is no answer" in submit_image(page, make_images(1)[0])
    assert [len(bodies) for bodies in sent] == [manifest.rounds] * 2
    assert page.is_hidden("#retry")
    assert submit_image(page, make_images(1)[0]) is None


def test_page_sends_nothing_if_entropy_is_all_zero(page, site):
    sent = record_posts_by_server(page, site[1])
    open_page(page, site[0])
    page.evaluate("() => { crypto.getRandomValues = (words) => words; }")
    assert "did not send it" in submit_image(page, make_images(1)[0])
    assert page.inner_text("#sent") == "Nothing was sent."
    assert sent == [[], []]


def test_export_and_page_reject_unsafe_servers(page, site):
    for name, servers in INVALID_SERVER_LISTS.items():
        with pytest.raises(RennError):
            web.check_servers(servers, 2, None, None)
        page.route("**/servers.json", lambda route, _, listed=servers: route.fulfill(json=listed), times=1)
        open_page(page, site[0])
        assert "set up wrongly" in page.inner_text("#error"), name
        assert page.is_disabled("#photo")


def test_page_does_not_start_on_model_server_origin(page, site):
    url, servers = site
    page.route("**/servers.json", lambda route: route.fulfill(json=[servers[0], url]))
    open_page(page, url)
    assert "comes from the very server that should not see the photo" in page.inner_text("#error")
    assert page.is_hidden("#pickers")
