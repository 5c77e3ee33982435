import dataclasses
import itertools
import os
import shutil

import pytest
import tensorflow as tf

from renn_tf import RennError, export
from renn_tf._utils.files import write_text
from renn_tf.client.manifest import Manifest
from renn_tf.export import bundle as bundle_module
from renn_tf.export import output_directory
from renn_tf.export.output_directory import hash_files, stage_export
from tests.export.bundles import (
    build_untrained_model,
    copy_bundle,
    export_untrained,
    install_next_version,
    take_snapshot,
)


@pytest.mark.parametrize("has_existing_bundle", [True, False])
def test_interrupted_export_leaves_directory_unchanged(has_existing_bundle, tmp_path, monkeypatch):
    if has_existing_bundle:
        copy_bundle(export_untrained(), tmp_path)
    before = take_snapshot(tmp_path)

    def write_and_interrupt(model, destination, *_):
        shutil.copytree(export_untrained().path, destination.staging_directory, dirs_exist_ok=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(bundle_module, "_write_staged_bundle", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        export.save_bundle(build_untrained_model(), tmp_path / "bundle", trust_server=True)
    assert take_snapshot(tmp_path) == before


@pytest.mark.parametrize("fails_after_rename", [False, True])
def test_install_rolls_back_failure_at_any_rename(fails_after_rename, tmp_path, monkeypatch):
    bundle, source, rename = copy_bundle(export_untrained("plain"), tmp_path), export_untrained(), os.replace
    before = take_snapshot(bundle)
    for failing_index in itertools.count():
        calls = itertools.count()

        def replace_or_fail(old, new, calls=calls, failing_index=failing_index):
            fails = next(calls) == failing_index
            if fails_after_rename or not fails:
                rename(old, new)
            if fails:
                raise OSError("No space left on device")

        monkeypatch.setattr(output_directory.os, "replace", replace_or_fail)
        try:
            install_next_version(bundle, source)
            break
        except OSError:
            assert take_snapshot(bundle) == before
    assert failing_index > 10
    assert Manifest.load(bundle).method == "renn"


def test_stage_export_reports_full_disk_and_cleans_up(tmp_path):
    with (
        pytest.raises(RennError, match=r"(?s)disk is full.*TMPDIR"),
        stage_export(tmp_path / "bundle"),
    ):
        tf.io.write_file("/dev/full", bytes(10**5))
    assert not list(tmp_path.iterdir())


def test_install_deletes_stale_files_unless_edited(tmp_path):
    bundle = copy_bundle(export_untrained(), tmp_path)
    extra = ["test_vector/key_1.bin", "deploy/README.md", "android/old/Client.kt", "deploy/edited.yaml"]
    for path in extra:
        write_text(bundle / path, "from the previous export")
    files = {path: sha for path, sha in hash_files(bundle).items() if path != "manifest.json"}
    dataclasses.replace(Manifest.load(bundle), files=files).save()
    write_text(bundle / "deploy/edited.yaml", "mine")
    install_next_version(bundle, export_untrained())
    assert [path for path in extra if (bundle / path).exists()] == ["deploy/edited.yaml"]
    assert not (bundle / "android").exists()


def test_save_bundle_rejects_concurrent_export(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_export(tmp_path / "bundle"):
        with pytest.raises(RennError, match="is in use"):
            export.save_bundle(build_untrained_model(), tmp_path / "bundle", trust_server=True)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_existing_bundle", [False, True])
def test_stage_export_completes_export_killed_at_any_rename(has_existing_bundle, tmp_path, monkeypatch):
    """A kill runs no cleanup, so a copy taken before each rename simulates it."""
    bundle = copy_bundle(export_untrained("plain"), tmp_path) if has_existing_bundle else tmp_path / "bundle"
    source, rename, killed_copies = export_untrained(), os.replace, []

    def copy_and_replace(old, new):
        if "checked" in old.parts:
            killed_copies.append(shutil.copytree(bundle, tmp_path / str(len(killed_copies))))
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(output_directory.os, "replace", copy_and_replace)
        install_next_version(bundle, source)
    assert len(killed_copies) > 10
    for directory in killed_copies:
        with pytest.raises(KeyboardInterrupt), stage_export(directory):
            raise KeyboardInterrupt
        assert take_snapshot(directory) == take_snapshot(bundle)


def test_stage_export_rejects_bundle_without_manifest(tmp_path):
    bundle = copy_bundle(export_untrained(), tmp_path)
    (bundle / "manifest.json").unlink()
    expected = take_snapshot(bundle)
    with pytest.raises(RennError, match=r"readable manifest\.json.*new or empty directory"):
        install_next_version(bundle, export_untrained())
    assert take_snapshot(bundle) == expected


def test_install_keeps_edited_configuration(tmp_path, caplog):
    bundle = copy_bundle(export_untrained("plain"), tmp_path)
    (bundle / "deploy/nginx.conf").write_text("# mine")
    for _ in range(2):
        install_next_version(bundle, export_untrained())
    assert (bundle / "deploy/nginx.conf").read_text() == "# mine"
    assert [file.name for file in bundle.rglob("*.new")] == ["nginx.conf.new"]
    assert "Kept your edited" in caplog.text


def test_stage_export_rejects_bundle_with_corrupt_manifest(tmp_path):
    bundle = copy_bundle(export_untrained("plain"), tmp_path)
    (bundle / "manifest.json").write_text("{")
    expected = take_snapshot(bundle)
    with pytest.raises(RennError, match=r"readable manifest\.json.*new or empty directory"):
        install_next_version(bundle, export_untrained())
    assert take_snapshot(bundle) == expected


def test_choose_version_increases_when_clock_goes_back(tmp_path, monkeypatch):
    bundle = copy_bundle(export_untrained(), tmp_path)
    monkeypatch.setattr(output_directory.time, "time_ns", lambda: 10**9)
    assert (
        output_directory.ExistingBundle.read(bundle).choose_version()
        == export_untrained().manifest.version + 1
    )


def test_stage_export_deletes_abandoned_scratch_directories(tmp_path):
    for name in (".partial-old", ".partial-running"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / ".partial-old", (0, 0))
    install_next_version(tmp_path, export_untrained())
    assert [directory.name for directory in tmp_path.glob(".*")] == [".partial-running"]


@pytest.mark.parametrize("file", ["thesis.tex", "manifest.json"])
def test_save_bundle_rejects_path_that_is_not_bundle(file, tmp_path):
    (tmp_path / file).write_text('{"name": "a web app"}')
    before = take_snapshot(tmp_path)
    with pytest.raises(RennError, match="is not a bundle"):
        export.save_bundle(build_untrained_model(), tmp_path, trust_server=True)
    with pytest.raises(RennError, match="is a file"):
        export.save_bundle(build_untrained_model(), tmp_path / file, trust_server=True)
    assert take_snapshot(tmp_path) == before


def test_save_bundle_rejects_renaming_bundle(tmp_path):
    with pytest.raises(RennError, match="cannot become 'other'"):
        export.save_bundle(
            build_untrained_model(),
            copy_bundle(export_untrained(), tmp_path),
            name="other",
            trust_server=True,
        )
