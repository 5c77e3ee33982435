"""Exports into a directory that already holds a bundle."""

import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from renn_tf import RennError, export, zoo
from renn_tf.client import Client
from renn_tf.client.manifest import ENCODER, FORMAT_VERSION, Manifest
from renn_tf.export import android
from renn_tf.export.deploy.origins import read_allowed_origin
from renn_tf.export.inherited_settings import resolve_detector, resolve_quantize
from renn_tf.export.output_directory import ExistingBundle, hash_files
from tests.export.bundles import (
    build_untrained_model,
    copy_bundle,
    export_untrained,
    make_stub_runtime,
    take_snapshot,
)
from tests.export.networks import export_on_device, get_on_device_model, make_tinted_data
from tests.models.factories import build_small_model, mark_trained

FIXTURES = Path(__file__).parents[1] / "fixtures"
ORIGIN = "https://app.example"
SERVER = "https://model.example:443"
_DIRECTORY = tempfile.TemporaryDirectory(prefix="renn-reexport-")


@functools.cache
def export_with_clients():
    return export.save_bundle(
        mark_trained(build_small_model("bounded", bits=8)),
        Path(_DIRECTORY.name, "bundle"),
        web=make_stub_runtime(),
        servers=SERVER,
        page_origin=ORIGIN,
        android=True,
    )


