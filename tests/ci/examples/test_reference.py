import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

REFERENCE_TEXT = (Path(__file__).parents[3] / "docs" / "reference.md").read_text("utf-8")
DOCUMENTED_OBJECTS = {
    name: pkgutil.resolve_name(name) for name in re.findall(r"auto(?:function|class):: (\S+)", REFERENCE_TEXT)
}


@pytest.mark.parametrize("module", ["", ".audit", ".client", ".data", ".export", ".training", ".zoo"])
def test_reference_lists_public_functions_with_examples(module):
    package = pkgutil.resolve_name(f"renn_tf{module}")
    for function in filter(inspect.isfunction, (getattr(package, name) for name in package.__all__)):
        assert function in DOCUMENTED_OBJECTS.values(), function
    assert all(
        ">>>" in documented.__doc__
        for documented in DOCUMENTED_OBJECTS.values()
        if inspect.isfunction(documented)
    )


def test_reference_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports, runner = {}, doctest.DocTestRunner()
    exec(re.search(r"```python\n(.*?)```", REFERENCE_TEXT, re.DOTALL)[1], imports)
    for name, documented in DOCUMENTED_OBJECTS.items():
        runner.run(doctest.DocTestParser().get_doctest(documented.__doc__, dict(imports), name, None, None))
    assert runner.tries > len(DOCUMENTED_OBJECTS) and runner.failures == 0
