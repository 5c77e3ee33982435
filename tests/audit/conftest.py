"""Small models and the few complete audits that the tests share. The attacks do not need trained weights."""

from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from typer.testing import CliRunner

from renn_tf import audit, data, export, zoo
from renn_tf.audit.evaluation.evaluator import Evaluator
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.simulation.budget import BUDGETS
from renn_tf.audit.simulation.simulator import simulate
from renn_tf.audit.simulation.target_loading import load_target
from renn_tf.cli.main import app
from tests.models.factories import mark_trained


@pytest.fixture(scope="session")
def clothes():
    return data.load("sample")


@pytest.fixture(scope="session")
def grouped_clothes(clothes):
    """Two groups as the task label, the ten classes as the private label, and markup in all names."""
    x, y, _ = clothes.train.arrays(1200)
    x_test, y_test, _ = clothes.test.arrays(400)
    return data.from_arrays(
        x,
        y % 2,
        x_test,
        y_test % 2,
        class_names=["<script>document.title='owned'</script>", '"><img src=x>'],
        private_train=y,
        private_test=y_test,
        private_names=[f"<b>{{{{ {index} }}}}" for index in range(10)],
        name="<i>$clothes_{$",
    )


@pytest.fixture(scope="session")
def small_lenet():
    def build(method, classes=10, **options):
        keras.utils.set_random_seed(0)
        return zoo.build("lenet", (28, 28, 1), classes, method=method, width=0.25, **options)

    return build


@pytest.fixture(scope="session")
def simulate_view(clothes):
    """A function that simulates a tiny audit without attacks, and returns its context and evaluator."""

    def simulate_first_view(model, dataset=clothes, **overrides):
        view = simulate(load_target(model), dataset, replace(BUDGETS["tiny"], **overrides), seed=0).views[0]
        return view.context, Evaluator(view)

    return simulate_first_view


@pytest.fixture(scope="session")
def plain_audit(small_lenet, grouped_clothes, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    return audit.run(small_lenet("plain", classes=2), grouped_clothes, out, effort="tiny"), out


@pytest.fixture(scope="session")
def noise_audit(small_lenet, grouped_clothes, tmp_path_factory):
    """The audit of a rotating encoder whose code is always zero, so that it sends pure noise."""
    model = small_lenet("bounded", classes=2, d=3, bits=1, code_size=24)
    model.extractor.layers[-1].power = 2 ** (2 * 0.01 / 24) - 1  # 0.01 bits, which `build` would reject
    model.extractor.set_weights([np.zeros_like(weight) for weight in model.extractor.get_weights()])
    out = tmp_path_factory.mktemp("noise")
    return audit.run(model, grouped_clothes, out, effort="tiny"), out


@pytest.fixture(scope="session")
def audited_bundle(small_lenet, tmp_path_factory):
    """The CLI result and `audit.json` for a `renn` bundle, with one `--fail-if` condition met and one not."""
    directory = tmp_path_factory.mktemp("bundle")
    export.save_bundle(mark_trained(small_lenet("renn", d=3)), directory / "bundle", trust_server=True)
    arguments = ["audit", str(directory / "bundle"), "--data", "sample", "--out", str(directory)]
    arguments += [
        "--effort",
        "tiny",
        "--fail-if",
        "gallery_hit_rate>1%",
        "--fail-if",
        "reconstruction_rmse<0.001",
    ]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return SimpleNamespace(command=result, result=read_audit(directory), directory=directory)
