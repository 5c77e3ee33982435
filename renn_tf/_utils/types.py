"""Type aliases for values that Keras leaves untyped."""

from typing import Any

# A tensor of the current backend, or a symbolic tensor.
type Tensor = Any
# A tensor's shape, with None for an axis of any size.
type Shape = tuple[Any, ...]
# The result of `get_config`, and the argument of `from_config`.
type Config = dict[str, Any]
