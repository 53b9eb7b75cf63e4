"""Interpreters that run the official Python source of vLLM's oldest and newest supported release.

There is no CPU build of a release after 0.32. So the source is put before the packages of the CPU
build's environment, whose kernels for attention and experts it borrows. The model runner is the
one that a GPU gets, V2, with its Triton kernels in Triton's interpreter.
"""

import shlex
from pathlib import Path

import pytest

from nemo_rl_moe.engines.vllm.install import NEWEST, OLDEST, series_name, vllm_python

VERSIONS = [f"{series_name(series)}.0" for series in (OLDEST, NEWEST)]
_HERE = Path(__file__).parent


def source_of(version):
    folder = _HERE.parents[2] / ".venv" / f"vllm-{version}"
    if not folder.is_dir():
        pytest.skip(f"needs the source of vLLM {version}; see `make test-vllm`")
    return folder


def variables(version, platform, folder):
    """Those that give a process this version of vLLM, on `cpu` or on an `h100`."""
    build = f"{version}+cpu" if platform == "cpu" else version
    (metadata := folder / f"vllm-{build}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: vllm\nVersion: {build}\n")
    plugin = f"[vllm.platform_plugins]\nstand_in = vllm_stand_ins:{platform}\n"
    (metadata / "entry_points.txt").write_text(plugin)
    (kernels := folder / "kernels").mkdir()
    for library in Path(vllm_python()).parents[1].glob("lib/*/site-packages/vllm/*.so"):
        (kernels / library.name).symlink_to(library)
    return {
        "PYTHONPATH": f"{folder}:{source_of(version)}:{_HERE / 'plugins'}",
        "STAND_IN_FOLDER": str(folder),
        "TRITON_INTERPRET": "1",
    }


def with_plugin(name, folder, version=None):
    """The variables that make the CPU build, or this official version, run one of `cpu_plugins`."""
    (metadata := folder / "cpu_plugins-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: cpu_plugins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\nx = cpu_plugins:{name}\n")
    if version:
        return variables(version, "cpu", folder)
    return {"PYTHONPATH": f"{folder}:{_HERE / 'plugins'}"}


def interpreter(version, platform, folder):
    """Write a `python` into `folder` that sets those variables."""
    assignments = [
        f"{name}={value}" for name, value in variables(version, platform, folder).items()
    ]
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nexec env {shlex.join([*assignments, vllm_python()])} "$@"\n')
    script.chmod(0o755)
    return str(script)


def version_that_ran(folder):
    return (folder / "version").read_text()
