import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from renn_tf import RennError
from renn_tf.zoo.limits import limit_weight_count


def test_limit_weight_count_counts_each_weight_once_within_scope():
    with limit_weight_count(12, "Too many."):
        keras.layers.Dense(3).build((None, 3))
    raises_limit_error = pytest.raises(RennError, match=r"'wide', the model exceeds 11 weights\. Too many")
    with raises_limit_error, limit_weight_count(11, "Too many."):
        keras.layers.Dense(3, name="wide").build((None, 3))
    keras.layers.Dense(30).build((None, 3))


@pytest.mark.slow
def test_limit_weight_count_works_on_jax():
    script = (
        "from tests.zoo.test_limits import test_limit_weight_count_counts_each_weight_once_within_scope"
        " as test; test();"
        "import keras; assert keras.distribution.distribution() is None"
    )
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=root, env=os.environ | {"KERAS_BACKEND": "jax"}
    )
