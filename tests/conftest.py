import gc
import os
import sys
import warnings

import pytest
from xdist.scheduler import LoadScopeScheduling

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has about one core
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ.setdefault(name, "1")

gc.set_threshold(50_000)  # importing and tracing allocate millions of long-lived objects

# Paths that share cached bundles or audits run on one worker, which builds each once. The first match wins.
# Large groups are scheduled first, so slow files with few tests are grouped too.
WORKER_GROUPS = {
    "training": ("tests/training/", "tests/cli/commands/test_train.py", "tests/test_installation.py"),
    "bundles": (
        "tests/export/",
        "tests/methods/masked/",
        "tests/client/",
        "tests/cli/",
        "tests/audit/attacks/test_lattice.py",
    ),
    "audits": ("tests/audit/",),
}


class WorkerGroupScheduling(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        file = nodeid.partition("::")[0]
        return next((name for name, paths in WORKER_GROUPS.items() if file.startswith(paths)), file)


def pytest_xdist_make_scheduler(config, log):
    return WorkerGroupScheduling(config, log)


@pytest.fixture(autouse=True, scope="module")
def _seed_keras():
    """Seed Keras for each file, so that a result does not depend on which files ran before."""
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)
    gc.freeze()  # otherwise every full collection traverses all of TensorFlow


@pytest.fixture
def eager():
    """Run eagerly, for tests that do not depend on the graph: tracing costs far more than their few steps."""
    import tensorflow as tf

    warnings.filterwarnings("ignore", "Even though the `tf.config")  # tf.data still traces, as it should
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def precision():
    """A function that sets Keras's global dtype policy for one test."""
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
