"""Clean up after an embedded Ray whose driver was killed.

    python -m nemo_rl_moe.cluster.reaper FOLDER PID...

Ray's daemons die with the driver, but its agents would linger for a minute, and its folder for
good. This process follows the daemons' descendants until its standard input, which the driver
holds, is closed.
"""

import contextlib
import select
import shutil
import sys

import psutil


def with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def reap(folder: str, daemons: list[int]) -> None:
    # psutil will not signal a pid that another process has since taken.
    known: set[psutil.Process] = set()
    for pid in daemons:
        with contextlib.suppress(psutil.Error):
            known.add(psutil.Process(pid))
    roots, closed = set(known), False
    while not closed:
        closed = bool(select.select([sys.stdin], [], [], 1.0)[0])
        known |= with_descendants(roots)
    end(known)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    reap(sys.argv[1], [int(pid) for pid in sys.argv[2:]])
