"""Privacy audits: `run` attacks a model as an honest-but-curious server, and `compare` tabulates reports."""

from typing import TYPE_CHECKING

from renn_tf._utils import lazy_import

if TYPE_CHECKING:
    from renn_tf.audit.report.comparison import compare
    from renn_tf.audit.report.result import Report
    from renn_tf.audit.runner import run

__all__ = ["Report", "compare", "run"]

# Only `run` needs Keras, so lazy imports keep report comparison and option validation fast.
__getattr__ = lazy_import.make_lazy_getattr(
    __name__, Report="audit.report.result", compare="audit.report.comparison", run="audit.runner"
)
