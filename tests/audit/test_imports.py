"""The audit's subpackages and modules form a one-way import order."""

import ast
from pathlib import Path

AUDIT = Path(__file__).parents[2] / "renn_tf" / "audit"
# A module or subpackage may import only from those on preceding lines.
ORDER = [
    ["batching", "measures", "records"],
    ["simulation"],
    ["attack_models"],
    ["attack"],
    ["attacks", "evaluation"],
    ["report"],
    ["scheduler"],
    ["epsilon", "runner"],
    ["__init__"],
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        yield from (name.split(".")[2] for name in names if name.startswith("renn_tf.audit."))


def test_audit_modules_import_only_from_lower_levels():
    edges = {
        (path.relative_to(AUDIT).with_suffix("").parts[0], imported)
        for path in AUDIT.rglob("*.py")
        for imported in iter_imported_modules(path)
    }
    assert ("attack_models", "simulation") in edges
    assert not [
        (importer, imported)
        for importer, imported in edges
        if imported != importer and LEVELS[imported] >= LEVELS[importer]
    ]
