"""Small inputs that declare gigabytes, and a full temporary directory, under process resource limits."""

import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np

from tests.data.readers.test_image_directory import write_class_directories

MEMORY_LIMIT_SCRIPT = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
from renn_tf import RennError, data
for source, shape in json.loads(sys.argv[1]):
    try:
        data.load(source, shape).train.check()
    except RennError as error:
        print(error)
"""
DISK_FULL_SCRIPT = """
import resource, sys
from renn_tf import data
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
split = data.load(sys.argv[1]).train
split.check()
print(all((split.arrays()[0][:, 0, 0, 0] == 50 * split.labels).all() for _ in range(2)))
"""


def run_script(script, argument):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script, argument], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return process


def make_tall_png(height):
    def make_chunk(chunk_type, payload):
        return (
            struct.pack(">I", len(payload))
            + chunk_type
            + payload
            + struct.pack(">I", zlib.crc32(chunk_type + payload))
        )

    header = struct.pack(">IIBBBBB", 1, height, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", header) + make_chunk(b"IDAT", zlib.compress(bytes(2**20)))
    )


def write_header_only_npz(path, shape, dtype="u1"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    return path


def test_load_rejects_oversized_declarations_within_512_mib(tmp_path):
    for name in ("thin", "wide", "long"):
        write_class_directories(tmp_path / name)
    (tmp_path / "thin/cat/thin.png").write_bytes(make_tall_png(119_000_000))
    (tmp_path / "wide/labels.csv").write_text("," * 100_000 + "\n" + "cat/0.png\n" * 100_000)
    (tmp_path / "long/labels.csv").write_text("a\n" * 3_000_000)
    np.savez_compressed(
        tmp_path / "dots.npz", x=np.full((10**5, 1, 1), 200, np.uint8), y=np.arange(10**5) % 2
    )
    cases = [
        (tmp_path / "thin", None, "65,535 on a side"),
        (write_header_only_npz(tmp_path / "a.npz", (2**70, 8, 8)), None, "declares the shape"),
        (write_header_only_npz(tmp_path / "b.npz", (2**70, 0, 8)), None, "is corrupt"),
        (write_header_only_npz(tmp_path / "c.npz", (10**12,), "<U0"), None, "declares the shape"),
        (tmp_path / "dots.npz", (2048, 2048), "exceed the limit of 16 GiB"),
        (tmp_path / "wide/labels.csv", None, "columns"),
        (tmp_path / "long/labels.csv", None, "2,000,000 lines"),
    ]
    messages = run_script(
        MEMORY_LIMIT_SCRIPT, json.dumps([(str(path), shape) for path, shape, _ in cases])
    ).stdout.splitlines()
    for (_, _, expected), message in zip(cases, messages, strict=True):
        assert expected in message


def test_load_continues_without_cache_on_full_disk(tmp_path):
    write_class_directories(tmp_path, count=20)
    process = run_script(DISK_FULL_SCRIPT, str(tmp_path))
    assert (
        process.stdout == "True\n"
        and process.stderr.count("Set TMPDIR to a directory with more disk space") == 1
    )
