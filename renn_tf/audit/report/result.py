"""`Report`, the return value of `audit.run`."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from renn_tf._utils.files import replace_atomically
from renn_tf.audit.evaluation.verdict import format_level
from renn_tf.audit.records import TOPICS, Audit, Summary
from renn_tf.audit.report import html, plots
from renn_tf.audit.report.example_images import Examples, get_attack_rows, get_main_rows
from renn_tf.errors import RennError, escape_control_characters, translate_disk_full_errors

_GRID_FILE = "reconstructions.png"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """An audit's result. Printing it gives the verdict.

    Attributes:
        result: The content of `audit.json`, as typed records.
        examples: A few test images and their reconstructions. A model that sends nothing has none.

    Example:
        >>> report = audit.run(zoo.build("lenet", (28, 28, 1), 10, method="on_device", width=0.125))
        >>> report.result.verdict.decision
        'Nothing is sent: the whole model runs on the device.'
    """

    result: Audit
    examples: Examples | None

    @cached_property
    def document(self) -> dict[str, Any]:
        """The content of `audit.json`, as plain dictionaries and lists."""
        return msgspec.to_builtins(self.result)

    @property
    def summary(self) -> Summary:
        """The strongest keyless attack's value for each metric, or None where a metric does not apply."""
        return self.result.summary

    @property
    def verdict(self) -> dict[str, Any]:
        """The decision, the level of the "picture", the "person" and the "label", and the next step."""
        return self.document["verdict"]

    def __repr__(self) -> str:
        verdict = self.result.verdict
        lines = [verdict.decision, f"What is proven: {verdict.proof}"]
        for name, topic in verdict.topics.items():
            lines.append(
                f"  {TOPICS[name]}: {format_level(self.result.model, topic.level)}. {topic.sentence}"
            )
        lines.append(f"Is the server needed? {verdict.server}")
        lines.append(f"Next step: {verdict.next_step}")
        if verdict.command:
            lines.append(f"  {verdict.command}")
        if self.result.findings:
            lines += ["", *self.result.findings]
        lines += [f"Caution: {caution}" for caution in self.result.cautions]
        return "\n".join(map(escape_control_characters, lines))

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write `report.html`, `audit.json` and `reconstructions.png` to the directory `out`.

        If any write fails, no existing file is replaced.
        """
        text = json.dumps(msgspec.to_builtins(self.result), indent=2, ensure_ascii=False, allow_nan=False)
        contents = {
            "audit.json": f"{text}\n".encode(),
            "report.html": html.render_report(self.result, self.examples).encode(),
        }
        if self.examples is not None:
            contents[_GRID_FILE] = self._render_grid()
        with translate_disk_full_errors(), ExitStack() as stack:
            for name, file_bytes in contents.items():
                stack.enter_context(replace_atomically(Path(out, name))).write_bytes(file_bytes)
        if self.examples is None:  # a previous audit's images would be mistaken for this model's
            Path(out, _GRID_FILE).unlink(missing_ok=True)

    def save_grid(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG of the original images, the server's reconstructions and the baselines to `path`."""
        file_bytes = self._render_grid()
        with translate_disk_full_errors(), replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(file_bytes)

    def _render_grid(self) -> bytes:
        if self.examples is None:
            raise RennError("This model sends nothing, so there are no reconstructions to draw.")
        *rows, baseline_row = get_main_rows(self.result, self.examples)
        if self.result.model.counterparts in ("generated", "images"):
            for row in get_attack_rows(self.result, self.examples, ["inversion_1", "inversion_2"]):
                rows.append(row._replace(title=f"The paper's {row.title.lower()}"))
        labeled_rows = [(f"{row.title}\nRMSE {row.rmse:.3f}", row.images) for row in [*rows, baseline_row]]
        return plots.render_grid([("The user's image", self.examples.originals), *labeled_rows])
