"""`python -m tests.dying_driver STAGE STEP ARGUMENTS...` is the command line, killed at one stage of one save."""

import os
import signal
import sys

from nemo_rl_moe.checkpoint import manifest, store
from nemo_rl_moe.cli import main
from nemo_rl_moe.cluster.actors import Cluster


def die_before(owner, name, when):
    real = getattr(owner, name)

    def hooked(*arguments, **more):
        if when(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **more)

    setattr(owner, name, hooked)


def while_ranks_write(cluster, method, arguments, *_):
    if method != "save" or arguments[0][0].parent.name != draft:
        return False
    cluster.hosts[0].call.remote(method, *arguments[0])
    while not list(arguments[0][0].parent.glob("*.safetensors")):
        pass
    return True


def while_deleting(doomed):
    if doomed.parent.name != f"step_{int(step) - 1}":
        return False
    next(doomed.parent.glob("*.safetensors")).unlink()
    return True


if __name__ == "__main__":
    stage, step = sys.argv.pop(1), sys.argv.pop(1)
    draft = f"step_{step}.unfinished"
    hooks = {
        "shards": (Cluster, "call", while_ranks_write),
        "manifest": (manifest.Manifest, "write", lambda _, folder: folder.name == draft),
        "rename": (store, "flush", lambda path: path.name == draft),
        "prune": (store, "_delete_listed_files", while_deleting),
    }
    die_before(*hooks[stage])
    main()
