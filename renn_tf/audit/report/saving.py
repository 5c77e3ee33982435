"""Check the disk space before an audit, and keep its result if saving fails."""

import shutil
import tempfile
from pathlib import Path

from renn_tf._utils.formatting import format_bytes
from renn_tf.audit.report.example_images import EXAMPLE_COUNT
from renn_tf.audit.report.html import MAX_THUMBNAIL_SIZE
from renn_tf.audit.report.result import Report
from renn_tf.errors import DiskFullError

_MAX_IMAGE_ROWS = 50
_MAX_TEXT_BYTES = 2 * 2**20
_BASE64_BYTES_PER_PIXEL = 4


class UnsavedReportError(DiskFullError):
    """The audit finished, but could not be saved in its output directory. `report` holds the result."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def check_disk_space(output_directory: Path, image_shape: tuple[int, ...]) -> None:
    """Create `output_directory`, and raise unless it is writable and has space for the largest report."""
    pixel_count = min(image_shape[0], MAX_THUMBNAIL_SIZE) * min(image_shape[1], MAX_THUMBNAIL_SIZE)
    required_bytes = _MAX_TEXT_BYTES + _MAX_IMAGE_ROWS * EXAMPLE_COUNT * pixel_count * _BASE64_BYTES_PER_PIXEL
    output_directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output_directory).close()  # raises if the directory is read-only
    free_bytes = shutil.disk_usage(output_directory).free
    if free_bytes < required_bytes:
        raise DiskFullError(
            f"There is not enough disk space for the report in {output_directory}: it needs up to "
            f"{format_bytes(required_bytes)}, and {format_bytes(free_bytes)} is free. Free some space, or "
            "choose another directory."
        )


def save_with_fallback(report: Report, output_directory: Path) -> None:
    """Save `report`. On failure, save it in a temporary directory and raise `UnsavedReportError`."""
    try:
        report.save(output_directory)
    except OSError as error:
        reason = error.strerror or str(error).splitlines()[0]
        message = f"The audit finished, but could not be saved in {output_directory}. {reason.rstrip('.')}."
        raise UnsavedReportError(f"{message} {_save_to_temporary_directory(report)}", report) from error


def _save_to_temporary_directory(report: Report) -> str:
    """Save `report` in a new temporary directory, and return a sentence that describes the outcome."""
    try:
        directory = tempfile.mkdtemp(prefix="renn-audit-")
        report.save(directory)
    except OSError:
        return "The temporary directory is full too. In Python, this error's `report` can still be saved."
    return f"It is kept in {directory}."
