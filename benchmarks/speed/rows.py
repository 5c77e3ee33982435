"""Measure rows sequentially, updating the results file after each, and write the page."""

import functools
import gc
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import pages
from benchmarks.speed import (
    cold_start,
    growth,
    key,
    loopback,
    masked,
    one_image,
    small_batch,
    tables,
    training,
)
from benchmarks.speed.fixtures import BenchmarkConfig, Fixtures, Row
from renn_tf._utils.files import write_json, write_text
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.experiments import machine

ROWS: dict[str, Callable[[Fixtures], Row]] = {
    "train-resnet20": functools.partial(training.measure, architecture="resnet20", pytorch=True),
    "train-lenet": functools.partial(training.measure, architecture="lenet"),
    "one-image": one_image.measure,
    "small-batch": small_batch.measure,
    "masked": masked.measure,
    "key": key.measure,
    "tenseal": loopback.measure,
    "cold-start": cold_start.measure,
    "growth": growth.measure,
}
EXTRAS = {"train-resnet20": "torch", "tenseal": "tenseal"}
BUSY_CORES = 0.15  # if other processes averaged more cores than this, the page warns


def run_rows(names: Sequence[str], config: BenchmarkConfig, results: Path, page_directory: Path) -> None:
    """Measure these rows, and merge them with the others in `results/speed.json`."""
    for name in names:
        if name not in ROWS:
            raise make_unknown_name_error("row", name, ROWS)
        if name in EXTRAS and importlib.util.find_spec(EXTRAS[name]) is None:
            raise RennError(f"The row {name} needs {EXTRAS[name]}: pip install -e '.[bench]'.")
    file = results / "speed.json"
    with TemporaryDirectory(prefix="renn-speed-") as directory:
        fixtures = Fixtures(config, Path(directory))
        for name in names:
            print(f"Measuring {name}.", file=sys.stderr)
            row = _measure_row(ROWS[name], fixtures)
            write_json(file, read_rows(file) | {name: row})
            print(f"{name} took {row['wall_seconds']} s. Other processes used {row['other_cores']} cores.")
    write_text(page_directory / "speed.md", render_page(read_rows(file)))


def read_rows(file: Path) -> dict[str, Row]:
    """Return the rows that a results file holds, in the order of `ROWS`."""
    stored = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    return {name: stored[name] for name in ROWS if name in stored}


def render_page(rows: dict[str, Row]) -> str:
    """Return the text of `speed.md`."""
    return pages.render_template(
        "speed.md.j2",
        rows=rows,
        busy=[name for name, row in rows.items() if row["other_cores"] > BUSY_CORES],
        tables=tables,
        parts=one_image.PARTS,
    )


def _measure_row(measure: Callable[[Fixtures], Row], fixtures: Fixtures) -> Row:
    gc.collect()
    start = time.monotonic()
    initial_background_seconds = _read_background_cpu_seconds()
    row = measure(fixtures)
    seconds = time.monotonic() - start
    machine_info = machine.describe_machine()
    versions = (
        machine_info["versions"] | {"litert": metadata.version("ai-edge-litert")} | row.pop("versions", {})
    )
    return {
        "hardware": machine_info["hardware"],
        "versions": versions,
        "wall_seconds": round(seconds),
        "other_cores": round(
            max(0.0, _read_background_cpu_seconds() - initial_background_seconds) / seconds, 2
        ),
        **_round_floats(row),
    }


def _read_background_cpu_seconds() -> float:
    """Return the machine's CPU seconds, excluding this process and its terminated children."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    machine_seconds = (user + nice + system) / os.sysconf("SC_CLK_TCK")
    process_times = os.times()
    return machine_seconds - sum(
        (process_times.user, process_times.system, process_times.children_user, process_times.children_system)
    )


def _round_floats(row: Row) -> Row:
    """Return the row with five significant digits in each number."""
    return json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))
