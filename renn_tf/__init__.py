"""Private split inference for Keras: a device encodes, a server processes, the device decodes.

Importing this package loads neither Keras nor TensorFlow, so that `renn_tf.client` imports quickly.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from renn_tf._utils import lazy_import, registration
from renn_tf.errors import RennError
from renn_tf.version import __version__

if TYPE_CHECKING:
    from renn_tf._convert import convert
    from renn_tf.conversion import register_rule
    from renn_tf.models import SplitModel
    from renn_tf.models.rotated.model import RotatedModel

__all__ = ["RennError", "RotatedModel", "SplitModel", "__version__", "convert", "register_rule"]

_get_lazy_attribute = lazy_import.make_lazy_getattr(
    __name__,
    convert="_convert",
    register_rule="conversion",
    SplitModel="models",
    RotatedModel="models.rotated.model",
)
_LAZY_SUBMODULES = (
    "audit",
    "client",
    "data",
    "export",
    "layers",
    "options",
    "rotations",
    "testing",
    "training",
    "zoo",
)

# In a source checkout, `zoo/` and `export/` are siblings of this package's directory.
_repository_root = Path(__file__).parent.parent
if (_repository_root / "setup.py").is_file() and (_repository_root / "zoo").is_dir():
    __path__.append(str(_repository_root))

registration.RegistrationHook().install()


def __getattr__(name: str) -> object:
    if name in _LAZY_SUBMODULES:
        return importlib.import_module(f"renn_tf.{name}")
    return _get_lazy_attribute(name)
