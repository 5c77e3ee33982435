"""The package's top-level modules form a one-way import order."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A module or subpackage may import only from those on preceding lines.
ORDER = [
    ["errors", "modular", "version", "__version__"],
    ["_utils"],
    ["entropy", "facts", "ood_detector", "probabilities"],
    ["options"],
    ["images", "rotations", "testing"],
    ["migrations"],
    ["layers", "data", "client"],
    ["models", "scoring"],
    ["conversion"],
    ["costs", "familiarity"],
    ["methods", "training"],
    ["planning"],
    ["_convert"],
    ["zoo", "__init__"],
    ["export", "audit"],
    ["experiments"],
    ["cli"],
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "renn_tf" and len(name) > 1)


def test_modules_import_only_from_lower_levels():
    violations = []
    for directory in ("renn_tf", "zoo", "export"):
        for path in (ROOT / directory).rglob("*.py"):
            top_level = path.relative_to(ROOT / directory).with_suffix("").parts[0]
            importer = top_level if directory == "renn_tf" else directory
            violations += [
                (path.name, imported)
                for imported in iter_imported_modules(path)
                if imported != importer and LEVELS[imported] >= LEVELS[importer]
            ]
    assert not violations
