"""Import a package's attributes on first access, so that importing the package itself is fast."""

import importlib
from collections.abc import Callable


def make_lazy_getattr(package: str, **modules_by_name: str) -> Callable[[str], object]:
    """Return a `__getattr__` for `package`. Each keyword maps an attribute to its module below `renn_tf`."""

    def get_attribute(name: str) -> object:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"renn_tf.{modules_by_name[name]}"), name)

    return get_attribute
