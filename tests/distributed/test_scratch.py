"""Ranks of an embedded Ray keep their temporary files in the folder that goes with it."""

import tempfile
from pathlib import Path


def temporary_directory(_worker):
    return tempfile.gettempdir()


def test_a_ranks_temporary_files_lie_in_rays_private_folder(rig):
    (found,) = rig.cluster.call_bare(temporary_directory, [()])
    assert Path(found) == rig.cluster.folder != Path(tempfile.gettempdir())
