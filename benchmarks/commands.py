"""Run `renn` in a subprocess, and measure its time and memory."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

LAUNCHER = Path(__file__).parent / "speed" / "launcher.py"


@dataclass(frozen=True)
class ResourceUsage:
    """The wall time and peak memory of a command."""

    seconds: float
    peak_bytes: int


def run_renn(*arguments: object) -> ResourceUsage:
    """Run `renn` with `arguments`, and raise if it fails."""
    command = [sys.executable, LAUNCHER, sys.executable, "-m", "renn_tf.cli", *arguments]
    seconds, peak_bytes = subprocess.check_output(list(map(str, command)), text=True).split()
    return ResourceUsage(float(seconds), int(peak_bytes))


def get_device_bytes(bundle: Path) -> int:
    """Return the total size of a bundle's LiteRT files."""
    return sum(file.stat().st_size for file in (bundle / "device").glob("*.tflite"))
