import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_empty_replica_batch_produces_no_nan():
    process = subprocess.run(
        [sys.executable, "-m", "tests.models.empty_replica"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
