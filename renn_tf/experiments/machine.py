"""Describe the hardware and library versions of a measurement."""

import importlib
import os
import platform
import re
from pathlib import Path
from types import ModuleType
from typing import TypedDict

import keras
import numpy as np

from renn_tf.version import __version__


class Machine(TypedDict):
    """A description of the hardware, the Keras backend and the relevant library versions."""

    hardware: str
    backend: str
    versions: dict[str, str]


def describe_machine() -> Machine:
    """Return the hardware that Keras runs on, its backend and the library versions."""
    backend = keras.backend.backend()
    module = importlib.import_module(backend)
    versions = {
        "renn-tf": __version__,
        "python": platform.python_version(),
        "keras": keras.__version__,
        backend: module.__version__,
        "numpy": np.__version__,
    }
    gpu = _get_jax_gpu_name(module) if backend == "jax" else _get_tensorflow_gpu_name(module)
    hardware = f"one {gpu}" if gpu else _describe_cpu()
    return Machine(hardware=hardware, backend=backend, versions=versions)


def _get_jax_gpu_name(jax: ModuleType) -> str | None:
    device = jax.devices()[0]
    return None if device.platform == "cpu" else device.device_kind


def _get_tensorflow_gpu_name(tf: ModuleType) -> str | None:
    gpus = tf.config.list_physical_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else None


def _describe_cpu() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = match[1] if match else f"{platform.machine()} processor"
    core_count = os.process_cpu_count()
    cores = "1 core" if core_count == 1 else f"{core_count} cores"
    return f"{cores} of an {processor}"
