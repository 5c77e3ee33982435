"""Build the package, install it outside the checkout, and run it from there, as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ("renn_tf", "zoo", "export", "setup.py", "pyproject.toml", "README.md")


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def install(requirement, directory):
    """Install into a new environment that reuses this one's dependencies, but not its editable install."""
    venv.create(directory)
    (site,) = directory.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run_command(directory / "bin/python", "-m", "pip", "install", *options, requirement, cwd=directory)
    return {path.relative_to(site) for path in (site / "renn_tf").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, directory)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m sources"):
        run_command("git", *arguments.split(), cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel_installation(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, cwd=repository
    )  # through the sdist
    return directory / "env", install(next(directory.glob("*.whl")), directory / "env")


@pytest.mark.tools
def test_wheel_and_git_url_install_all_source_files(repository, wheel_installation, tmp_path):
    tracked = map(Path, run_command("git", "ls-files", *SOURCES[:3], cwd=repository).stdout.split())
    expected = {path if path.parts[0] == "renn_tf" else "renn_tf" / path for path in tracked}
    assert wheel_installation[1] == expected
    assert install(f"git+file://{repository}", tmp_path / "env") == expected


@pytest.mark.tools
def test_installed_demo_runs_end_to_end(wheel_installation, tmp_path):
    result = run_command(
        wheel_installation[0] / "bin/renn", "demo", "--epochs", "2", "--effort", "tiny", cwd=tmp_path
    )
    assert float(re.search(r"Accuracy: ([\d.]+)%", result.stdout)[1]) >= 78
    assert "obfuscation" in result.stdout and "report.html" in result.stdout
    assert not re.search("oneDNN|cuInit|XNNPACK|WARNING", result.stderr)
    output_directory = tmp_path / "renn-demo"
    assert (output_directory / "model.keras").is_file() and json.loads(
        (output_directory / "bundle/manifest.json").read_text()
    )["d"] == 3
    assert (
        json.loads((output_directory / "audit/audit.json").read_text())["summary"]["gallery_hit_rate"] > 0.9
    )
    table = {line[:28].strip(): line[28:].split() for line in result.stdout.splitlines()[-7:]}
    assert table[""] == ["renn", "masked"] and table["Round trips"] == ["1", "4"]
    assert float(table["Accuracy"][1].rstrip("%")) >= 78
    assert (
        json.loads((output_directory / "masked/audit/audit.json").read_text())["summary"]["gallery_hit_rate"]
        < 0.2
    )


def test_import_loads_no_framework_and_preserves_environment():
    script = (
        "import os, sys; before = dict(os.environ); import renn_tf.cli.main, renn_tf.client;"
        "print(os.environ == before, *{'keras', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True).split() == ["True"]
