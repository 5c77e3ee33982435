"""Format quantities for messages and reports."""

import math


def format_bytes(count: int) -> str:
    """Format a size in bytes, kB or MB."""
    if count < 1000:
        return f"{count} bytes"
    if count < 1e6:
        return f"{count / 1e3:.1f} kB"
    return f"{count / 1e6:,.2f} MB"


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular noun, as in "1 image" and "2 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def round_up_bits(bits: float) -> float:
    """Round a privacy bound up to two decimals, ignoring floating-point error in its last digits."""
    return math.ceil(round(bits * 100, 6)) / 100
