import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from renn_tf import RennError
from renn_tf.cli.main import app
from renn_tf.client import Client
from renn_tf.export import serving
from tests.cli.helpers import run_cli
from tests.client.test_client import reject_second_row
from tests.server_helpers import (
    edit_manifest,
    get_tiny_bundle,
    make_images,
    reserve_closed_port,
    run_scripted_server,
)


@pytest.fixture
def image_files(tmp_path):
    files = [str(tmp_path / f"{index} é.png") for index in range(3)]
    for file, pixels in zip(files, make_images(3), strict=True):
        Image.fromarray(pixels[..., 0]).save(file)
    return files


def run_predict(*arguments, **options):
    return run_cli("predict", *arguments, **options)


def run_predict_in_subprocess(*arguments):
    """Run the command, and fail at its exit if TensorFlow or Keras was imported."""
    script = (
        "import atexit, os, sys; from renn_tf.cli.main import main; "
        "atexit.register(lambda: {'tensorflow', 'keras'} & set(sys.modules) and os._exit(99)); main()"
    )
    return subprocess.run(
        [sys.executable, "-c", script, "predict", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_predict_with_server_prints_only_json_without_importing_tensorflow(image_files, protocol):
    tiny_bundle = get_tiny_bundle()
    with serving.running(tiny_bundle.bundle, grpc_port=0) as server:
        process = run_predict_in_subprocess(
            tiny_bundle.bundle, *image_files, "--server", getattr(server, protocol), "--json", "--pack"
        )
    assert (process.returncode, process.stderr) == (0, "")
    results, expected = (
        json.loads(process.stdout),
        Client(tiny_bundle.bundle).predict(make_images(3), pack=True),
    )
    assert [result["file"] for result in results] == image_files
    assert [result["label"] for result in results] == [
        tiny_bundle.manifest.class_names[index] for index in expected.argmax(1)
    ]
    assert [result["known"] for result in results] == [None] * 3
    np.testing.assert_allclose([result["scores"] for result in results], expected, atol=1e-4)


def test_predict_without_server_prints_one_line_per_image(image_files):
    scores = Client(get_tiny_bundle().bundle).predict(make_images(3), pack=True)
    lines = run_predict(get_tiny_bundle().bundle, *image_files, "--pack").splitlines()
    assert [line.rpartition(" (")[0] for line in lines] == [
        f"{file}: {row.argmax()}" for file, row in zip(image_files, scores, strict=True)
    ]


def test_predict_prints_other_answers_and_names_file_with_non_finite_row(image_files):
    with run_scripted_server(reject_second_row) as server:
        arguments = ["predict", str(get_tiny_bundle().bundle), *image_files, "--server", server.url, "--json"]
        result = CliRunner().invoke(app, arguments)
    assert [row["file"] for row in json.loads(result.stdout)] == [image_files[0], image_files[2]]
    assert isinstance(result.exception, RennError)
    assert str(result.exception).endswith(f"Files with no answer: {image_files[1]!r}")


def test_predict_expands_directory_to_image_files(image_files, tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "empty").mkdir()
    with caplog.at_level("INFO"):
        lines = run_predict(get_tiny_bundle().bundle, tmp_path).splitlines()
    assert [line.rpartition(": ")[0] for line in lines] == image_files
    assert "cannot reject out-of-distribution images" in caplog.text
    with pytest.raises(RennError, match="contains no images"):
        run_predict(get_tiny_bundle().bundle, tmp_path / "empty")


def test_predict_lists_multi_labels_above_half_with_escaping(image_files):
    tiny_bundle = get_tiny_bundle(multi_label=True)
    scores, names = (
        Client(tiny_bundle.bundle).predict(make_images(3)),
        np.array(tiny_bundle.manifest.class_names),
    )
    results = json.loads(run_predict(tiny_bundle.bundle, *image_files, "--json"))
    assert [set(result["label"]) for result in results] == [set(names[row > 0.5]) for row in scores]
    assert (scores[:, 1] > 0.5).any()
    text = run_predict(tiny_bundle.bundle, *image_files)
    assert r"\x1b[2Jglasses (" in text
    assert "\x1b" not in text


def test_predict_reads_authorization_from_environment(image_files):
    with run_scripted_server() as server:
        run_predict(
            get_tiny_bundle().bundle,
            *image_files,
            "--server",
            server.url,
            env={"RENN_AUTHORIZATION": "Bearer abc"},
        )
    assert server.requests[0]["headers"]["Authorization"] == "Bearer abc"
    assert run_predict(get_tiny_bundle().bundle, *image_files, env={"RENN_AUTHORIZATION": "Bearer abc"})


def test_predict_prints_one_line_error_without_traceback(image_files, tmp_path):
    bundle = get_tiny_bundle().bundle
    with reserve_closed_port() as port:
        server = ["--server", f"http://127.0.0.1:{port}", "--retries=0"]
        arguments_by_error = {
            "Cannot reach the server": [bundle, *image_files],
            "missing.png": [bundle, tmp_path / "missing.png"],
            "is not a bundle": [tmp_path, *image_files],
        }
        for expected, arguments in arguments_by_error.items():
            process = run_predict_in_subprocess(*arguments, *server)
            assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (1, "", 1)
            assert expected in process.stderr


def test_predict_shows_logits_as_probabilities_and_values_unchanged(image_files, tmp_path):
    bundle = get_tiny_bundle(multi_label=True).copy(tmp_path)
    scores = Client(bundle).predict(make_images(1))[0]
    edit_manifest(bundle, output_kind="logits", multi_label=False, class_names=list("abcd"))
    top_probability = np.exp(scores.max()) / np.exp(scores).sum()
    assert run_predict(bundle, image_files[0]).endswith(
        f": {'abcd'[scores.argmax()]} ({top_probability:.1%})\n"
    )
    edit_manifest(bundle, output_kind="values")
    answer = run_predict(bundle, image_files[0])
    assert f"a = {scores[0]:.6g}, b = " in answer and "%" not in answer
