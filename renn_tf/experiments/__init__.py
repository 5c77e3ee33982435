"""Train, evaluate and audit named runs, and compare their results with the RENN paper's tables.

This package implements `renn reproduce` and supports the benchmarks. It is not public API. Only `runner`,
`warm_start` and `machine` import Keras, so listing runs and rendering tables stay fast.
"""
