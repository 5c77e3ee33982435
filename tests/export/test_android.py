"""The Android module as files. `.ci/phone` compiles and runs it."""

import pytest

from renn_tf import RennError, export
from renn_tf.client.device import Device
from renn_tf.client.manifest import Manifest
from renn_tf.export import android, preconditions
from tests.export.bundles import build_untrained_model, copy_bundle, export_untrained
from tests.methods.masked import networks
from tests.models.factories import mark_trained


@pytest.mark.parametrize("report", [export_untrained, networks.get_export_report], ids=["renn", "masked"])
def test_android_module_has_client_source_and_standalone_assets(report, tmp_path):
    bundle = copy_bundle(report(), tmp_path)
    android.write_android_module(Manifest.load(bundle))
    module = bundle / "android"
    for path in ("build.gradle.kts", "src/main/AndroidManifest.xml", "src/main/kotlin/renn/Client.kt"):
        assert (module / path).is_file()
    assets = module / android.ASSETS
    manifest = Device(assets).manifest
    shipped = {file.relative_to(assets).as_posix() for file in assets.rglob("*.*")}
    assert shipped == {"manifest.json", *manifest.files}
    assert len(manifest.files) == manifest.rounds + 1
    assert manifest.known_answer


def test_mobile_clients_reject_unsupported_channel_count():
    with pytest.raises(RennError, match="1 or 3 channels"):
        preconditions.check_app_compatibility((8, 8, 4), counterparts=None)


def test_save_bundle_validates_client_options_before_conversion(tmp_path):
    for model, options, message in [
        (build_untrained_model(), {"servers": ["https://a.invalid"]}, "requires `web=True`"),
        (build_untrained_model(), {"web": True, "servers": "http://a.invalid"}, "no TLS"),
        (build_untrained_model(), {"web": True, "servers": "grpcs://a.invalid"}, "https servers"),
        (networks.get_masked_model(), {"web": True}, "`servers` with one URL for each"),
        (build_untrained_model(), {"page_origin": "*"}, "no wildcard"),
        (build_untrained_model(counterparts="images"), {"android": True}, "single-image requests"),
        (build_untrained_model(counterparts="images"), {"web": True}, "single-image requests"),
    ]:
        with pytest.raises(RennError, match=message):
            export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True, **options)
    assert not any(tmp_path.iterdir())
