"""Keep a run from leaving files in the temporary directory.

Ray kills a rank's process, so the exit handlers that should delete its libraries' temporary files
never run. wandb, which Megatron imports, makes two such folders on import. Ranks therefore get a
TMPDIR of their own, which is removed when they are gone.
"""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# A background job outlives the rank and the children that Ray kills with it. `read` returns when
# the rank's end of the pipe closes.
_REMOVE_AT_END_OF_INPUT = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'


def variables_for(folder: Path, on_gpu: bool) -> dict[str, str]:
    """The environment that sends a process's temporary files to `folder`."""
    variables = {"TMPDIR": str(folder)}
    if on_gpu and _COMPILE_CACHE not in os.environ:
        # torch.compile keeps its cache under TMPDIR. It saves the next run time, so it must last.
        variables[_COMPILE_CACHE] = f"{tempfile.gettempdir()}/torchinductor_uid_{os.getuid()}"
    return variables


@functools.cache
def use_own_folder(on_gpu: bool) -> int:
    """Give this process a TMPDIR that is removed when it ends, even if it is killed.

    This is for a rank on a user's cluster, whose node the driver cannot clean. Returns the pipe
    whose closing removes the folder.
    """
    folder = Path(tempfile.mkdtemp(prefix="nrm-"))
    theirs, ours = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
        stdin=theirs,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(theirs)
    os.environ.update(variables_for(folder, on_gpu))
    tempfile.tempdir = None  # so that Python reads TMPDIR again
    return ours


@contextlib.contextmanager
def no_empty_compile_cache() -> Iterator[None]:
    """Remove the cache folder that importing torch.compile creates, if nothing was put into it."""
    was_named = _COMPILE_CACHE in os.environ  # torch sets the variable as it creates the folder
    try:
        yield
    finally:
        if not was_named and _COMPILE_CACHE in os.environ:
            with contextlib.suppress(OSError):
                os.rmdir(os.environ.pop(_COMPILE_CACHE))


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables during the block."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
