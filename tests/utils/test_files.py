import subprocess
import sys

import pytest

from renn_tf._utils.files import lock_directory
from renn_tf.errors import RennError, escape_control_characters

LOCK_HOLDER_SCRIPT = """
import sys
from renn_tf._utils.files import lock_directory
with lock_directory(sys.argv[1]):
    print(flush=True)
    input()
"""


def test_lock_directory_is_exclusive_and_released_by_kill(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(RennError, match="is in use"), lock_directory(tmp_path):
            pass
        holder.kill()
    with lock_directory(tmp_path), pytest.raises(RennError, match="is in use"), lock_directory(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_lock_directory_removes_new_directory_only_if_empty(tmp_path):
    with lock_directory(tmp_path / "never/used"), lock_directory(tmp_path / "used"):
        (tmp_path / "used/file").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["used"]


def test_escape_control_characters_escapes_all_but_kept():
    assert escape_control_characters("é\x1b[2J\n\x9b") == r"é\x1b[2J\n\x9b"
    assert escape_control_characters("a\r\nb", keep="\n") == "a\\r\nb"
