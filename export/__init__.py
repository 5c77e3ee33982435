"""Export a trained model as a bundle: LiteRT files for the device and a SavedModel for the server.

The public names are imported lazily, so that importing `renn_tf.export.serving` stays fast.
"""

from typing import TYPE_CHECKING

from renn_tf._utils import lazy_import

if TYPE_CHECKING:
    from renn_tf.export.bundle import save_bundle
    from renn_tf.export.compression import compress
    from renn_tf.export.report import ExportReport

__all__ = ["ExportReport", "compress", "save_bundle"]
__getattr__ = lazy_import.make_lazy_getattr(
    __name__, ExportReport="export.report", compress="export.compression", save_bundle="export.bundle"
)
