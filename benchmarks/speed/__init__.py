"""Measure the runtime cost of the privacy methods against their alternatives. `make bench` runs it.

Each row of `rows.ROWS` returns raw samples, which `tables` formats for `speed.md`.
"""
