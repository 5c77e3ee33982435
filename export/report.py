"""The report of an export: file sizes, validation results and the privacy statement."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from renn_tf._utils.formatting import format_bytes
from renn_tf.client.manifest import Manifest, get_step_path


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The accuracy of the Keras model and of the exported files, on the same test images and entropy.

    Attributes:
        images: The number of test images.
        majority: The accuracy of the majority baseline.
        keras: The accuracy in Keras.
        bundle: The accuracy through the exported files.
        agreement: The fraction of predictions that are equal in both.
        known: The fraction of images that the files accept as in-distribution. None without a familiarity
            score.
    """

    images: int
    majority: float
    keras: float
    bundle: float
    agreement: float
    known: float | None = None

    @property
    def change(self) -> float:
        """The bundle's accuracy minus Keras's, in percentage points."""
        return 100 * (self.bundle - self.keras)


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """The result of `save_bundle`. Its `str` is what `renn export` prints.

    Attributes:
        manifest: The new bundle's manifest.
        sizes: The size in bytes of each device file and of the SavedModel, by path in the bundle.
        zipped_bytes: The compressed size of the device files, as an app store sends them. Pruning reduces it.
        weight_bytes: The size of the weights in the device files.
        float_weight_bytes: The size of the same weights in float32.
        familiarity_bytes: The portion of `weight_bytes` that only the familiarity score needs.
        score_difference: The maximum absolute difference from Keras's scores, on the few images that the
            export validates.
        gpu_warnings: The reasons why a phone's GPU delegate may reject the files.
        accuracy: None unless the export was given `data`.
        had_data: Whether the export was given `data`. A regression has no accuracy even then.
        looser_version: The previous version's manifest, if it is still served and has a higher bound.
    """

    manifest: Manifest
    sizes: dict[str, int]
    zipped_bytes: int
    weight_bytes: int
    float_weight_bytes: int
    familiarity_bytes: int
    score_difference: float
    gpu_warnings: list[str]
    accuracy: Accuracy | None
    had_data: bool
    looser_version: Manifest | None

    @property
    def path(self) -> Path:
        """The bundle's directory."""
        return self.manifest.root

    def __str__(self) -> str:
        lines = [
            f"Exported {self.manifest.name}, version {self.manifest.version}, to {self.path}",
            *self._format_sizes(),
            *self._format_validation(),
            *self._format_familiarity(),
            *self._format_protection(),
        ]
        return "\n".join(lines)

    def _format_sizes(self) -> Iterator[str]:
        step_paths = [get_step_path(index) for index in range(1, self.manifest.rounds)]
        rows = {path: size for path, size in self.sizes.items() if path not in step_paths}
        if step_paths:
            rows[f"device/step_*.tflite ({len(step_paths)})"] = sum(self.sizes[path] for path in step_paths)
        width = max(len(path) for path in rows)
        for path, size in sorted(rows.items()):
            yield f"  {path:<{width}} {format_bytes(size):>10}"

        quantize = self.manifest.quantize
        weights = f"Device weights: {format_bytes(self.weight_bytes)} in {quantize or 'float32'}"
        if quantize and self.weight_bytes:
            weights += f", {self.float_weight_bytes / self.weight_bytes:.2f} times smaller than in float32"
        yield f"{weights}. The device files zip to {format_bytes(self.zipped_bytes)}."

    def _format_validation(self) -> Iterator[str]:
        yield f"Ran the written files: scores differ from Keras's by {self.score_difference:.1g}."
        if self.manifest.encoding == "shares":
            yield "The servers' integer results are exact."
        accuracy = self.accuracy
        if accuracy is not None:
            yield (
                f"Accuracy on {accuracy.images:,} test images: {accuracy.keras:.2%} in Keras, "
                f"{accuracy.bundle:.2%} from the bundle ({accuracy.change:+.2f} points)."
            )
        elif self.manifest.quantize and self.manifest.output_kind != "values":
            yield "The change in accuracy was not measured: pass --data."
        if self.gpu_warnings:
            yield f"GPU delegates' static check: they may reject or stall on {'; '.join(self.gpu_warnings)}."
        else:
            yield "GPU delegates' static check: passed."

    def _format_familiarity(self) -> Iterator[str]:
        familiarity = self.manifest.familiarity
        if familiarity is None:
            hint = "Export with --data to add one."
            if self.had_data:
                hint = "The data has too few validation images to add one."
            yield f"Familiarity score: none, so the model returns a prediction for any image. {hint}"
            return
        line = f"Familiarity score: set to keep {familiarity.kept:.1%} of in-distribution images"
        if self.accuracy is not None and self.accuracy.known is not None:
            line += f", and keeps {self.accuracy.known:.1%} of the test images"
        yield f"{line}. It adds {format_bytes(self.familiarity_bytes)} to {familiarity.file}."
        if self.manifest.quantize and self.accuracy is None and self.manifest.output_kind != "values":
            yield "Its threshold was set in Keras. Pass --data to calibrate it on the quantized files."

    def _format_protection(self) -> Iterator[str]:
        guarantee = self.manifest.guarantee
        if guarantee is not None and guarantee["proof"] == "noisy_channel":
            yield (
                f"Bound: {guarantee['bits']:.4g} bits per request, from a code of {guarantee['code_size']} "
                f"values at power {guarantee['power']:.4g}."
            )
        yield f"Protection: {self.manifest.protection}"
        previous = self.looser_version
        if previous is not None and previous.guarantee is not None:
            yield (
                f"Apps on version {previous.version} still send up to {previous.guarantee['bits']:.4g} bits "
                f"per request, until you delete {previous.saved_model}."
            )
