"""The conformance table, run against the Python client."""

import itertools

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client import Client, ServerError
from renn_tf.client.device import Device
from tests.conformance import runner
from tests.conformance.bundles import BUNDLES
from tests.conformance.image_files import IMAGE_FILES
from tests.conformance.mock_server import Deliveries, Faults
from tests.conformance.runner import CASES, Result, run_case


def run_python_client(setup):
    try:
        Device(setup.bundle)
    except RennError as error:
        return [Result("bad_bundle", message=str(error))] * len(setup.images)
    try:
        client = Client(setup.bundle, setup.urls, timeout=setup.timeout, retries=setup.retries)
    except RennError as error:
        return [Result("bad_setting", message=str(error))] * len(setup.images)
    with client:
        return [classify(client, image) for image in setup.images]


def classify(client, image):
    try:
        (answer,) = client.classify(image)
    except ServerError as error:
        return Result(error.reason, message=str(error))
    except RennError as error:
        return Result("bad_picture", message=str(error))
    return Result(
        "answer", answer.label, answer.scores.tolist(), answer.known, nearest_label=answer.nearest_label
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_python_client_passes_conformance_case(case, tmp_path):
    run_case(case, run_python_client, tmp_path)


def test_cases_use_every_image_fault_and_delivery():
    steps = [step for case in CASES for script in case.scripts for step in script]
    helpers = {"compute_reply", "append_receipt", "make_status_row", "format_headers", "wait", "write_slowly"}
    method_names = {
        name for step_class in (Faults, Deliveries) for name in vars(step_class) if not name.startswith("_")
    }
    assert {step.fault for step in steps} | {step.delivery for step in steps} == method_names - helpers
    assert {name for case in CASES for name in case.images or []} == set(IMAGE_FILES)
    assert len({case.name for case in CASES}) == len(CASES)


def test_image_fit_cases_have_distinct_scores(tmp_path):
    source = BUNDLES["one_server"]()
    cases = [case for case in CASES if case.images == ["wide"]]
    bundles = [runner._copy_with_changes(case, source, tmp_path / case.name) for case in cases]
    scores = [runner.compute_expected_scores(bundle, source, IMAGE_FILES["wide"]) for bundle in bundles]
    assert len(scores) == 4
    for first, second in itertools.combinations(scores, 2):
        assert np.abs(first - second).max() > runner.TOLERANCE
