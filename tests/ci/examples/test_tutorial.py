"""Run the tutorial's commands on small images."""

import json
import re
import shlex
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from renn_tf import data

ROOT = Path(__file__).parents[3]
EXTRA_OPTIONS = {
    "plan": "--image-size 64",
    "train": "--image-size 64",
    "export": f"--web-runtime {ROOT / 'build/web/node_modules'}",
    "audit": "--effort tiny",
}


def test_tutorial_commands_run_from_training_to_prediction(tmp_path):
    dataset = data.load("sample")
    for row, (image, label, *_) in enumerate(zip(*dataset.train.arrays(1500)[:2], strict=True)):
        if (name := dataset.class_names[label]) in ("Trouser", "Bag"):
            (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(tmp_path / "photos" / name / f"{row}.jpg")
    min((tmp_path / "photos" / "Trouser").iterdir()).rename(tmp_path / "new.jpg")

    results = {}
    plans = []
    with ExitStack() as stack:
        for line in re.findall(r"^renn .*", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.MULTILINE):
            name = line.split()[1]
            arguments = shlex.split(f"{line.removesuffix('&')} {EXTRA_OPTIONS.get(name, '')}")
            command = [sys.executable, "-m", "renn_tf.cli", *arguments[1:]]
            if line.endswith("&"):
                server = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
                stack.enter_context(server)
                stack.callback(server.terminate)
                assert "http://127.0.0.1:85" in server.stdout.readline()
            else:
                results[name] = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
                assert results[name].returncode == (3 if name == "audit" else 0), results[name].stderr
                if name == "plan":
                    plans.append(results[name].stdout)
        assert b"servers.json" in (tmp_path / "bundle/manifest.json").read_bytes()
        assert urllib.request.urlopen("http://127.0.0.1:8600/").status == 200

    assert "--method on_device" in plans[0] and "--method masked" in plans[1]
    assert "tiny effort" in results["audit"].stderr  # the tiny effort fails every release check
    assert json.loads((tmp_path / "audit/audit.json").read_text())["summary"]["bits"] == 0
    assert (tmp_path / "bundle/android/build.gradle.kts").exists()
    assert re.fullmatch(r"new\.jpg: ((Trouser|Bag) \([\d.]+%\)|none of these)\n", results["predict"].stdout)
    assert float(re.search(r"([\d.]+)%", results["evaluate"].stdout)[1]) > 80
