"""Validation of the web client's servers and origin. No test connects to these addresses."""

import pytest

from renn_tf import RennError, facts
from renn_tf.export import web

SECRET_SHARING = facts.make_secret_sharing_guarantee()
USEFUL_BOUND = facts.make_noisy_channel_guarantee(bits=10, code_size=4, power=31)
VACUOUS_BOUND = facts.make_noisy_channel_guarantee(bits=4000, code_size=1600, power=31)
TWO_SERVERS = ["https://a.invalid/prefix", "https://b.invalid:8443"]
APP_ORIGIN = "https://app.invalid"


@pytest.mark.parametrize(
    ("servers", "server_count", "guarantee", "page_origin", "message"),
    [
        ([], 1, USEFUL_BOUND, None, "cannot call its own origin"),
        ([], 2, SECRET_SHARING, APP_ORIGIN, "cannot call its own origin"),
        (TWO_SERVERS[:1], 1, USEFUL_BOUND, None, "Pass `page_origin`"),
        (TWO_SERVERS[:1], 1, USEFUL_BOUND, "https://a.invalid", "on the host of the model server"),
        (TWO_SERVERS, 2, SECRET_SHARING, "https://B.invalid.:444", "on the host of the model server"),
        (["http://127.0.0.1:9"], 1, USEFUL_BOUND, "http://localhost:9", "on the host of the model server"),
        (TWO_SERVERS, 2, SECRET_SHARING, "http://app.invalid", "could modify the page"),
        (["http://a.invalid"], 1, None, None, "https"),
        (["https://[2001:db8::1]"], 1, None, None, "Security Policy"),
        (TWO_SERVERS[:1], 0, facts.make_on_device_guarantee(), None, "has no server"),
    ],
)
def test_check_servers_rejects_unsafe_configuration(servers, server_count, guarantee, page_origin, message):
    with pytest.raises(RennError, match=message):
        web.check_servers(servers, server_count, guarantee, page_origin)


@pytest.mark.parametrize(
    ("servers", "server_count", "guarantee", "page_origin"),
    [
        ([], 0, facts.make_on_device_guarantee(), None),
        ([], 1, None, None),
        ([], 1, VACUOUS_BOUND, None),
        (TWO_SERVERS[:1], 1, None, "https://a.invalid"),
        (TWO_SERVERS, 2, SECRET_SHARING, APP_ORIGIN),
        (["http://127.0.0.1:9"], 1, USEFUL_BOUND, None),
    ],
)
def test_check_servers_accepts_safe_configuration(servers, server_count, guarantee, page_origin):
    assert len(web.check_servers(servers, server_count, guarantee, page_origin)) == len(servers)


def test_read_configured_servers_parses_servers_file(tmp_path):
    assert web.read_configured_servers(tmp_path) == []
    (tmp_path / "web").mkdir()
    (tmp_path / "web/servers.json").write_text('["https://a.invalid:443"]')
    assert web.read_configured_servers(tmp_path) == ["https://a.invalid:443"]
    (tmp_path / "web/servers.json").write_text("{")
    with pytest.raises(RennError, match="not a list of URLs"):
        web.read_configured_servers(tmp_path)
