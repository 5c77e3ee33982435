"""Copy a bundle's device files into the web client or the Android module."""

import dataclasses
from pathlib import Path

from renn_tf.client.manifest import PACKER, Manifest


def copy_device_assets(manifest: Manifest, directory: Path) -> None:
    """Write `device/` into `directory`, with a manifest that lists only those files.

    Neither client sends packed requests, so the packer is omitted.
    """
    (directory / "device").mkdir(parents=True, exist_ok=True)
    hashes = {}
    for path, digest in manifest.files.items():
        if path.startswith("device/") and path != PACKER:
            (directory / path).write_bytes(manifest.read(path))
            hashes[path] = digest
    dataclasses.replace(manifest, root=directory, files=hashes).save()
