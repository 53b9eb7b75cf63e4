"""A killed rank, and the driver, leave nothing in the temporary directory."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from nemo_rl_moe.cluster import scratch

RANK = """
import sys, tempfile
from nemo_rl_moe.cluster import scratch
tempfile.gettempdir()
scratch.use_own_folder(on_gpu=False)
print(tempfile.mkdtemp(), flush=True)
sys.stdin.read()
"""


def test_a_rank_on_a_users_cluster_leaves_nothing_when_killed_with_its_children(tmp_path):
    temporary = tmp_path / "a $folder's name"
    temporary.mkdir()
    (temporary / "another's file").touch()
    env, pipes = os.environ | {"TMPDIR": str(temporary)}, subprocess.PIPE
    with psutil.Popen([sys.executable, "-c", RANK], env=env, stdin=pipes, stdout=pipes) as rank:
        made = rank.stdout.readline().decode().strip()
        assert made.startswith(str(temporary))
        assert os.path.isdir(made)
        for process in (*rank.children(recursive=True), rank):
            process.kill()
    deadline = time.monotonic() + 30
    while len(os.listdir(temporary)) > 1 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert os.listdir(temporary) == ["another's file"]


@pytest.mark.parametrize("is_used", [False, True])
def test_torchs_compile_cache_is_removed_only_if_empty(tmp_path, monkeypatch, is_used):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch.no_empty_compile_cache():
        folder = tmp_path / cache_dir()
        if is_used:
            (folder / "kernel").touch()
    assert list(tmp_path.iterdir()) == [folder] * is_used


def test_gpu_ranks_keep_their_compile_cache_outside_the_folder_that_goes(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache = scratch.variables_for(tmp_path, on_gpu=True)["TORCHINDUCTOR_CACHE_DIR"]
    assert not cache.startswith(str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/the/users")
    assert list(scratch.variables_for(tmp_path, on_gpu=True)) == ["TMPDIR"]
