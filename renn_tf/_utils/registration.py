"""Register this package's classes for `keras.models.load_model`, without importing Keras eagerly.

Keras imports no third-party package while it loads a file, and has no plug-in mechanism. Importing Keras here
would load TensorFlow into every client. So an import hook registers the classes, and then removes itself.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class RegistrationHook:
    """Imports the classes once Keras is loaded and neither package has a partially imported module."""

    _is_searching = False  # True while the other finders run, to prevent recursion into this finder
    _import_depth = 0  # the number of hooked imports in progress

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        self._register_if_ready()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._is_searching or not (name == "keras" or name.startswith("renn_tf.")):
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            self._import_depth += 1
            try:
                execute(module)
            finally:
                self._import_depth -= 1
            self._register_if_ready()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec

    def _register_if_ready(self) -> None:
        if not self._import_depth and "keras" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            importlib.import_module("renn_tf.methods")
