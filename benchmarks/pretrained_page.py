"""Write pretrained.md from the results of the benchmarks of pretrained networks."""

import json

from benchmarks import pages
from renn_tf._utils.files import write_text

BENCHMARKS = ("on_device", "large_output", "planned_sizes", "transfer", "masked")


def render_page() -> str:
    """Return pretrained.md."""
    results = {}
    for name in BENCHMARKS:
        results[name] = json.loads((pages.RESULTS / f"{name}.json").read_text("utf-8"))
    return pages.render_template("pretrained.md.j2", **results)


def write_page() -> None:
    """Write pretrained.md."""
    write_text(pages.DIRECTORY / "pretrained.md", render_page())
