"""The conformance table, run against the Kotlin client."""

import io

import pytest
from PIL import Image, UnidentifiedImageError

from tests.conformance.runner import CASES, Result, run_case

# Android's ImageDecoder applies EXIF orientation and subsamples large images. Its stub here does neither.
SUPPORTED_CASES = [case for case in CASES if not {"exif_rotated", "119_megapixels"} & set(case.images or [])]


def convert_to_rgba_png(file_bytes):
    """Java's ImageIO, which the stub uses, would apply a gamma curve to a grayscale file."""
    try:
        image = Image.open(io.BytesIO(file_bytes))
    except UnidentifiedImageError:
        return file_bytes
    file = io.BytesIO()
    image.convert("RGBA").save(file, "PNG")
    return file.getvalue()


def to_result(reply):
    if "failure" in reply:
        return Result(reply["failure"], message=reply["error"])
    fields = ("label", "nearest_label", "labels", "scores", "known")
    return Result("answer", **{name: reply.get(name) for name in fields})


@pytest.mark.parametrize("case", SUPPORTED_CASES, ids=lambda case: case.name)
def test_kotlin_client_passes_conformance_case(case, kotlin, tmp_path):
    def run_kotlin_client(setup):
        options = {"timeout": round(1000 * setup.timeout), "retries": setup.retries}
        opened = kotlin("open", bundle=setup.bundle, servers=setup.urls, **options)
        if "failure" in opened:
            return [to_result(opened)] * len(setup.images)
        results = []
        for file_bytes in setup.images:
            (tmp_path / "image").write_bytes(convert_to_rgba_png(file_bytes))
            results.append(to_result(kotlin("classify", image=tmp_path / "image")))
        return results

    run_case(case, run_kotlin_client, tmp_path)
