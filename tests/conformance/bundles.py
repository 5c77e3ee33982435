"""The bundles that the conformance table names. Each takes 12 x 12 color images."""

import functools
import tempfile

import numpy as np

from renn_tf import convert, data, export
from tests.export import bundles
from tests.methods.masked import networks

_temporary_directory = tempfile.TemporaryDirectory(prefix="renn-conformance-")


def export_with_familiarity(model):
    pixels = bundles.make_images(160).astype(np.uint8)
    dataset = data.from_arrays(pixels[8:], np.arange(152) % 4, pixels[:8], np.arange(8) % 4)
    return export.save_bundle(
        model, tempfile.mkdtemp(dir=_temporary_directory.name), data=dataset, trust_server=True
    ).path


BUNDLES = {
    "one_server": lambda: bundles.export_untrained("plain").path,
    "two_servers": lambda: networks.get_export_report().path,  # three rounds
    "noisy": lambda: bundles.export_untrained("bounded").path,  # no two encodings of an image are equal
    "scored": functools.cache(lambda: export_with_familiarity(bundles.build_untrained_model("plain"))),
    "no_server": functools.cache(
        lambda: export_with_familiarity(convert(networks.get_source_model(), method="on_device"))
    ),
}