def replace_in_file(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def test_reexport_adds_version_updates_clients_and_keeps_settings(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    first = Manifest.load(bundle)
    server_inode = (bundle / "server").stat().st_ino
    client_directories = [bundle / "web", bundle / android.DIRECTORY / android.ASSETS]
    for directory in (bundle, *client_directories):
        (directory / "device/step_1.tflite").write_text("left by a still older export")
    (bundle / "deploy/tls.key").write_text("the user's own")
    replace_in_file(bundle / "deploy/nginx.conf", "rate=50r/s", "rate=5r/s")
    replace_in_file(bundle / "android/build.gradle.kts", "minSdk = ", "minSdk = 1 + ")

    second = export.save_bundle(mark_trained(build_small_model("bounded", bits=6)), bundle).manifest

    assert Manifest.load(bundle) == second
    assert second.name == first.name
    assert second.version > first.version
    first.check("server")
    second.check("server")
    assert (bundle / "server").stat().st_ino == server_inode
    assert (bundle / "deploy/tls.key").read_text() == "the user's own"
    for directory in (bundle, *client_directories):
        assert (
            Manifest.load(directory).read(ENCODER)
            == second.read(ENCODER)
            != export_with_clients().manifest.read(ENCODER)
        )
        assert sorted(file.name for file in (directory / "device").iterdir()) == [
            "decoder.tflite",
            "encoder.tflite",
        ]
    assert SERVER in (bundle / "web/servers.json").read_text()
    assert take_snapshot(bundle / "web/litert") == take_snapshot(export_with_clients().path / "web/litert")
    assert ORIGIN in (bundle / "deploy/nginx.conf.new").read_text()
    assert "rate=5r/s" in (bundle / "deploy/nginx.conf").read_text()
    assert sorted(file.name for file in bundle.rglob("*.new")) == ["build.gradle.kts.new", "nginx.conf.new"]
    assert not list(bundle.glob(".*"))


def test_deployment_with_bound_does_not_serve_web_client():
    assert (export_with_clients().path / "web/index.html").is_file()
    assert read_allowed_origin(export_with_clients().path) == ORIGIN
    for file in (export_with_clients().path / "deploy").iterdir():
        assert "/srv/web" not in file.read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: build_small_model("renn"), {}, "method bounded, and this model's is renn"),
        (lambda: build_small_model("on_device"), {}, "method bounded, and this model's is on_device"),
        (lambda: build_small_model("bounded", bits=65, code_size=32), {}, "keeps its proof"),
        (
            lambda: build_small_model("bounded"),
            {"page_origin": "https://model.example"},
            "on the host of the model server",
        ),
        (lambda: build_small_model("bounded"), {"servers": ORIGIN}, "on the host of the model server"),
        (
            lambda: zoo.build("lenet", (12, 12, 2), 4, "bounded", width=0.125),
            {},
            "web must not keep running",
        ),
    ],
)
def test_reexport_rejects_weaker_deployment(model, options, message, tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    before = take_snapshot(bundle)
    with pytest.raises(RennError, match=message):
        export.save_bundle(mark_trained(model()), bundle, trust_server=True, **options)
    assert take_snapshot(bundle) == before


def test_reexport_rejects_web_client_hosted_by_model_server(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    (bundle / "web/servers.json").write_text("[]")
    with pytest.raises(RennError, match=r"cannot be updated.*Pass `servers`"):
        export.save_bundle(build_untrained_model("bounded"), bundle)


def test_reexport_rejects_android_module_for_image_counterparts(tmp_path):
    bundle = copy_bundle(export_untrained(), tmp_path)
    android.write_android_module(Manifest.load(bundle))
    model = mark_trained(build_small_model("renn", counterparts="images"))
    with pytest.raises(RennError, match=r"android must not keep running.*send single-image requests"):
        export.save_bundle(model, bundle, trust_server=True)


@pytest.mark.parametrize(
    ("old_bundle", "old_model"),
    [
        ("1db9ac0/bundles/masked", "1db9ac0/models/masked_converted.keras"),
        pytest.param("format_1/bundle", "format_1/renn.keras", marks=pytest.mark.slow),
    ],
)
def test_reexport_adds_version_to_legacy_bundle(old_bundle, old_model, tmp_path):
    bundle = Path(shutil.copytree(FIXTURES / old_bundle, tmp_path / "bundle"))
    old = Manifest.load(bundle)
    model = zoo.load(FIXTURES / old_model)
    new = export.save_bundle(model, bundle, trust_server=True).manifest
    assert f'"format_version": {FORMAT_VERSION}' in (bundle / "manifest.json").read_text()
    assert (new.name, len(new.fingerprints)) == (old.name, model.rounds)
    old.check("server")
    on_disk = set(hash_files(bundle))
    assert on_disk == {"manifest.json", *new.files, *(path for path in old.files if "server/" in path)}
    images = np.random.default_rng(0).integers(0, 256, (2, *model.image_shape), np.uint8)
    assert Client(bundle).predict(images).shape == (2, model.num_classes)


@pytest.mark.parametrize("file", ["nginx.conf", "kubernetes.yaml"])
@pytest.mark.parametrize("directive", ["root /srv/web;", "alias ../web/;"])
def test_check_web_client_isolation_rejects_nginx_file_that_serves_web_client(file, directive, tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    replace_in_file(bundle / "deploy" / file, "location / {", f"location / {{ {directive}")
    with pytest.raises(RennError, match=f"{file} must not serve the web client"):
        ExistingBundle.read(bundle).check_web_client_isolation(export_with_clients().manifest)


def test_check_web_client_isolation_ignores_comments(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    replace_in_file(bundle / "deploy/nginx.conf", "location / {", "location / { # root /srv/web;")
    ExistingBundle.read(bundle).check_web_client_isolation(export_with_clients().manifest)


def test_check_web_client_isolation_accepts_model_without_bound(tmp_path):
    bundle = copy_bundle(export_untrained(), tmp_path)
    replace_in_file(bundle / "deploy/nginx.conf", "location / {", "location / { root /srv/web;")
    ExistingBundle.read(bundle).check_web_client_isolation(export_untrained().manifest)


@pytest.mark.slow
def test_save_bundle_rejects_edited_nginx_file_that_serves_web_client(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    replace_in_file(bundle / "deploy/nginx.conf", "location / {", "location / { root /srv/web;")
    expected = take_snapshot(bundle)
    with pytest.raises(RennError, match="must not serve the web client"):
        export.save_bundle(mark_trained(build_small_model("bounded", bits=8)), bundle)
    assert take_snapshot(bundle) == expected


def test_check_same_protection_rejects_higher_bound():
    existing = ExistingBundle.read(export_with_clients().path)
    with pytest.raises(RennError, match=r"bound of 8 bits.*must not raise it.*bits=12"):
        existing.check_same_protection(build_small_model("bounded", bits=12))


def test_check_same_protection_rejects_bound_over_unbounded_version():
    weak_guarantee = build_small_model("bounded", bits=65, code_size=32).guarantee()
    existing = ExistingBundle(
        export_with_clients().path, replace(export_with_clients().manifest, guarantee=weak_guarantee), []
    )
    with pytest.raises(RennError, match=r"still be served.*new directory"):
        existing.check_same_protection(build_small_model("bounded", bits=8))


@pytest.mark.slow
def test_report_names_looser_previous_version(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    old = Manifest.load(bundle)
    report = export.save_bundle(mark_trained(build_small_model("bounded", bits=4)), bundle)
    assert f"still send up to 8 bits per request, until you delete {old.saved_model}." in str(report)
    assert "still send" not in str(export_with_clients())


def test_save_bundle_inherits_quantize_and_keep(tmp_path):
    bundle = copy_bundle(export_on_device("int8", with_data=True), tmp_path)
    replace_in_file(bundle / "manifest.json", '"kept": 0.95', '"kept": 0.8')
    manifest = export.save_bundle(get_on_device_model(), bundle, data=make_tinted_data()).manifest
    assert (manifest.quantize, manifest.familiarity.kept) == ("int8", 0.8)


@pytest.mark.parametrize(
    ("quantize", "message"), [(None, "calibrated activations.*`data`"), ("int8", "no familiarity score")]
)
def test_save_bundle_rejects_losing_settings_that_need_data(quantize, message, tmp_path):
    bundle = copy_bundle(export_on_device("int8", with_data=True), tmp_path)
    expected = take_snapshot(bundle)
    with pytest.raises(RennError, match=message):
        export.save_bundle(get_on_device_model(), bundle, quantize=quantize)
    assert take_snapshot(bundle) == expected


@pytest.mark.parametrize(
    ("quantize", "expected"), [(None, "int8"), ("float16", "float16"), ("float32", None)]
)
def test_resolve_quantize_needs_no_data_for_uncalibrated_bundle(quantize, expected):
    assert resolve_quantize(export_on_device("int8").manifest, quantize, None) == expected


def test_resolve_detector_prefers_explicit_keep():
    existing = export_on_device("int8", with_data=True).manifest
    assert resolve_detector(existing, get_on_device_model(), make_tinted_data(), keep=0.7).kept == 0.7


def test_reexport_rejects_newer_format(tmp_path):
    bundle = copy_bundle(export_with_clients(), tmp_path)
    replace_in_file(bundle / "manifest.json", f'"format_version": {FORMAT_VERSION}', '"format_version": 99')
    with pytest.raises(RennError, match="Upgrade renn-tf"):
        export.save_bundle(build_untrained_model("bounded"), bundle)
