"""Measure how much a call increases this process's resident memory. It requires Linux and glibc."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

# For a new process: TensorFlow's own allocator rounds allocations up by as much as 2x, and never releases
# memory to the OS. With these variables, each tensor's pages are mapped only for its lifetime.
EXACT_ALLOCATION = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1", "MALLOC_MMAP_THRESHOLD_": "16384"}

# Two of the settings that glibc's `mallopt` takes.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LIBC = ctypes.CDLL(None)


def measure_peak_increase(call: Callable[[], object]) -> int:
    """Return the peak resident bytes during `call`, minus the resident bytes before it."""
    _LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the current RSS
    before = _read_peak_rss()
    call()
    return _read_peak_rss() - before


def enable_memory_reuse() -> None:
    """Reuse freed memory from now on, as TensorFlow's allocator would, so that page faults are not timed."""
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _read_peak_rss() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
