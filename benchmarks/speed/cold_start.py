"""The time and the memory of `renn --help` and `renn predict --server`, each in a new process."""

import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

from benchmarks.speed.fixtures import RENN, Fixtures, Row, make_random_images
from renn_tf.errors import RennError
from renn_tf.export import serving

IMAGE_FILE_SIZE = (1280, 960)


def measure(fixtures: Fixtures) -> Row:
    """Run the two commands alternately, after a warm-up that writes bytecode and fills the page cache."""
    bundle = fixtures.get_bundle(fixtures.config.deep_architecture, d=fixtures.config.d_values[0])
    image_path = fixtures.directory / "photo.jpg"
    Image.fromarray(make_random_images(1, (96, 128, 3))[0]).resize(IMAGE_FILE_SIZE).save(image_path)
    with serving.running(bundle) as server:
        commands = {
            "help": ["--help"],
            "predict": ["predict", str(bundle), str(image_path), "--server", server.url],
        }
        for arguments in commands.values():
            measure_command(str(RENN), *arguments)
        measurements: dict[str, dict[str, list[float]]] = {
            name: {"seconds": [], "bytes": []} for name in commands
        }
        for _ in range(fixtures.config.slow.rounds):
            for name, arguments in commands.items():
                seconds, peak_bytes = measure_command(str(RENN), *arguments)
                measurements[name]["seconds"].append(seconds)
                measurements[name]["bytes"].append(peak_bytes)
    return {"network": fixtures.config.deep_architecture, "photo": IMAGE_FILE_SIZE, "figures": measurements}


def measure_command(*command: str) -> tuple[float, int]:
    """Return the seconds and the peak resident bytes of a command, which must succeed."""
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    run = subprocess.run([*launcher, *command], capture_output=True, text=True, env=environment)
    if run.returncode:
        raise RennError(f"`{' '.join(command)}` failed: {run.stderr.strip()}")
    seconds, peak_bytes = run.stdout.split()
    return float(seconds), int(peak_bytes)
