import errno
import os
import re
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from renn_tf import audit
from renn_tf.audit import runner
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.report.saving import check_disk_space
from renn_tf.errors import DiskFullError

DISK_FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("image_size", "has_space"), [(28, True), (128, False)])
def test_check_disk_space_scales_with_image_size(tmp_path, monkeypatch, image_size, has_space):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    with nullcontext() if has_space else pytest.raises(DiskFullError, match="not enough disk space"):
        check_disk_space(tmp_path, (image_size, image_size, 1))
    assert not list(tmp_path.iterdir())


def test_audit_checks_disk_space_before_attacks(small_lenet, clothes, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(runner, "simulate", lambda *_: pytest.fail("The audit started."))
    with pytest.raises(DiskFullError, match="not enough disk space"):
        audit.run(small_lenet("plain"), clothes, tmp_path)


def test_audit_saves_to_temporary_directory_when_disk_fills(
    small_lenet, clothes, plain_audit, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    out.mkdir()
    (out / "audit.json").write_text("a previous audit")
    write_bytes = Path.write_bytes

    def fail_on_html(path, file_bytes):
        if path.parent == out and path.suffix == ".html":
            raise DISK_FULL
        return write_bytes(path, file_bytes)

    monkeypatch.setattr(Path, "write_bytes", fail_on_html)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(runner, "_audit_with_attacks", lambda *_: plain_audit[0])
    with pytest.raises(DiskFullError, match="It is kept in") as caught:
        audit.run(small_lenet("plain"), clothes, out)
    fallback_directory = Path(re.search(r"kept in (.*)\.$", str(caught.value))[1])
    assert read_audit(fallback_directory) == caught.value.report.result == plain_audit[0].result
    assert (fallback_directory / "report.html").is_file()
    assert [path.read_text() for path in out.iterdir()] == ["a previous audit"]
