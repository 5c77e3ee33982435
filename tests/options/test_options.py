import dataclasses
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from docs.options_table import format_options_table
from renn_tf import RennError, methods, options
from tests.models.factories import build_small_model


def test_options_import_does_not_load_keras():
    script = "import sys, renn_tf.options; assert not {'keras', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_builtin_methods_have_documented_options_classes():
    assert {name: method.options_class for name, method in methods.REGISTRY.items()} == options.BY_METHOD
    for options_class in options.BY_METHOD.values():
        assert options_class.summary and all(option.help for option in options_class.describe().values())


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.RennOptions().d = 2


def test_docs_options_table_is_current():
    """If this fails, paste in the output of `python -m docs.options_table`."""
    assert format_options_table() in (Path(__file__).parents[2] / "docs" / "methods.md").read_text("utf-8")


def test_critic_weight_defaults_agree():
    from renn_tf.zoo import recipes

    recipe_options = options.RennOptions(**recipes.model_options("lenet"))
    assert (
        build_small_model(d=2).critic_weight
        == recipe_options.critic_weight
        == options.BoundedOptions().critic_weight
        == 0.01
    )


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("plain", {"d": 3}, "no option 'd'. It takes: no options"),
        ("plain", {"d": 1}, "no option 'd'. It takes: no options"),
        ("bounded", {"d": 1, "critic_weight": 0.5}, "there is no critic"),
        ("renn", {"d": True}, "`d` must be an integer from 2 to 16"),
        ("renn", {"channels": "all"}, "a positive integer, or auto"),
        ("renn", {"block_skip": 1}, "true or false"),
        ("renn", {"critic_weight": float("inf")}, "non-negative"),
        ("autogan", {"bits": 25, "code_size": 2}, "12 bits per element"),
    ],
)
def test_parse_rejects_invalid_or_ignored_value(method, overrides, message):
    with pytest.raises(RennError, match=re.escape(message)):
        options.BY_METHOD[method].parse(method, overrides)


def test_custom_options_class_validates_and_fills_defaults():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class RangeOptions(options.Options):
        low: int = options.option(1, options.POSITIVE_INTEGER, "The lower bound.")
        high: int = options.option(6, options.POSITIVE_INTEGER, "The upper bound.")
        sizes: Sequence[int] = options.option([1], options.Constraint("not empty", bool), "The sizes.")

        def __post_init__(self):
            super().__post_init__()
            if self.low > self.high:
                raise RennError("`low` exceeds `high`")

    class CustomMethod(methods.Method):
        name = "custom"
        options_class = RangeOptions

    assert CustomMethod().options({"low": 3}).as_dict() == {"low": 3, "high": 6, "sizes": [1]}
    with pytest.raises(RennError, match="`low` exceeds `high`"):
        CustomMethod().options({"low": 7})
