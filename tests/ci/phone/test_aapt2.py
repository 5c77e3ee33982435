"""The exported module's namespace, manifest and assets, through Android's own packaging tool."""

import re
import subprocess
import zipfile
from xml.etree import ElementTree

import pytest

from renn_tf.export import android
from tests.ci.phone.runtime_checks import export_bundle

FRAMEWORK = "/usr/share/android-framework-res/framework-res.apk"


def read_namespace(module):
    return re.search(r'^ *namespace = "(.*?)"', (module / "build.gradle.kts").read_text(), re.MULTILINE)[1]


def link_module(module, namespace, directory):
    """Link the module as Gradle does, which writes the namespace into the manifest as its package."""
    manifest = ElementTree.parse(module / android.ANDROID_MANIFEST)
    manifest.getroot().set("package", namespace)
    manifest.write(directory / "AndroidManifest.xml")
    command = ["aapt2", "link", "-I", FRAMEWORK, "--manifest", directory / "AndroidManifest.xml"]
    command += ["-A", module / "src/main/assets", "-o", directory / "module.apk"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variant", "permissions"), [("masked", ["android.permission.INTERNET"]), ("on_device", [])]
)
def test_module_links_with_assets_and_minimal_permissions(variant, permissions, tmp_path):
    module = export_bundle(variant).path / android.DIRECTORY
    result = link_module(module, read_namespace(module), tmp_path)
    assert result.returncode == 0, result.stderr

    apk = tmp_path / "module.apk"
    listing = subprocess.check_output(["aapt2", "dump", "permissions", apk], text=True)
    assert re.findall(r"uses-permission: name='(.*?)'", listing) == permissions
    with zipfile.ZipFile(apk) as archive:
        for path in (module / android.ASSETS).rglob("*.*"):
            name = path.relative_to(module / "src/main").as_posix()
            assert archive.read(name) == path.read_bytes()


def test_aapt2_rejects_namespace_without_dot(tmp_path):
    result = link_module(export_bundle("masked").path / android.DIRECTORY, "renn", tmp_path)
    assert result.returncode != 0
    assert "not a valid Android package name" in result.stderr
