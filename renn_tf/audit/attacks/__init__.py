"""The attacks. Every module in this package is imported, and registers its attacks with `@attack`."""

import importlib
import pkgutil
from typing import get_args

from renn_tf.audit.attack import ATTACK_REGISTRY, Attack
from renn_tf.audit.records import Group


def list_attacks() -> list[Attack]:
    """Import every module in this package, and return the registered attacks in report order."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    groups = get_args(Group)
    return sorted(
        ATTACK_REGISTRY.values(),
        key=lambda attack: (groups.index(attack.group), attack.requests, attack.name),
    )
