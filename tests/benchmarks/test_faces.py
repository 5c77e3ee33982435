import json
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from benchmarks import faces, faces_plan, faces_report, pages
from benchmarks.faces_plan import Setting
from renn_tf import data
from renn_tf.errors import RennError
from tests.methods.faces import make_faces


def run_command(*arguments):
    return CliRunner().invoke(faces.app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_shards_cover_each_run_once(tmp_path):
    names = run_command("run", tmp_path, "--list").split()
    shards = [
        name for i in range(3) for name in run_command("run", tmp_path, "--list", "--shard", f"{i}/3").split()
    ]
    assert sorted(shards) == sorted(set(names)) and len(names) == len(faces_plan.list_runs())
    with pytest.raises(RennError, match="--shard must be"):
        run_command("run", tmp_path, "--shard", "3/3")


def test_run_on_packed_images_is_not_repeated(tmp_path):
    for index, (image, identity) in enumerate(zip(*make_faces(images_per_identity=20), strict=True)):
        (directory := tmp_path / "att_faces" / f"s{identity + 7}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / f"{index}.pgm")
    run_command("pack", tmp_path)
    unpacked, packed = (
        data.load(tmp_path / name, faces.IMAGE_SIZE, 2, 1) for name in ("att_faces", "att_faces_64.npz")
    )
    for a, b in zip(unpacked.test.arrays(), packed.test.arrays(), strict=True):
        np.testing.assert_array_equal(a, b)

    run = [
        "run",
        tmp_path,
        "--only",
        "att-pca-g2-n7-e0-s0",
        "--effort",
        "tiny",
        "--results",
        tmp_path / "out",
    ]
    assert run_command(*run, "--steps", 4) and not run_command(*run, "--steps", 4)
    (result,) = faces_plan.read_results(tmp_path / "out")[Setting("att", 2, "pca")]
    assert result["accuracy"] > 0.8 and result["person_accuracy"] > 0.8
    with pytest.raises(RennError, match="other --steps"):
        run_command(*run, "--steps", 5)


def test_page_reports_result_values(tmp_path):
    for setting, seed in faces_plan.list_runs():
        accuracy = 0.85 if (setting.data, setting.groups) == ("yale", 8) else 0.9 + 0.02 * seed
        result = asdict(setting) | {"seed": seed, "accuracy": accuracy, "steps": 500, "effort": "quick"}
        result |= {"people": 40, "person_accuracy": 0.5, "met": seed == 1, "device_macs": 4e6}
        result["distances"] = {name: {"value": 0.01 * n} for n, name in enumerate(faces_report.DISTANCES, 1)}
        metrics = ("private_label_accuracy", "gallery_hit_rate", "reconstruction_rmse")
        metrics += ("gallery_100_hit_rate", "membership_auc")
        result["audit"] = {"strongest": {metric: {"value": 0.3, "baseline": 0.01} for metric in metrics}}
        result["audit"]["summary"] = {"gallery_size": 400}
        result["machine"] = {"hardware": "an abacus", "backend": "jax"}
        if setting != Setting("yale", 2):
            (tmp_path / f"{setting.format_name(seed)}.json").write_text(json.dumps(result))
    run_command("page", "--results", tmp_path, "--to", tmp_path)
    text = (tmp_path / "autogan.md").read_text("utf-8")
    assert "| Yale B | 8 bits | 85.0% | 50.0% | 30.0% | 30.0% | 0.3000 | 0.3000 |" in text
    assert "the group alone |  | 8 in 40 = 20.0% | 8 in 400 = 2.0% | 8 in 100 = 8.0% | 0.9375 |" in text
    assert "| Yale B | nothing |  | 2.5% | 0.2% | 1.0% | 0.5 | 0.0100 |" in text
    assert "| Yale B | AutoGAN | not measured | 90.0% | 85.0% |" in text
    assert (
        "| AT&T | 0.035 | 92.0 ± 2.0% | 0.0100 ± 0.0000 | 0.0200 ± 0.0000 | 0.0300 ± 0.0000 | 1 of 3 |"
        in text
    )
    assert all((tmp_path / plot).stat().st_size for plot in faces_report.PLOTS.values())


def test_committed_page_matches_results():
    assert (pages.DIRECTORY / "autogan.md").read_text("utf-8") == faces_report.render_page(
        faces_plan.read_results(faces_plan.RESULTS)
    )
