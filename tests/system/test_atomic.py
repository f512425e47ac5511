import os

import pytest

from harness.system.errors import InputError
from harness.system.outputs import write_atomically


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "out")
    with pytest.raises(InputError, match="a pipe or a device"):
        write_atomically(pipe, b"rows")
    assert pipe.is_fifo()


def test_a_link_is_written_through(tmp_path):
    (target := tmp_path / "kept").write_bytes(b"old")
    (link := tmp_path / "out").symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
