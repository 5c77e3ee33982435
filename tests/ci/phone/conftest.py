import pytest

from renn_tf.export import android
from tests.ci.phone import jvm
from tests.ci.phone.runtime_checks import export_bundle
from tests.server_helpers import get_certificate_directory


@pytest.fixture(scope="session")
def kotlin(tmp_path_factory):
    """A function that sends one command to the client of an exported module."""
    jar = jvm.compile_driver(export_bundle("renn").path / android.DIRECTORY)
    trusted = jvm.create_trust_store(
        get_certificate_directory() / "tls.crt", tmp_path_factory.mktemp("trust")
    )
    with jvm.start_driver(jar, trusted) as send_command:
        yield send_command
