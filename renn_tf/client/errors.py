"""`ServerError` and its reasons, which the Python, Kotlin and JavaScript clients share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from renn_tf.errors import RennError, escape_control_characters

if TYPE_CHECKING:
    from renn_tf.client.prediction import Answer

_MAX_QUOTE_LENGTH = 300
_MAX_LISTED_INDICES = 10

Reason = Literal[
    "unreachable",
    "timeout",
    "refused",
    "other_version",
    "bad_reply",
    "mismatch",
    "other_weights",
    "no_answer",
]


class ServerError(RennError):
    """A call produced no valid prediction.

    Attributes:
        reason: The cause of the failure. `docs/serving.md` lists them.
        retry_after: None if the failure is permanent. Otherwise, the minimum seconds before a retry.
        indices: The rows of the batch that failed with a non-finite value. Empty if the entire call failed.
        answers: If `Client` reports `indices`, the answer for each image, with None at those indices.
    """

    def __init__(
        self,
        message: str,
        reason: Reason = "refused",
        retry_after: float | None = None,
        indices: Sequence[int] = (),
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after
        self.indices = list(indices)
        self.answers: list[Answer | None] = []


def format_indices(indices: Sequence[int]) -> str:
    """Return `indices` for an error message, truncated if there are many."""
    listed = str(list(indices[:_MAX_LISTED_INDICES]))
    omitted_count = len(indices) - _MAX_LISTED_INDICES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def sanitize_text(text: str) -> str:
    """Return untrusted text as one short, printable sentence."""
    line = escape_control_characters(" ".join(text[: 8 * _MAX_QUOTE_LENGTH].split())) or "(no text)"
    if len(line) > _MAX_QUOTE_LENGTH:
        return f"{line[:_MAX_QUOTE_LENGTH]}..."
    return line if line.endswith(".") else f"{line}."
