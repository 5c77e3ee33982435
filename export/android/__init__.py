"""The Kotlin client, written into a bundle as a Gradle module that an Android app includes."""

import shutil
from pathlib import Path

from renn_tf.client.manifest import Manifest
from renn_tf.export import preconditions
from renn_tf.export.device_assets import copy_device_assets

DIRECTORY = "android"
ASSETS = "src/main/assets/renn"
ANDROID_MANIFEST = "src/main/AndroidManifest.xml"

_TEMPLATE_DIRECTORY = Path(__file__).with_name("module")
_MANIFEST_WITH_INTERNET = """\
<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android">
    <uses-permission android:name="android.permission.INTERNET" />
</manifest>
"""
_MANIFEST_WITHOUT_INTERNET = """\
<?xml version="1.0" encoding="utf-8"?>
<!-- The model has no server, so this module asks for no permission. -->
<manifest />
"""


def write_android_module(manifest: Manifest) -> None:
    """Write `android/` into the bundle: the client's source, its Gradle file, and the device files."""
    preconditions.check_app_compatibility(manifest.image_shape, manifest.counterparts)
    output_directory = manifest.root / DIRECTORY
    for source in _TEMPLATE_DIRECTORY.rglob("*.*"):
        target = output_directory / source.relative_to(_TEMPLATE_DIRECTORY)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    android_manifest = _MANIFEST_WITH_INTERNET if manifest.servers else _MANIFEST_WITHOUT_INTERNET
    (output_directory / ANDROID_MANIFEST).write_text(android_manifest, encoding="utf-8")
    copy_device_assets(manifest, output_directory / ASSETS)
